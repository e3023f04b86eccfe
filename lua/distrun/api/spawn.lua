-- Running a function on several ranks, from a script.
local backend = require "distrun.process.backend"
local codec = require "distrun.util.codec"
local device = require "distrun.process.device"
local failure = require "distrun.util.failure"
local identity = require "distrun.process.identity"
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local options = require "distrun.plan.options"
local report_text = require "distrun.report.text"
local runtime = require "distrun.process.runtime"
local script = require "distrun.rank.script"
local settings = require "distrun.process.settings"
local store = require "distrun.process.store"
local validate = require "distrun.util.validate"
local world = require "distrun.api.world"

local closures = lazy "distrun.rank.closure"
local group = lazy "distrun.api.group"
local json = lazy "distrun.util.json"
local planner = lazy "distrun.plan"
local report_files = lazy "distrun.report.files"
local restart = lazy "distrun.job.restart"
local signal = lazy "distrun.process.signal"

local spawn = {}

---@class distrun.SpawnOptions: distrun.JobOptions
---@field nprocs? integer|"auto"
---@field args? table a list, which may have `n` for its length

local FAILED_RANK_WAITS = 0.5 -- seconds
local ARGUMENT_LIMIT = 250

local exit = os.exit -- which a suite of tests replaces
local collective_spawns = 0

---@param cause distrun.Failure
---@param text? string the job's report
local function raise(cause, text)
  cause.report = text
  if cause.kind == "error" then
    cause.message = report_text.headline(cause)
    cause.summary = cause.message
  end
  error(failure.new(cause))
end

---@param outcome distrun.Outcome one that is not ok
function spawn.raise(outcome)
  outcome.cause.exit_code = outcome.exit_code
  raise(outcome.cause, report_text.format(outcome))
end

---Calls the function in this process, as one rank of the world that it is in.
---@param body function
---@param arguments table
---@param given distrun.JobOptions
---@return boolean ok
---@return any result or else the distrun.Failure
local function call_here(body, arguments, given)
  local choices = { backend = given.backend, device = given.device, timeout = given.timeout }
  return world.with_group(choices, script.protect, body, unpack(arguments, 1, arguments.n))
end

---Gathers the results of a world in which every rank has called the function. A rank that has
---failed leaves its error in the store, and fails the world, since the others may be waiting for it
---inside the function. If they all come in time, the world is reset, and the script may go on.
---@param ok boolean
---@param result any
---@return any[]
local function gather(ok, result)
  collective_spawns = collective_spawns + 1
  local key = "distrun/spawn/" .. collective_spawns
  local meeting = group.create(world.world():ranks(), "spawn")
  local bytes = ""
  if ok then
    ok, result = script.protect(codec.encode, "spawn", result, "the result")
    bytes = ok and result or bytes
  end
  if not ok then
    if store:add(key .. "/failures", 1) == 1 then
      store:set(key, result)
    end
    native.cancel_work(world.world(), "the spawned function raised an error")
    native.fail_group(world.world())
  end
  local met, parts =
    pcall(native.exchange, meeting, "all_gather_object", bytes, 0, ok and 0 or FAILED_RANK_WAITS)
  native.free_group(meeting)
  if store:add(key .. "/failures", 0) > 0 then
    if met then
      group.methods.reset(world.world())
    end
    raise(store:get(key))
  elseif not met then
    error(parts, 0)
  end
  for i, part in ipairs(parts) do
    parts[i] = codec.decode(part) or false
  end
  return parts
end

---@param body function
---@param arguments table
---@param given distrun.JobOptions
---@return any[]
local function in_this_world(body, arguments, given)
  local needy = options.needing_processes(given)
  local count = given.nproc or given.nproc_per_node or "auto"
  if needy or count ~= "auto" and count ~= identity.world_size then
    local reason =
      "spawn: %s needs new processes, but this script already runs on %d launched rank(s)"
    validate.fail(
      reason,
      needy and "the option " .. needy or "nprocs = " .. count,
      identity.world_size
    )
  end
  return gather(call_here(body, arguments, given))
end

