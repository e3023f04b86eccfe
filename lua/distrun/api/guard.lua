-- Guards, which are methods of a group: one rank, the leader, runs a function while the others wait.
-- A guard ends with an exchange in which each member says whether its function raised an error. The
-- exchange itself succeeds, so the group needs no reset after such an error.
local collective_ban = require "distrun.process.collective_ban"
local failure = require "distrun.util.failure"
local native = require "distrun.native"
local ranks = require "distrun.util.ranks"
local validate = require "distrun.util.validate"
local yield_hook = require "distrun.util.yield_hook"

local guard = {}

---@class distrun.GuardOptions
---@field sync_before? boolean true unless given
---@field sync_after? boolean true unless given
---@field all? boolean every rank calls the function, with an argument that is true on the leader
---@field label? string
---@field timeout? distrun.Duration

---@class distrun.Guard: distrun.GuardOptions
---@field call string the public function, for messages
---@field leader integer a rank in the group
---@field body function
---@field shares_only_leader_error? boolean an error on any other rank is raised only on that rank

local ERROR_TEXT_LIMIT = 65536

local depth = 0 -- how many guards this rank is inside of

---While a rank is in a guard, the ranks that wait for it have their default timeouts paused.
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
  if spec.label then
    return "'" .. spec.label .. "'"
  end
  local info = debug.getinfo(spec.body, "S")
  local file = info.source:match "^@(.*)" or info.short_src
  return ("at %s:%d"):format(file, info.linedefined)
end

---@param group distrun.Group
---@param spec distrun.Guard
---@return table<integer, true> waiting the world ranks of all members but the leader
local function waiting_ranks(group, spec)
  local waiting = {}
  for index, rank in ipairs(group:ranks()) do
    if index - 1 ~= spec.leader then
      waiting[rank] = true
    end
  end
  return waiting
end

---A body that has yielded may never be resumed, so its rank is outside the guard meanwhile.
---@param group distrun.Group
---@param spec distrun.Guard
---@param ... any the body's arguments
---@return table outcome the packed results of a pcall
local function run_body(group, spec, ...)
  local ban ---@type distrun.CollectiveBan?
  if spec.sync_after and not spec.all then
    ban = { label = label_of(spec), waiting = waiting_ranks(group, spec) }
  end
  local function suspend()
    if ban then
      collective_ban.pop()
    end
    nest(-1)
  end
  local function resume()
    nest(1)
    if ban then
      collective_ban.push(ban)
    end
  end
  if ban then
    collective_ban.push(ban)
  end
  local outcome = yield_hook.call({ on_suspend = suspend, on_resume = resume }, function(...)
    return pack(failure.pass(spec.body, ...))
  end, ...)
  if ban then
    collective_ban.pop()
  end
  return outcome
end

---The failure that the waiting ranks raise, if any member has reported an error.
---@param group distrun.Group
---@param spec distrun.Guard
---@param reports string[] by member: "" for success, or else "!" and the text of the error
---@return distrun.Failure?
local function find_failure(group, spec, reports)
  local culprits, first = {}, nil
  for index, text in ipairs(reports) do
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
  local is_leader = group:rank() == spec.leader
  if spec.sync_before or spec.sync_after then
    collective_ban.check(spec.call, group:ranks())
  end

  nest(1)
  -- If an exchange fails, `reports` holds its error.
  local exchanged, reports = true, {} ---@type boolean, any
  if spec.sync_before then
    exchanged, reports = pcall(native.exchange, group, "guard", "", spec.leader, spec.timeout)
  end
  local outcome = pack(true, nil) -- a rank that does not run the body returns one nil
  if exchanged and (is_leader or spec.all) then
    outcome = run_body(group, spec, ...)
  end
  local body_failed = not outcome[1]
  if exchanged and spec.sync_after then
    local report = ""
    if body_failed and (is_leader or not spec.shares_only_leader_error) then
      report = "!" .. failure.text(outcome[2]):sub(1, ERROR_TEXT_LIMIT)
    end
    exchanged, reports = pcall(native.exchange, group, "guard", report, spec.leader, spec.timeout)
  end
  nest(-1)

  if body_failed then
    error(outcome[2], 0)
  elseif not exchanged then
    error(reports, 0)
  end
  local peer_failure = find_failure(group, spec, reports)
  if peer_failure then
    error(peer_failure, 0)
  end
  return unpack(outcome, 2, outcome.n)
end

---Inserts nil for an optional first argument that was left out. With the kind "string", ("x", fn)
---stays as it is, and (fn) becomes (nil, fn).
---@param kind type
---@param first any
---@param ... any
---@return any ...
local function optional(kind, first, ...)
  if type(first) == kind or (first == nil and type((...)) == "function") then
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
---@return any ... the results of `fn` on rank 0, and nil elsewhere
function guard.run_on_rank0(group, ...)
  return on_rank0(group, "run_on_rank0", optional("string", ...))
end

---@param group distrun.Group
---@param label? string
---@param body function
---@param ... any
---@return any ...
local function run_rank0_first(group, label, body, ...)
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
  return run_rank0_first(group, optional("string", ...))
end

---`run_or_wait_on_rank0([label,] fn)`: every rank calls `fn(is_rank0)`, and then all ranks wait for
---each other.
---@param group distrun.Group
---@param ... any
---@return any ... this rank's results
function guard.run_or_wait_on_rank0(group, ...)
  local label, body = optional("string", ...)
  local spec = {
    call = "run_or_wait_on_rank0",
    leader = 0,
    label = label,
    body = body,
    sync_after = true,
    all = true,
    shares_only_leader_error = true,
  }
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
  if group:rank() == chosen then
    return body
  end
  return function()
    return nil
  end
end

return guard
