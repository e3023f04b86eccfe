-- Running a function on several ranks, from a script.
local backend = require "distrun.process.backend"
local codec = require "distrun.util.codec"
local device = require "distrun.process.device"
local exit_status = require "distrun.util.exit_status"
local failure = require "distrun.util.failure"
local identity = require "distrun.process.identity"
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local options = require "distrun.plan.options"
local report_text = require "distrun.report.text"
local script = require "distrun.rank.script"
local settings = require "distrun.process.settings"
local singleton = require "distrun.process.singleton"
local store = require "distrun.process.store_client"
local supervisor_link = require "distrun.process.supervisor_link"
local validate = require "distrun.util.validate"
local world = require "distrun.api.world"

local Owner = lazy "distrun.api.owner"
local closures = lazy "distrun.rank.closure"
local group = lazy "distrun.api.group"
local job_signals = lazy "distrun.job.forward_signals"
local owner_output = lazy "distrun.job.owner_output"
local report_json = lazy "distrun.report.json"
local signal = lazy "distrun.process.signal"
local tasks = lazy "distrun.util.tasks"

local spawn = {}

---@class distrun.SpawnOptions: distrun.JobOptions
---@field nprocs? integer|"auto"
---@field args? table a list, which may have `n` for its length

local FAILED_RANK_TIMEOUT = 0.5 -- seconds for which a rank that has failed waits for the others
local ARGUMENT_LIMIT = 250

local exit = os.exit -- We keep the real one, since a suite of tests replaces it.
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
  local gather_group = group.create(world.world():ranks(), "spawn")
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
  local all_came, parts = pcall(
    native.exchange,
    gather_group,
    "all_gather_object",
    bytes,
    0,
    ok and 0 or FAILED_RANK_TIMEOUT
  )
  native.free_group(gather_group)
  if store:add(key .. "/failures", 0) > 0 then
    if all_came then
      group.methods.reset(world.world())
    end
    raise(store:get(key))
  elseif not all_came then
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
  local option = options.needing_processes(given)
  local count = given.nproc or given.nproc_per_node or "auto"
  if option or count ~= "auto" and count ~= identity.world_size then
    local reason =
      "spawn: %s needs new processes, but this script already runs on %d launched rank(s)"
    validate.fail(
      reason,
      option and "the option " .. option or "nprocs = " .. count,
      identity.world_size
    )
  end
  return gather(call_here(body, arguments, given))
end

---A singleton under a supervisor tells its owner how a spawn has ended, since that job is what the
---user's --report is about.
---@param outcome? distrun.Outcome nil if the job never ran
local function notify_end(outcome)
  local ended = {}
  if outcome then
    ended.description = report_json.describe(outcome)
    local ends_script = outcome.stopped_by or native.now() >= (singleton.deadline or math.huge)
    if ends_script and not outcome.ok then
      ended.report = report_text.format(outcome)
    end
  end
  supervisor_link.notify("spawn_ended", ended)
end

---Runs a job on a script's behalf. If a signal has ended the job, it ends the script too, unless the
---script handles that signal.
---@param owner distrun.Owner
---@param plan distrun.Plan
---@param run_settings distrun.RunSettings
---@return distrun.Outcome
function spawn.run(owner, plan, run_settings)
  local is_supervised = supervisor_link.get() ~= nil
  if is_supervised then
    local grace = plan.grace
    for _, other in ipairs(plan.others) do
      grace = math.max(grace, other.grace)
    end
    supervisor_link.notify("spawn_started", { grace = grace })
  end
  local ok, outcome, err = pcall(owner.run, owner, plan, run_settings)
  if is_supervised then
    notify_end(ok and outcome or nil)
  end
  if not ok then
    error(outcome, 0)
  elseif not outcome then
    validate.fail("spawn: %s", err)
  end
  ---@cast outcome distrun.Outcome
  if not outcome.stopped_by then
    return outcome
  end
  local is_handled, is_last = signal.has_handler(outcome.stopped_by), job_signals.is_idle()
  if is_handled and is_last then -- The last of the script's jobs to end speaks for all.
    signal.deliver(outcome.stopped_by)
  elseif not is_handled then
    if not is_supervised and not outcome.ok then
      owner_output.print_report(outcome)
    end
    if owner.cluster then
      owner.cluster:shutdown { status = outcome.exit_code }
    end
    tasks.wait_until(job_signals.is_idle)
    -- We exit and do not raise an error, since a pcall in the script must not swallow Ctrl-C.
    exit(outcome.ok and exit_status.of_signal(outcome.stopped_by) or outcome.exit_code)
  end
  return outcome
end

---Calls `body` with the owner of a job of this script. It then ends the agents that the job has needed.
---@param chosen distrun.JobOptions
---@param program distrun.Program
---@param job? distrun.JobHandle
---@param body fun(owner: distrun.Owner): any, string?
---@return any result
---@return string? err
function spawn.with_owner(chosen, program, job, body)
  local enclosing = {
    deadline = singleton.deadline,
    time_limit = singleton.time_limit,
    trace = settings.options.trace,
  }
  if chosen.max_restarts == settings.options.max_restarts then
    enclosing.restarts = identity.attempt -- The script and its spawns share the command line's.
  end
  local owner = Owner.new {
    options = chosen,
    program = program,
    enclosing = enclosing,
    job = job,
  }
  local ok, outcome, err = failure.pass(body, owner)
  if owner.cluster then
    owner.cluster:shutdown { status = 0 }
  end
  if not ok and failure.is(outcome) and owner.cluster then
    outcome.hosts = owner.cluster:blamed_hosts()
  end
  if not ok then
    error(outcome, 0)
  end
  return outcome, err
end

---Plans a job of this script and runs it.
---@param chosen distrun.JobOptions
---@param program distrun.Program
---@param request? distrun.Request
---@param control? {job: distrun.JobHandle?, hooks: distrun.Hooks?} if a policy may act on the job
---@return distrun.Outcome? outcome
---@return string? err
function spawn.plan_and_run(chosen, program, request, control)
  return spawn.with_owner(chosen, program, control and control.job, function(owner)
    local plan, err = nil, control and owner:use_policy(control.hooks)
    if not err then
      plan, err = owner:plan()
    end
    return plan and spawn.run(owner, plan, { request = request }), err
  end)
end

---@param body function
---@param arguments table
---@param chosen distrun.JobOptions
---@return any[]
local function in_new_processes(body, arguments, chosen)
  local program = { arguments = { "distrun", "(spawn)" }, title = "spawn at " .. native.locate() }
  local closure, err = closures.try_pack(body, arguments)
  local outcome
  if closure then
    outcome, err = spawn.plan_and_run(chosen, program, { closure = closure }, {})
  end
  if not outcome then
    validate.fail("spawn: %s", err)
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
  local kind, err = backend.choose_device(chosen)
  if not kind then
    validate.fail("spawn: %s", err)
  elseif not chosen.nproc and not chosen.nproc_per_node and not (chosen.map_by or {}).count then
    chosen.nproc = #device.discover(kind, chosen.env)
  end
  local needs_other_backend = not backend.is_automatic(given)
    and backend.name_for(kind --[[@as string]], chosen.backend, 1)
      ~= select(2, pcall(backend.name))
  if chosen.nproc ~= 1 or options.needing_processes(given) or needs_other_backend then
    return in_new_processes(body, arguments, chosen)
  end
  local ok, result = call_here(body, arguments, given)
  if not ok then
    raise(result)
  end
  return { result or false }
end

return spawn
