-- A rank's side of the REPL and of a breakpoint: it answers the console's requests.
local Scope = require "distrun.repl.scope"
local collective_ban = require "distrun.process.collective_ban"
local dist = require "distrun"
local failure = require "distrun.util.failure"
local group = require "distrun.api.group"
local identity = require "distrun.process.identity"
local lazy = require "distrun.util.lazy"
local lists = require "distrun.util.lists"
local native = require "distrun.native"
local script = require "distrun.rank.script"
local signal = require "distrun.process.signal"
local supervisor_link = require "distrun.process.supervisor_link"

local complete = lazy "distrun.repl.complete"
local console = lazy "distrun.repl.console"
local devices = lazy "distrun.process.device"
local inspect = lazy "distrun.repl.inspect"

local rank = {}

---@class distrun.ConsoleRequest
---@field kind "evaluate"|"recover"|"complete"|"status"|"frame"|"leave"
---@field steps? integer of a move between frames
---@field number? integer new for each request
---@field text? string
---@field name? string the text's chunk name
---@field selected? table<integer, true> the ranks that evaluate it
---@field present? integer[] those that have got the request

---@class distrun.ConsoleAnswer
---@field text? string
---@field fingerprint? string of the values, with what the text leaves out
---@field failure? distrun.Failure
---@field seconds? number
---@field needs_recovery? boolean
---@field names? string[]

local FRAME_LIMIT = 200

local is_evaluating, interruptions = false, 0
local last_location ---@type string?

---One of the script's functions on the stack of a breakpoint, or the REPL's top level.
---@class distrun.Frame
---@field scope distrun.Scope
---@field level? integer on the stack, as seen from the caller of `serve`
---@field text? string

local frames, current = {}, 1 ---@type distrun.Frame[], integer

local function interrupt()
  if is_evaluating then
    interruptions = interruptions + 1
    if interruptions > 1 then -- A pcall has swallowed the first, so now every statement raises.
      native.raise_signal(native.signals.INT)
    end
    local location = native.locate()
    local message = location == "" and "interrupted" or "interrupted at " .. location
    error(failure.new { kind = "interrupted", ranks = { identity.rank }, message = message })
  end
end

---@param request distrun.ConsoleRequest
---@param scope distrun.Scope
---@return distrun.ConsoleAnswer
local function run(request, scope)
  local absent, answer = {}, {}
  if last_location and #request.present < identity.world_size then
    for other = 0, identity.world_size - 1 do
      if not lists.index_of(request.present, other) then
        absent[other] = true
      end
    end
  end
  local started = native.now()
  if next(absent) then
    collective_ban.push {
      waiting = absent,
      reason = "%s: this call needs %s, which did not stop at the breakpoint",
    }
  end
  local function show(...)
    native.synchronize()
    answer.seconds = native.now() - started
    answer.fingerprint = #request.present > 1 and inspect.fingerprint(...) or nil
    return inspect.show(...)
  end
  is_evaluating, interruptions = true, 0
  local ok, result = script.protect(function()
    local chunk = scope:compile(request.text, request.name)
    return (show(chunk()))
  end)
  is_evaluating = false
  if next(absent) then
    collective_ban.pop()
  end
  answer[ok and "text" or "failure"] = result
  return answer
end

---@return string
local function describe_state()
  local pending = 0
  for work in next, native.pending_work do
    if not work:done() then
      pending = pending + 1
    end
  end
  local _, device = pcall(devices.name)
  local state = last_location and "at the breakpoint  " .. last_location or "ready"
  local work = pending > 0 and (", %d pending work%s"):format(pending, pending == 1 and "" or "s")
    or ""
  return ("%s   on %s, pid %d, %s%s"):format(
    state,
    native.hostname(),
    (native.process_ids()),
    device,
    work
  )
end

---@param steps integer towards the callers; with 0 it lists all frames
---@return string
local function move_frame(steps)
  current = math.max(math.min(current + steps, #frames), 1)
  local lines = {}
  for i, frame in ipairs(frames) do
    if steps == 0 or i == current then
      table.insert(lines, (i == current and "> " or "  ") .. (frame.text or "(no function)"))
    end
  end
  return table.concat(lines, "\n")
end

---@param request distrun.ConsoleRequest
---@param scope distrun.Scope
---@return distrun.ConsoleAnswer
local function respond(request, scope)
  if request.kind == "evaluate" then
    local answer = request.selected[identity.rank] and run(request, scope) or {}
    group.survivor_barrier(request.present, "entry " .. request.number)
    answer.needs_recovery = answer.failure ~= nil and answer.failure.kind ~= "error"
      or group.any_has_failed()
    return answer
  elseif request.kind == "recover" then
    dist.world() -- These must exist now: a group first made after the recovery would differ between ranks.
    dist.node()
    group.recover_all(request.number)
    return {}
  elseif request.kind == "complete" then
    return { names = complete(scope, request.text) }
  end
  return { text = request.kind == "frame" and move_frame(request.steps or 0) or describe_state() }
end

---Answers requests until one says to leave.
---@param next_request fun(answer: distrun.ConsoleAnswer?): distrun.ConsoleRequest
local function serve(next_request)
  local restore = signal.replace("INT", interrupt)
  local request = next_request(nil)
  while request.kind ~= "leave" do
    local scope, level = frames[current].scope, frames[current].level
    local function answer()
      return respond(request, scope)
    end
    request = next_request(level and scope:borrow(level + 1, answer) or answer())
  end
  restore()
end

---@param answer? distrun.ConsoleAnswer nil as this rank arrives
---@return distrun.ConsoleRequest
local function exchange_with_owner(answer)
  io.stdout:flush()
  if answer then
    supervisor_link.notify("answer", answer)
  else
    supervisor_link.notify("console", last_location)
  end
  local message = supervisor_link.expect "console_request"
  return message and message.request or { kind = "leave" }
end

---A rank of `distrun repl`.
function rank.main()
  rawset(_G, "dist", dist)
  rawset(_G, "arg", { [0] = "repl" })
  signal.set_default("ignore", "INT")
  frames = { { scope = Scope.new(_G) } }
  serve(exchange_with_owner)
end

---Stops the script, with the locals of the function that has called this in scope.
function rank.breakpoint()
  if is_evaluating then
    return
  end
  frames, current = {}, 1
  for level = 1, FRAME_LIMIT do
    local info = debug.getinfo(level, "Slnf")
    if info and not info.source:find "^=%[" then -- Our own frames and C's are left out.
      local name = info.what == "main" and "main chunk" or info.name or "a function"
      local text = ("%s:%d in %s"):format(info.short_src, info.currentline, name)
      table.insert(frames, { scope = Scope.new(getfenv(info.func)), level = level, text = text })
    end
  end
  frames[1] = frames[1] or { scope = Scope.new(_G) }
  for _, frame in ipairs(frames) do
    frame.scope:declare("dist", dist)
    if frame.level then
      frame.scope:borrow(frame.level, function() end)
    end
  end
  last_location = native.locate()
  serve(
    supervisor_link.get() and exchange_with_owner
      or console.in_this_process(last_location, function(line)
        return complete(frames[current].scope, line)
      end)
  )
  frames, last_location = {}, nil
end

return rank
