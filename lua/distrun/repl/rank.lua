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
---@field kind "evaluate"|"recover"|"complete"|"status"|"leave"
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

local is_evaluating, interruptions = false, 0
local last_location ---@type string?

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
  return { text = describe_state() }
end

---Answers requests until one says to leave.
---@param scope distrun.Scope
---@param level? integer of the function whose locals are in scope, counted from the caller
---@param next_request fun(answer: distrun.ConsoleAnswer?): distrun.ConsoleRequest
local function serve(scope, level, next_request)
  local restore = signal.replace("INT", interrupt)
  local request = next_request(nil)
  while request.kind ~= "leave" do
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
  serve(Scope.new(_G), nil, exchange_with_owner)
end

---Stops the script, with the locals of the function that has called this in scope.
function rank.breakpoint()
  if is_evaluating then
    return
  end
  local level = 1
  while (debug.getinfo(level, "S") or { source = "" }).source:find "^=%[" do -- Skip our own frames and C's.
    level = level + 1
  end
  local caller = debug.getinfo(level, "f")
  local scope = Scope.new(caller and getfenv(caller.func) or _G)
  scope:declare("dist", dist)
  last_location = native.locate()
  if caller then
    scope:borrow(level, function() end)
  end
  local exchange = supervisor_link.get() and exchange_with_owner
    or console.in_this_process(last_location, function(line)
      return complete(scope, line)
    end)
  serve(scope, caller and level, exchange)
  last_location = nil
end

return rank
