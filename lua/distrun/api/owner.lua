-- The owner of a job takes it through its three steps: discover, plan and start. The commands, `spawn`
-- and `launch` all run their jobs through this class.
local attempts = require "distrun.api.attempts"
local discover = require "distrun.cluster.discover"
local launch_mode = require "distrun.plan.launch_mode"
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local planner = require "distrun.plan"
local programs = require "distrun.plan.program"

local Cluster = lazy "distrun.cluster"
local HostPool = lazy "distrun.cluster.host_pool"
local JobHandle = lazy "distrun.api.job_handle"
local Policy = lazy "distrun.job.policy"
local allocations = lazy "distrun.rendezvous.allocation"
local defaults = lazy "distrun.util.defaults"
local job_options = lazy "distrun.plan.options"
local late_nodes = lazy "distrun.cluster.late_nodes"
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
---@field job? distrun.JobHandle if a script, a policy or a late node can act on the job
---@field pool? distrun.HostPool
---@field attempt? distrun.AttemptInfo that of the latest plan
local Owner = {}
Owner.__index = Owner

-- A host that can be replaced gets the heartbeat's time to join, but at least this many seconds.
local SHORTEST_JOIN_TIMEOUT = 5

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
---@field job? distrun.JobHandle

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
    job = settings.job,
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
  if self.cluster and self.cluster.places and not is_dry_run then
    late_nodes.gather(self.cluster)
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

---Plans, and meanwhile replaces the hosts that do not join, as long as the job can do without them.
---@param is_dry_run? boolean
---@return distrun.Plan? plan
---@return string? err
function Owner:plan_with_spares(is_dry_run)
  local pool, cluster = self.pool, self.cluster
  if not pool or not cluster then
    return self:discover_and_plan(is_dry_run)
  end
  while not pool:check() do
    local timeout = math.max(self.options.heartbeat or defaults.HEARTBEAT, SHORTEST_JOIN_TIMEOUT)
    cluster.join_timeout, cluster.blamed = pool:has_room() and timeout or nil, nil
    local ok, plan, err = pcall(self.discover_and_plan, self, is_dry_run)
    cluster.join_timeout = nil
    if ok then
      return plan, err
    elseif not cluster.blamed or not pool:has_room() then
      error(plan, 0)
    end
    io.stderr:write(("distrun: %s\n"):format(plan))
    for _, name in ipairs(cluster.blamed) do
      pool:remove(name)
    end
  end
  return nil, pool:check()
end

---Lets a script's hooks, or those of a policy's file, act on the job.
---@param hooks? distrun.Hooks
---@return string? err
function Owner:use_policy(hooks)
  local has_file = self.options.policy or (os.getenv "DISTRUN_POLICY" or "") ~= ""
  if self.mode.is_singleton then -- The policy is for the jobs that it spawns.
    return nil
  elseif hooks or has_file or self.mode.name == "static" then
    self.job = self.job or JobHandle.new()
  end
  local err
  if hooks or has_file then
    self.job.policy, err = Policy.new(self.options, self.job, hooks)
  end
  return err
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
  local starts_hosts = self.mode.has_cluster and self.mode.owner_starts_nodes
  if starts_hosts and (self.job or self.options.spares or self.options.min_nodes) then
    self.pool = self.pool or HostPool.new(self.options, self.program, self.cluster)
  elseif self.options.spares and not self.mode.is_singleton then
    return nil,
      "--spares needs --hosts or an allocation; with --nnodes, start a further distrun instead"
  end
  self.attempt = self:first_attempt()
  local plan
  plan, err = self:plan_with_spares(is_dry_run)
  for _, warning in ipairs(plan and plan.warnings or {}) do
    io.stderr:write("distrun: warning: ", warning, "\n")
  end
  return plan, err
end

---@class distrun.RunSettings
---@field request? distrun.Request for Lua ranks
---@field watcher? distrun.Watcher
---@field judge? fun(outcome: distrun.Outcome) may overrule the outcome before it is written

---@param host string as reports call it
---@return string? err
function Owner:exclude(host)
  local cluster = self.cluster
  if self.pool and not self.pool:knows(host) then
    io.stderr:write(
      ("distrun: warning: the policy excludes %s, which is no host of the job\n"):format(host)
    )
  elseif self.pool then
    local err = "the job cannot do without %s; see --spares and --min-nodes"
    return not self.pool:remove(host) and err:format(host) or nil
  end
  local is_found = false
  for name, node in next, cluster and cluster.places and cluster.nodes or {} do
    if node.host == host then
      assert(cluster):dismiss(name, "was excluded by the job's policy")
      is_found = true
    end
  end
  return not is_found
      and host == native.hostname()
      and ("%s cannot be excluded, since the job's distrun runs there"):format(host)
    or nil
end

---Plans the same attempt anew, with what a policy has asked for.
---@param answer distrun.Answer
---@return distrun.Plan? plan
---@return string? err
function Owner:plan_again(answer)
  for _, host in ipairs(answer.exclude) do
    local err = self:exclude(host)
    if err then
      return nil, err
    end
  end
  if next(answer.env) then
    self.options.env = job_options.merge(self.options, { env = answer.env }).env
  end
  return self:plan_with_spares()
end

---A host that is lost is tried again only if the job cannot do without it.
---@param failed distrun.Outcome
---@param answer distrun.Answer
---@return distrun.Plan? plan
---@return string? err
function Owner:plan_next_attempt(failed, answer)
  for _, name in ipairs(failed.preempted) do
    self.cluster:dismiss(name, "received SIGTERM")
  end
  for _, names in ipairs(self.pool and { failed.preempted, failed.lost } or {}) do
    for _, name in ipairs(names) do
      self.pool:remove(name)
    end
  end
  if self.cluster and self.cluster.shares_port then
    self.cluster:listen_again()
  end
  self.attempt.number = self.attempt.number + 1
  return self:plan_again(answer)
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
  local outcome
  outcome, err = attempts.run(self, plan, settings)
  if not outcome then
    return nil, err
  elseif settings.judge then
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
