-- dist.launch: roles as one job. The Lua roles share a world. Each command and each daemon has a
-- world of its own, and so its own supervisor.
local identity = require "distrun.process.identity"
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local options = require "distrun.plan.options"
local python = require "distrun.job.python_command"
local script = require "distrun.rank.script"
local settings = require "distrun.process.settings"
local spawn = require "distrun.api.spawn"
local validate = require "distrun.util.validate"

local JobHandle = lazy "distrun.api.job_handle"
local Policy = lazy "distrun.job.policy"
local closures = lazy "distrun.rank.closure"
local failure = lazy "distrun.util.failure"
local report_json = lazy "distrun.report.json"
local tasks = lazy "distrun.util.tasks"

local launch = {}

---@class distrun.RoleSpec
---@field name string
---@field nprocs? integer|"auto"
---@field nproc_per_node? integer|"auto"
---@field run? function
---@field script? string
---@field command? (string|number)[]
---@field args? table
---@field hosts? string|string[]
---@field device? string
---@field env? table
---@field daemon? boolean

local ROLE_KEYS = {
  "name",
  "nprocs",
  "nproc_per_node",
  "run",
  "script",
  "command",
  "args",
  "hosts",
  "device",
  "env",
  "daemon",
}

---@param call string
---@param what string
---@param list any
---@return string[]
local function read_words(call, what, list)
  validate.type(call, what, list, "table")
  local words = {}
  for i = 1, table.maxn(list) do
    words[i] = type(list[i]) == "number" and tostring(list[i]) or list[i]
    if type(words[i]) ~= "string" or words[i]:find "%z" then
      validate.fail(
        "%s: word %d of %s must be text without NUL, not %s",
        call,
        i,
        what,
        validate.describe(list[i])
      )
    end
  end
  return words
end

---A path that does not exist from the working folder is looked for beside the launching script.
---@param call string
---@param spec distrun.RoleSpec
---@return string
local function find_script(call, spec)
  validate.type(call, "script", spec.script, "string")
  local path = spec.script --[[@as string]]
  local beside = script.current.folder
    and not native.real_path(path)
    and native.real_path(script.current.folder .. "/" .. path)
  return beside or path
end

---@param call string
---@param spec distrun.RoleSpec
---@return distrun.Request
local function read_script(call, spec)
  local source, err =
    script.read(find_script(call, spec), read_words(call, "args", spec.args or {}))
  err = err or select(2, script.compile(assert(source)))
  if err then
    validate.fail("%s: %s", call, err)
  end
  return { script = source }
end

---@param call string
---@param spec distrun.RoleSpec
---@return distrun.Request
local function read_function(call, spec)
  validate.type(call, "run", spec.run, "function")
  local arguments = spawn.read_arguments(call, spec.args or {})
  local closure, err = closures.try_pack(assert(spec.run), arguments)
  if err then
    validate.fail("%s: %s", call, err)
  end
  return { closure = closure }
end

