-- Running a job to its end, through its attempts. Between them, its policy decides what happens next.
local attempt = require "distrun.job.attempt"
local lazy = require "distrun.util.lazy"
local lists = require "distrun.util.lists"
local native = require "distrun.native"
local restart = require "distrun.job.restart"

local OutputLines = lazy "distrun.job.output_lines"
local agent_rpc = lazy "distrun.cluster.agent_rpc"
local breakpoint = lazy "distrun.api.breakpoint"
local exit = lazy "distrun.report.exit"
local job_signals = lazy "distrun.job.forward_signals"
local late_nodes = lazy "distrun.cluster.late_nodes"
local owner_output = lazy "distrun.job.owner_output"
local report_files = lazy "distrun.report.files"
local report_json = lazy "distrun.report.json"
local report_text = lazy "distrun.report.text"
local starters = lazy "distrun.job.starters"
local tasks = lazy "distrun.util.tasks"

---@class distrun.PastAttempt
---@field started number in seconds since 1970
---@field ended number
---@field hosts string[]
---@field cause? distrun.Failure

---@class distrun.Attempts
---@field owner distrun.Owner
---@field settings distrun.RunSettings
---@field job? distrun.JobHandle
---@field history distrun.PastAttempt[]
---@field stopped_by? integer a signal that has come while no attempt ran
local Attempts = {}
Attempts.__index = Attempts

local NO_ANSWER = { exclude = {}, env = {} }

---@param plan distrun.Plan
---@return string[]
local function hosts_of(plan)
  return lists.union(lists.map({ plan, unpack(plan.others) }, function(world)
    return world.layout.hosts
  end))
end

---Whether the job is to end at once, while no attempt runs.
---@return any
function Attempts:is_over()
  local request, deadline = self.job and self.job.request, self.owner.attempt.deadline
  return self.stopped_by
    or request and request.action == "stop"
    or deadline and native.now() >= deadline
end

---@param name string
---@param event table
---@return distrun.Answer
function Attempts:ask(name, event)
  local policy = self.job and self.job.policy
  return policy and policy:ask(name, event, function()
    return self:is_over()
  end) or NO_ANSWER
end

---@param hooks distrun.AttemptHooks which are changed
---@param plan distrun.Plan
---@return distrun.OutputLines? lines
function Attempts:add_policy_hooks(hooks, plan)
  local job = self.job --[[@as distrun.JobHandle]]
  function hooks.on_start(running)
    job.attempt = running
    if job.request then
      running:stop_for(job.request.reason)
    end
  end
  local policy = job.policy
  function hooks.on_notice(event)
    if policy then
      policy:notify("notice", event)
    end
  end
  if not policy or not policy:has "output" then
    return nil
  end
  for _, world in ipairs { plan, unpack(plan.others) } do
    world.layout.reports_output = true
  end
  local lines = OutputLines.new(function(event)
    policy:notify("output", event)
  end)
  function hooks.on_output(rank, event)
    lines:add(rank, event)
  end
  return lines
end

---@param plan distrun.Plan
---@return distrun.Outcome
function Attempts:run_one(plan)
  local cluster, job = self.owner.cluster, self.job
  local hooks = { request = self.settings.request, watcher = self.settings.watcher }
  function hooks.start_nodes(world, request)
    return cluster and agent_rpc.start_nodes(cluster, world, request) or { links = {} }
  end
  function hooks.open_console(world, outcome, event)
    return breakpoint.open_console(world, outcome, event)
  end
  if job and cluster and cluster.places and not cluster.shares_port then
    function hooks.poll()
      if late_nodes.poll(cluster) and plan.has_restarts and not job.request then
        job:restart "a node has arrived"
      end
    end
  end
  local lines = job and self:add_policy_hooks(hooks, plan)
  local began = native.wall_time()
  local outcome = job and job.request and attempt.cancel(plan, job.request.reason)
    or attempt.run(plan, hooks)
  if job then
    job.attempt = nil
  end
  if lines then
    lines:finish()
  end
  table.insert(
    self.history,
    { started = began, ended = native.wall_time(), hosts = hosts_of(plan), cause = outcome.cause }
  )
  outcome.history = self.history
  return outcome
end

---Asks the policy before an attempt, and plans anew if its answer changes anything.
---@param plan distrun.Plan
---@return distrun.Plan? plan
---@return string? err
function Attempts:prepare(plan)
  local answer = self:ask("start", { attempt = plan.attempt, hosts = hosts_of(plan) })
  if not answer.exclude[1] and not next(answer.env) then
    return plan
  end
  return self.owner:plan_again(answer)
end

