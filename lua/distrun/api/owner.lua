-- The owner of a job takes it through its three steps: discover, plan and start. The commands, `spawn`
-- and `launch` all run their jobs through this class.
local discover = require "distrun.cluster.discover"
local launch_mode = require "distrun.plan.launch_mode"
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local planner = require "distrun.plan"
local programs = require "distrun.plan.program"
local restart = require "distrun.job.restart"

local Cluster = lazy "distrun.cluster"
local agent_rpc = lazy "distrun.cluster.agent_rpc"
local allocations = lazy "distrun.rendezvous.allocation"
local breakpoint = lazy "distrun.api.breakpoint"
local net_address = lazy "distrun.net.address"
local report_files = lazy "distrun.report.files"
local report_text = lazy "distrun.report.text"

---What a job takes over from a script or a suite that runs several jobs in turn.
---@class distrun.EnclosingJob
---@field deadline? number
---@field time_limit? number the seconds that led to the deadline
---@field restarts? integer how many it has already used
---@field trace? string a trace file that it begins and finishes itself

---@class distrun.Owner
---@field options distrun.JobOptions
---@field program distrun.Program
---@field mode distrun.LaunchMode
---@field cluster? distrun.Cluster
---@field enclosing distrun.EnclosingJob
---@field attempt? distrun.AttemptInfo that of the latest plan
local Owner = {}
Owner.__index = Owner

---The ranks on this host need no ssh, unless the user has given --ssh.
---@param options distrun.JobOptions
---@param hosts distrun.Host[]
---@return string name empty if none of the hosts is this one
local function find_own_name(options, hosts)
  if options.ssh then
    return ""
  end
  for _, host in ipairs(hosts) do
    if not host.port and net_address.is_own_name(host.name) then
      return host.name
    end
  end
  return ""
end

---Chooses where a job runs, and contacts nobody yet.
---@param options distrun.JobOptions
---@param program distrun.Program
---@return distrun.LaunchMode mode
---@return distrun.Cluster? cluster
local function choose_nodes(options, program)
  local hosts, allocation = programs.named_hosts(options, program), nil
  if #hosts == 0 then
    allocation = allocations.find(options, program)
  end
  local is_slurm = allocation ~= nil and allocation.is_slurm
  local mode = launch_mode.for_owner(#hosts > 0 or allocation ~= nil and not is_slurm, is_slurm)
  if not mode.has_cluster then
    return mode
  end
  hosts = allocation and allocation.hosts or hosts
  local host_of_name = {}
  for _, host in ipairs(hosts) do
    host_of_name[host.name] = host
  end
  return mode,
    Cluster.new {
      mode = mode,
      options = options,
      own_name = is_slurm and "" or find_own_name(options, hosts),
      hosts = allocation and hosts,
      host_of_name = host_of_name,
    }
end

---@class distrun.OwnerSettings
---@field options distrun.JobOptions
---@field program distrun.Program
---@field cluster? distrun.Cluster nodes that have already met this process
---@field mode? distrun.LaunchMode by default the cluster's, or else chosen from the options
---@field enclosing? distrun.EnclosingJob

---Whoever makes an owner must shut its cluster down in the end, if it has one.
---@param settings distrun.OwnerSettings
---@return distrun.Owner
function Owner.new(settings)
  local mode, cluster = settings.mode, settings.cluster
  if cluster then
    mode = mode or cluster.mode
  elseif not mode then
    mode, cluster = choose_nodes(settings.options, settings.program)
  end
  return setmetatable({
    options = settings.options,
    program = settings.program,
    mode = mode,
    cluster = cluster,
    enclosing = settings.enclosing or {},
  }, Owner)
end

---@return distrun.AttemptInfo
function Owner:first_attempt()
  local enclosing, external = self.enclosing, self.cluster and self.cluster.external
  local attempt = { ids = {}, number = enclosing.restarts or 0, started = native.now() }
  for index = 1, 1 + #(self.program.others or {}) do
    attempt.ids[index] = external and external.job_id or native.random_id()
  end
  if (self.options.time_limit or 0) > 0 then
    attempt.time_limit = self.options.time_limit
    attempt.deadline = attempt.started + attempt.time_limit
  end
  if enclosing.deadline and enclosing.deadline < (attempt.deadline or math.huge) then
    attempt.deadline, attempt.time_limit = enclosing.deadline, enclosing.time_limit
  end
  return attempt
end

---@param is_dry_run? boolean
---@return distrun.Plan? plan
---@return string? err
function Owner:discover_and_plan(is_dry_run)
  local options, program, attempt = self.options, self.program, assert(self.attempt)
  if self.mode.is_singleton then
    local world = { options = options, program = program }
    return planner.for_singleton(world, self.mode, native.hostname(), attempt)
  end
  local discovery, err = discover.run(options, program, self.mode, self.cluster, is_dry_run)
  if not discovery then
    return nil, err
  end
  local plan, blamed
  plan, err, blamed = planner.make(options, program, discovery, attempt)
  if blamed then
    self.cluster.blamed = { blamed }
  end
  return plan, err
end

---Plans a new job. This starts the agents of other nodes, and raises a failure if they do not join.
---@param is_dry_run? boolean take the other nodes to be like this one, and do not contact them
---@return distrun.Plan? plan
---@return string? err
function Owner:plan(is_dry_run)
  local err = programs.check_options(self.options, self.program)
  if err then
    return nil, err
  end
  self.attempt = self:first_attempt()
  local plan
  plan, err = self:discover_and_plan(is_dry_run)
  for _, warning in ipairs(plan and plan.warnings or {}) do
    io.stderr:write("distrun: warning: ", warning, "\n")
  end
  return plan, err
end

---@class distrun.RunSettings
---@field request? distrun.Request for Lua ranks
---@field watcher? distrun.Watcher
---@field judge? fun(outcome: distrun.Outcome) may overrule the outcome before it is written

---@param plan distrun.Plan
---@param settings distrun.RunSettings
---@return distrun.Outcome
function Owner:run_attempts(plan, settings)
  local hooks = { request = settings.request, watcher = settings.watcher }
  function hooks.start_nodes(world, request)
    return self.cluster and agent_rpc.start_nodes(self.cluster, world, request) or { links = {} }
  end
  function hooks.open_console(job, outcome, event)
    return breakpoint.open_console(job, outcome, event)
  end
  return restart.run(plan, hooks, function(failed)
    for _, name in ipairs(failed.preempted) do
      self.cluster:dismiss(name)
    end
    if self.cluster and self.cluster.shares_port then
      self.cluster:listen_again()
    end
    self.attempt.number = self.attempt.number + 1
    return self:discover_and_plan()
  end)
end

---Runs the job to its end, and writes the files of --report and --trace.
---@param plan distrun.Plan
---@param settings distrun.RunSettings
---@return distrun.Outcome? outcome of the last attempt
---@return string? err why the job could not start
function Owner:run(plan, settings)
  local files = { report = self.options.report }
  if self.options.trace ~= self.enclosing.trace then
    files.trace = self.options.trace
  end
  local err = next(files) and report_files.begin(files)
  if err then
    return nil, err
  end
  local outcome = self:run_attempts(plan, settings)
  if settings.judge then
    settings.judge(outcome)
  end
  err = next(files) and report_files.finish(files, outcome)
  if err and outcome.ok then
    outcome:add_job_error(1, err)
    outcome:conclude()
  elseif err and err ~= outcome.cause.message then
    io.stderr:write("distrun: ", err, "\n")
  end
  if self.cluster and not outcome.ok then
    self.cluster.last_report = report_text.format(outcome)
  end
  return outcome
end

return Owner