---Runs a job on a script's behalf, and ends the script if a signal has ended the job. A lone script
---that has a supervisor tells it of the job, which is what its user wants to hear of.
---@param plan distrun.Plan
---@param request? distrun.Request
---@param watcher? distrun.Watcher
---@return distrun.Outcome
function spawn.run(plan, request, watcher)
  local link = runtime.link
  if link then
    link:send("note", { "spawn" })
  end
  local ok, outcome, problem = pcall(restart.run, plan, request, watcher)
  if link then
    local record = ok and outcome and report_files.describe(outcome)
    local ends_script = record
      and outcome
      and not outcome.ok
      and (outcome.stopped_by or native.now() >= (runtime.deadline or math.huge))
    link:send("note", {
      "spawn",
      json.encode(record or {}),
      ends_script and report_text.format(assert(outcome)) or nil,
    })
  end
  if not ok then
    error(outcome, 0)
  elseif not outcome then
    validate.fail("spawn: %s", problem)
  end
  ---@cast outcome distrun.Outcome
  if outcome.stopped_by and not signal.deliver(outcome.stopped_by) then
    io.stderr:write(not runtime.link and not outcome.ok and report_text.format(outcome) or "")
    if runtime.cluster then
      runtime.cluster:dismiss(outcome.exit_code)
    end
    -- As it would have without the job; pcall must not swallow Ctrl-C.
    exit(outcome.ok and 128 + outcome.stopped_by or outcome.exit_code)
  end
  return outcome
end

---Like `run`, and ends the agents that the job has needed on other nodes.
---@param chosen distrun.JobOptions
---@param program distrun.Program
---@param request? distrun.Request
---@return distrun.Outcome? outcome
---@return string? refusal
function spawn.plan_and_run(chosen, program, request)
  local ok, outcome, refusal = failure.pass(function()
    local plan, unplanned = planner.make(chosen, program)
    return plan and spawn.run(plan, request), unplanned
  end)
  if runtime.cluster then
    runtime.cluster:dismiss(0)
  end
  if not ok then
    error(outcome, 0)
  end
  return outcome, refusal
end

---@param body function
---@param arguments table
---@param chosen distrun.JobOptions
---@return any[]
local function in_new_processes(body, arguments, chosen)
  local program = { arguments = { "distrun", "(spawn)" }, title = "spawn at " .. native.locate() }
  local closure, refusal = closures.try_pack(body, arguments)
  local outcome
  if closure then
    outcome, refusal = spawn.plan_and_run(chosen, program, { closure = closure })
  end
  if not outcome then
    validate.fail("spawn: %s", refusal)
  end
  ---@cast outcome distrun.Outcome
  if not outcome.ok then
    spawn.raise(outcome)
  end
  return outcome.results
end

---@param call string
---@param list any
---@return table arguments with their count as `n`
function spawn.read_arguments(call, list)
  validate.type(call, "args", list, "table")
  for key in next, list do
    validate.whole(call, "a key of the list args", key == "n" and 1 or key, 1, ARGUMENT_LIMIT)
  end
  local count = validate.whole(call, "args.n", list.n or table.maxn(list), 0, ARGUMENT_LIMIT)
  return { n = count, unpack(list, 1, count) }
end

---Calls `body` on each of `nprocs` ranks.
---@param body function
---@param spawn_options? distrun.SpawnOptions
---@return any[] results each rank's first one, with false for nil
function spawn.spawn(body, spawn_options)
  validate.type("spawn", "the first argument", body, "function")
  local given = options.from_script("spawn", spawn_options, { "args" })
  local arguments = spawn.read_arguments("spawn", spawn_options and spawn_options.args or {})
  if identity.launcher then
    return in_this_world(body, arguments, given)
  end
  local chosen = options.merge(settings.options, given)
  if chosen.hosts then
    return in_new_processes(body, arguments, chosen)
  end
  local kind, refusal = backend.choose_device(chosen)
  if not kind then
    validate.fail("spawn: %s", refusal)
  elseif not chosen.nproc and not chosen.nproc_per_node then
    chosen.nproc = #device.discover(kind, chosen.env)
  end
  if
    chosen.nproc ~= 1
    or options.needing_processes(given)
    or not backend.is_automatic(given)
      and backend.name_for(kind --[[@as string]], chosen.backend, 1)
        ~= select(2, pcall(backend.name))
  then
    return in_new_processes(body, arguments, chosen)
  end
  local ok, result = call_here(body, arguments, given)
  if not ok then
    raise(result)
  end
  return { result or false }
end

return spawn