---@param spec distrun.RoleSpec
---@param index integer
---@return distrun.Role role
---@return string[]? command
local function read_role(spec, index)
  validate.type("launch", "role " .. index, spec, "table")
  if type(spec.name) ~= "string" or not spec.name:find "^[%w_][%w_.-]*$" or #spec.name > 32 then
    local reason =
      "launch: role %d needs a name of up to 32 letters, digits and _.- that starts with no . or -, not %s"
    validate.fail(reason, index, validate.describe(spec.name))
  end
  local call = "launch: role " .. spec.name
  validate.options(call, spec, ROLE_KEYS)
  validate.type(call, "daemon", spec.daemon or false, "boolean")
  if (spec.run and 1 or 0) + (spec.script and 1 or 0) + (spec.command and 1 or 0) ~= 1 then
    validate.fail("%s: give one of run, script and command", call)
  end
  local own = options.from_script(call, {
    nprocs = spec.nprocs or not spec.nproc_per_node and 1 or nil,
    hosts = spec.hosts,
    nproc_per_node = spec.nproc_per_node,
    device = spec.device or spec.daemon and "cpu" or nil,
    env = spec.env,
  }, {})
  local command, err = spec.command and read_words(call, "command", spec.command), nil
  if spec.script and python.is_script(find_script(call, spec)) then
    command, err = python.script_command { find_script(call, spec) }
  end
  if err then
    validate.fail("%s: %s", call, err)
  elseif not command then
    return {
      name = spec.name,
      options = own,
      request = (spec.run and read_function or read_script)(call, spec),
    }
  end
  ---@cast command string[]
  if not command[1] then
    validate.fail("%s: the command is empty", call)
  end
  for _, word in ipairs(read_words(call, "args", spec.args or {})) do
    command[#command + 1] = word
  end
  return { name = spec.name, options = own }, command
end

---@param specs distrun.RoleSpec[]
---@return distrun.Program program of the first world, with the others
local function read_worlds(specs)
  local title, names = "launch at " .. native.locate(), {}
  local shared = { arguments = { "distrun", "(launch)" }, title = title, roles = {} }
  local commands, daemons = {}, {}
  for index = 1, table.maxn(specs) do
    local role, command = read_role(specs[index], index)
    if names[role.name] then
      validate.fail("launch: two roles are called %s", role.name)
    elseif command or specs[index].daemon then
      table.insert(specs[index].daemon and daemons or commands, {
        arguments = command or shared.arguments,
        title = title .. ", role " .. role.name,
        name = role.name,
        is_command = command ~= nil,
        is_daemon = specs[index].daemon,
        roles = { role },
      })
    else
      table.insert(shared.roles, role)
    end
    names[role.name] = true
  end
  local first = shared.roles[1] and shared or table.remove(commands, 1)
  if not first then
    validate.fail "launch: it needs a role that is no daemon"
  end
  for _, daemon in ipairs(daemons) do
    commands[#commands + 1] = daemon
  end
  first.others = commands
  return first
end

---@param chosen distrun.JobOptions
---@param program distrun.Program
---@param control {job: distrun.JobHandle?, hooks: distrun.Hooks?}
---@param raises boolean a failed job raises its cause
---@return table outcome
local function run_job(chosen, program, control, raises)
  local ok, outcome, err = failure.pass(spawn.plan_and_run, chosen, program, nil, control)
  if not ok and not raises and failure.is(outcome) and outcome.hosts then
    local described = report_json.describe_without_outcome(1, outcome.message, outcome.hosts)
    described.results = {}
    return described
  elseif not ok then
    error(outcome, 0)
  elseif not outcome then
    validate.fail("launch: %s", err)
  elseif not outcome.ok and raises then
    spawn.raise(outcome)
  end
  local described = report_json.describe(outcome)
  described.results = outcome.plan.program.is_command and {} or outcome.results
  return described
end

---Checks the description of a job.
---@param spec table the roles as a list, and the job's options by name
---@return fun(job: distrun.JobHandle?): table run runs the job, and gives or raises its outcome
local function prepare(spec)
  validate.type("launch", "its argument", spec, "table")
  if identity.world_size > 1 then
    validate.fail(
      "launch: this script already runs on %d ranks; start it without -n",
      identity.world_size
    )
  end
  local named = {}
  for key, value in next, spec do
    if type(key) ~= "number" then
      named[key] = value
    end
  end
  local given = options.from_script("launch", named, { "check", "on" })
  validate.type("launch", "check", spec.check or false, "boolean")
  if given.nproc or given.nproc_per_node then
    validate.fail "launch: each role has its own nprocs"
  end
  local chosen = options.merge(settings.options, given)
  chosen.nproc, chosen.nproc_per_node = nil, nil
  local program, raises, hooks, err = read_worlds(spec), spec.check ~= false, nil, nil
  if spec.on ~= nil then
    hooks, err = Policy.check_hooks(spec.on)
  end
  if err then
    validate.fail("launch: on: %s", err)
  end
  return function(job)
    return run_job(chosen, program, { job = job, hooks = hooks }, raises)
  end
end

---@param spec table the roles as a list, and the job's options by name
---@return table outcome what --report writes, and `results`
function launch.run(spec)
  return (prepare(spec)())
end

---Like `run`, but returns at once. The job goes on whenever the script waits in distrun.
---@param spec table
---@return distrun.JobHandle
function launch.start(spec)
  local run, job = prepare(spec), JobHandle.new()
  tasks.start(function()
    local ok, outcome = pcall(run, job)
    function job.result()
      if not ok then
        error(outcome, 0)
      end
      return outcome
    end
  end)
  tasks.step()
  return job
end

return launch