---@param outcome distrun.Outcome of an attempt that has failed
---@return distrun.Answer? answer nil if the job ends here
function Attempts:decide(outcome)
  local job, answer = self.job or {}, NO_ANSWER
  if not restart.is_possible(outcome) then
    return nil
  elseif not job.request then
    answer = self:ask(
      "failure",
      { attempt = outcome.plan.attempt, cause = report_json.describe_cause(outcome.cause) }
    )
  end
  local action = job.request and job.request.action
    or answer.action
    or restart.default_action(outcome)
  if answer.action == "restart" and (outcome.plan.options.max_restarts or 0) == 0 then
    local warning = "distrun: warning: the policy asks for a restart, which needs --max-restarts\n"
    owner_output.write(io.stderr, warning, outcome.plan.deadline)
  end
  if action == "stop" or not outcome.plan.has_restarts then
    return nil
  end
  job.request = nil
  return answer
end

---Makes the reason for which the job has ended between two attempts its cause.
---@param outcome distrun.Outcome
function Attempts:blame_interruption(outcome)
  local request = self.job and self.job.request
  if self.stopped_by then
    outcome.stopped_by = self.stopped_by
    outcome:replace_cause(exit.interruption(self.stopped_by))
  elseif request and request.action == "stop" then
    outcome:replace_cause({ kind = "stopped", ranks = {}, message = request.reason }, 1)
  else
    outcome:replace_cause(exit.time_limit(outcome.time_limit))
  end
end

---@param outcome distrun.Outcome of an attempt that has failed
---@return distrun.Plan? plan of the next attempt; nil if there is none
function Attempts:plan_restart(outcome)
  local answer, deadline = self:decide(outcome), outcome.plan.deadline
  if not answer then
    outcome.stopped_by = outcome.stopped_by or self.stopped_by
    return nil
  elseif not self:is_over() then
    owner_output.write(io.stderr, report_text.format_restart(outcome), deadline)
    if self.owner.options.report then
      report_files.write_progress(self.owner.options.report, outcome)
    end
    tasks.wait_until(function()
      return self:is_over()
    end, math.min(native.now() + (answer.delay or 0), deadline or math.huge))
  end
  if self:is_over() then
    return self:blame_interruption(outcome)
  end
  local ok, plan, err = pcall(self.owner.plan_next_attempt, self.owner, outcome, answer)
  if ok and plan then
    ok, plan, err = pcall(self.prepare, self, plan)
  end
  if self.stopped_by then
    return self:blame_interruption(outcome)
  elseif not ok or not plan then
    owner_output.write(
      io.stderr,
      ("distrun: cannot restart: %s\n"):format(tostring(err or plan)),
      deadline
    )
    return nil
  end
  return plan
end

---@param first distrun.Plan
---@return distrun.Outcome? outcome of the last attempt
---@return string? err why there was none
function Attempts:run(first)
  local plan, err = self:prepare(first)
  local outcome
  while plan do
    if self.stopped_by then -- It has come before the first attempt, which then ends at once.
      self.job:stop(exit.interruption(self.stopped_by).message)
    end
    outcome = self:run_one(plan)
    plan = not outcome.ok and self:plan_restart(outcome) or nil
  end
  for _, id in ipairs(self.owner.options.standby and self.owner.attempt.ids or {}) do
    starters.stop(id)
  end
  local policy = self.job and self.job.policy
  if outcome and policy then
    outcome.stopped_by = outcome.stopped_by or self.stopped_by
    self.stopped_by = nil -- A further signal gives up on the last hook.
    policy:ask("finish", { outcome = report_json.describe(outcome) }, function()
      return self.stopped_by
    end)
  end
  return outcome, err
end

local attempts = {}

---@param owner distrun.Owner
---@param plan distrun.Plan that of the first attempt
---@param settings distrun.RunSettings
---@return distrun.Outcome? outcome of the last attempt
---@return string? err why there was none
function attempts.run(owner, plan, settings)
  local job = owner.job
  local self =
    setmetatable({ owner = owner, settings = settings, job = job, history = {} }, Attempts)
  if not job or not job.policy then
    return self:run(plan)
  end
  -- The hooks must get to see the end, so a signal does not end this process between attempts either.
  local restore_signals = job_signals.intercept({}, function(number)
    self.stopped_by = self.stopped_by or number
    if not job.attempt and owner.cluster then
      owner.cluster.interruption = exit.interruption(number).message
    end
  end)
  local ok, outcome, err = pcall(self.run, self, plan)
  restore_signals()
  job.policy:close()
  if not ok then
    error(outcome, 0)
  end
  return outcome, err
end

return attempts
