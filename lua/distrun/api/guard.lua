-- Guards, as methods of a group: one rank runs something while the others wait. They end in a
-- meeting at which each member says whether its body raised, so an error leaves the group healthy.
local collective_ban = require "distrun.process.collective_ban"
local failure = require "distrun.util.failure"
local native = require "distrun.native"
local ranks = require "distrun.util.ranks"
local validate = require "distrun.util.validate"

local guard = {}

---@class distrun.GuardOptions
---@field sync_before? boolean true unless given
---@field sync_after? boolean true unless given
---@field all? boolean every rank calls the function, and is told whether it is the chosen one
---@field label? string
---@field timeout? distrun.Duration

---@class distrun.Guard: distrun.GuardOptions
---@field call string
---@field leader integer
---@field body function
---@field keeps_errors? boolean only the leader's error reaches the others

local depth = 0

---While a rank is in a guard, the default timeouts of those who wait for it are paused.
---@param change integer
local function nest(change)
  depth = depth + change
  native.set_in_guard(depth > 0)
end

---@param ... any
---@return table
local function pack(...)
  return { n = select("#", ...), ... }
end

---@param spec distrun.Guard
---@return string
local function label_of(spec)
  local info = debug.getinfo(spec.body, "S")
  local file = info.source:match "^@(.*)" or info.short_src
  return spec.label and "'" .. spec.label .. "'" or ("at %s:%d"):format(file, info.linedefined)
end

---@param group distrun.Group
---@param spec distrun.Guard
---@return table<integer, true>
local function waiting_ranks(group, spec)
  local waiting = {}
  for index, rank in ipairs(group:ranks()) do
    waiting[rank] = index - 1 ~= spec.leader or nil
  end
  return waiting
end

---@param group distrun.Group
---@param spec distrun.Guard
---@param ... any the body's arguments
---@return table outcome as from pcall
local function run_body(group, spec, ...)
  local others_wait = spec.sync_after and not spec.all
  if others_wait then
    collective_ban.push { label = label_of(spec), waiting = waiting_ranks(group, spec) }
  end
  local outcome = pack(failure.pass(spec.body, ...))
  if others_wait then
    collective_ban.pop()
  end
  return outcome
end

---@param group distrun.Group
---@param spec distrun.Guard
---@param news string[] each member's error, after one byte; or nothing
---@return distrun.Failure?
local function failure_in(group, spec, news)
  local culprits, first = {}, nil
  for index, text in ipairs(news) do
    if text ~= "" then
      culprits[#culprits + 1] = group:ranks()[index]
      first = first or text:sub(2)
    end
  end
  if not first then
    return nil
  end
  return failure.new {
    kind = "guard",
    ranks = culprits,
    message = ("the guard %s failed on %s: %s"):format(
      label_of(spec),
      ranks.label(culprits),
      first
    ),
    location = native.locate(),
  }
end

---@param group distrun.Group
---@param spec distrun.Guard
---@param ... any the body's arguments
---@return any ...
local function run(group, spec, ...)
  validate.type(spec.call, "the body", spec.body, "function")
  local leads = group:rank() == spec.leader
  if spec.sync_before or spec.sync_after then
    collective_ban.check(spec.call, group:ranks())
  end
  nest(1)
  local met, news = true, {} ---@type boolean, any
  if spec.sync_before then
    met, news = pcall(native.exchange, group, "guard", "", spec.leader, spec.timeout)
  end
  local outcome = met and (leads or spec.all) and run_body(group, spec, ...) or { true, n = 2 }
  if met and spec.sync_after then
    local tells = not outcome[1] and (leads or not spec.keeps_errors)
    local text = tells and "!" .. failure.text(outcome[2]):sub(1, 65536) or ""
    met, news = pcall(native.exchange, group, "guard", text, spec.leader, spec.timeout)
  end
  nest(-1)
  if not outcome[1] then
    error(outcome[2], 0)
  end
  local problem = not met and news or failure_in(group, spec, news)
  if not met or problem then
    error(problem, 0)
  end
  return unpack(outcome, 2, outcome.n)
end

---Drops the optional first argument into its place.
---@param kind type
---@param first any
---@param ... any
---@return any ...
local function optional(kind, first, ...)
  if type(first) == kind or first == nil and type((...)) == "function" then
    return first, ...
  end
  return nil, first, ...
end

---@param group distrun.Group
---@param call string
---@param label? string
---@param body function
---@param ... any
---@return any ...
local function on_rank0(group, call, label, body, ...)
  return run(group, { call = call, leader = 0, label = label, body = body, sync_after = true }, ...)
end

---`run_on_rank0([label,] fn, ...)`: rank 0 calls `fn` while the others wait.
---@param group distrun.Group
---@param ... any
---@return any ... its results on rank 0, and nil elsewhere
function guard.run_on_rank0(group, ...)
  return on_rank0(group, "run_on_rank0", optional("string", ...))
end

---@param group distrun.Group
---@param label? string
---@param body function
---@param ... any
---@return any ...
local function in_turn(group, label, body, ...)
  if group:rank() == 0 then
    return on_rank0(group, "rank0_first", label, body, ...)
  end
  on_rank0(group, "rank0_first", label, body)
  return body(...)
end

---`rank0_first([label,] fn, ...)`: rank 0 calls `fn`, and then the others do.
---@param group distrun.Group
---@param ... any
---@return any ... this rank's results
function guard.rank0_first(group, ...)
  return in_turn(group, optional("string", ...))
end

---`run_or_wait_on_rank0([label,] fn)`: every rank calls `fn(is_rank0)`, and then all meet.
---@param group distrun.Group
---@param ... any
---@return any ... this rank's results
function guard.run_or_wait_on_rank0(group, ...)
  local label, body = optional("string", ...)
  local spec = { call = "run_or_wait_on_rank0", leader = 0, label = label, body = body }
  spec.sync_after, spec.all, spec.keeps_errors = true, true, true
  return run(group, spec, group:rank() == 0)
end

---`run_on_rank([rank,] fn, options)`: that rank calls `fn`, between two barriers.
---@param group distrun.Group
---@param ... any
---@return any ... the results of `fn` where it ran, and nil elsewhere
function guard.run_on_rank(group, ...)
  local call = "run_on_rank"
  local rank, body, options = optional("number", ...)
  options =
    validate.options(call, options, { "sync_before", "sync_after", "label", "all", "timeout" })
  validate.type(call, "label", options.label or "", "string")
  for _, name in ipairs { "sync_before", "sync_after", "all" } do
    validate.type(call, name, options[name] or false, "boolean")
  end
  local spec = {
    call = call,
    leader = validate.whole(call, "the rank", rank or 0, 0, group:size() - 1),
    body = body,
    label = options.label,
    all = options.all,
    timeout = options.timeout and validate.duration(call, "timeout", options.timeout),
    sync_before = options.sync_before ~= false,
    sync_after = options.sync_after ~= false,
  }
  if spec.all then
    return run(group, spec, group:rank() == spec.leader)
  end
  return run(group, spec)
end

---`only_on_rank([rank,] fn)`: a function that calls `fn` on that rank, and gives nil elsewhere.
---@param group distrun.Group
---@param ... any
---@return function
function guard.only_on_rank(group, ...)
  local rank, body = optional("number", ...)
  validate.type("only_on_rank", "the body", body, "function")
  local chosen = validate.whole("only_on_rank", "the rank", rank or 0, 0, group:size() - 1)
  return group:rank() == chosen and body or function()
    return nil
  end
end

return guard
