-- A job's outcome: how each rank has ended, and the first cause of a failure.
local lazy = require "distrun.util.lazy"
local record = require "distrun.report.record"

local MpiState = lazy "distrun.report.mpi_state"
local diagnosis = lazy "distrun.report.diagnosis"
local lists = lazy "distrun.util.lists"
local mpi = lazy "distrun.plan.mpi"
local rank_status = lazy "distrun.report.rank_status"
local report_text = lazy "distrun.report.text"

---@class distrun.RankOutcome
---@field rank integer
---@field host string
---@field role string
---@field pid? integer absent if the rank never started, or if its end was not seen
---@field exit_code? integer
---@field signal? integer
---@field last? distrun.Location where it ended
---@field status? distrun.RankStatus where it was when the job was told to end
---@field has_returned? boolean from what it was asked to run
---@field stopped? boolean distrun has ended it
---@field outlasted_grace? boolean so distrun has killed it
---@field is_lost? boolean with its node
---@field failure? distrun.Failure
---@field exception? distrun.Exception
---@field raised_as? integer the order of that exception among the failures
---@field diagnosed_call? {call: string, location: string?} its side of a mismatch
---@field final_wait? distrun.RankStatus its last status, even if it had ended by then
---@field raised? boolean the failure is an error that its script raised

---@class distrun.RecordedFailure
---@field failure distrun.Failure
---@field order number failures that began earlier have a lower one
---@field exit_code integer the job's, if this failure turns out to be the cause

---@class distrun.Outcome
---@field plan distrun.Plan
---@field time_limit? number the limit that a stop for "time_limit" refers to
---@field ok boolean
---@field exit_code integer
---@field cause distrun.Failure nil if ok
---@field stopped_by? integer the signal that ended the job from outside
---@field preempted string[] the nodes that SIGTERM has taken from a job which may restart
---@field lost string[] the nodes whose links have closed or fallen silent
---@field history? distrun.PastAttempt[] all attempts of the job, with this one last
---@field has_job_error? boolean such as output that cannot be written, which no restart cures
---@field own_silence? distrun.Failure the freeze of the owner's node, which follows from no other failure
---@field mpi? distrun.MpiState once a rank of a program has exited, or has called MPI
---@field has_mpi_failure? boolean so the ranks must be stopped, though none need have exited
---@field is_overruled? boolean
---@field is_spawning? boolean the job is a singleton that is running a job of its own
---@field spawned? {description: table?, report: string?} how the latest such job has ended
---@field others distrun.Outcome[] of the job's further worlds
---@field blamed? distrun.Outcome the world that has the cause, if that is one of the others
---@field statuses distrun.RankStatus[] the answers so far to the status query that is under way
---@field ranks distrun.RankOutcome[]
---@field results any[]
---@field last_order integer
---@field failures distrun.RecordedFailure[] in the order of their arrival
local Outcome = {}
Outcome.__index = Outcome

-- A failure of these kinds is no cause if its culprit has a failure of its own.
local MAY_BE_DERIVED = { guard = true, peer_failed = true, peer_exited = true, interrupted = true }

---@param plan distrun.Plan
---@return distrun.Outcome
function Outcome.new(plan)
  local self = setmetatable({ plan = plan, time_limit = plan.time_limit, last_order = 0 }, Outcome)
  self.ranks, self.results, self.failures, self.statuses, self.others = {}, {}, {}, {}, {}
  self.preempted, self.lost = {}, {}
  for i, rank in ipairs(plan.ranks) do
    self.ranks[i] = { rank = rank.rank, host = rank.host, role = rank.role.name }
    self.results[i] = false
  end
  return self
end

---@return integer
function Outcome:next_order()
  self.last_order = self.last_order + 1
  return self.last_order
end

---@param failure distrun.Failure
---@param exit_code integer
---@param order? number if it began before now
function Outcome:add_failure(failure, exit_code, order)
  order = order or self:next_order()
  table.insert(self.failures, { failure = failure, exit_code = exit_code, order = order })
end

---Records a failure of the job itself, which is no rank's fault.
---@param status integer
---@param message string
function Outcome:add_job_error(status, message)
  self.has_job_error = true
  self:add_failure({ kind = "error", ranks = {}, message = message }, status)
end

---Follows the ranks of a program in and out of MPI. Lua ranks have their own checks.
---@return distrun.MpiState?
function Outcome:get_mpi()
  if not self.mpi and self.plan.program.is_command and mpi.is_offered(self.plan) then
    self.mpi = MpiState.new(self.plan)
  end
  return self.mpi
end

---@param failure? distrun.Failure
function Outcome:add_mpi_failure(failure)
  if failure then
    local rank = self.ranks[failure.ranks[1] + 1]
    self.has_mpi_failure, rank.failure = true, rank.failure or failure
    self:add_failure(failure, failure.exit_code or 1)
  end
end

---Records that the owner's node was frozen for so long that other nodes have left the job.
function Outcome:add_own_silence()
  self.own_silence = {
    kind = "peer_failed",
    ranks = lists.pluck(self.plan.own_ranks, "rank"),
    message = report_text.describe_own_silence(self.plan.options),
  }
  self:add_failure(self.own_silence, 1)
end

---@return distrun.RankStatus[]
function Outcome:take_statuses()
  local statuses = self.statuses
  self.statuses = {}
  return rank_status.sort(statuses)
end

---@param event distrun.Event
function Outcome:record(event)
  if record[event.kind] then
    record[event.kind](self, event)
  end
end

---Whether some ranks still run, and each of them is one that another rank has timed out on.
---@return boolean
function Outcome:has_only_late_ranks()
  local is_late, any_runs = {}, false
  for _, each in ipairs(self.failures) do
    if each.failure.kind == "timeout" then
      for _, rank in ipairs(each.failure.origins or each.failure.ranks) do
        is_late[rank] = true
      end
    end
  end
  for _, rank in ipairs(self.ranks) do
    local runs = not rank.pid and not rank.is_lost
    if runs and not is_late[rank.rank] then
      return false
    end
    any_runs = any_runs or runs
  end
  return any_runs
end

---@param rank integer
---@return distrun.Failure?
function Outcome:failure_of(rank)
  return self.ranks[rank + 1] and self.ranks[rank + 1].failure
end

---The ranks behind a timeout, less those that turn out to have timed out on other ranks themselves.
---@param timeout distrun.Failure
---@return integer[]
function Outcome:find_origins(timeout)
  return lists.filter(timeout.origins, function(rank)
    local own = self:failure_of(rank)
    return not (own and own.origins) or lists.index_of(own.origins, rank)
  end)
end

---Whether a failure only follows from that of another rank.
---@param failure distrun.Failure
---@return boolean
function Outcome:is_derived(failure)
  if failure.kind == "skip" then
    return failure.follows == true
  elseif failure.is_secondary then
    return true
  elseif failure.origins then
    return #self:find_origins(failure) == 0
  elseif not MAY_BE_DERIVED[failure.kind] or failure == self.own_silence then
    return false
  end
  for _, culprit in ipairs(failure.ranks) do
    local own = self:failure_of(culprit)
    local is_same = own and own.kind == failure.kind and lists.index_of(own.ranks, culprit)
    if own and not is_same and own.kind ~= "skip" then
      return true
    end
  end
  return false
end

---The cause of a job is its failure of the lowest precedence, and among equals the earliest.
---@param failure distrun.Failure
---@return number
function Outcome:precedence(failure)
  local is_behind = self.plan.options.checks == "behind"
  if failure.kind == "time_limit" and self.plan.options.keep_going then
    return 0 -- With --keep-going no failure has ended the job, but the limit has.
  elseif failure.kind == "time_limit" and self.failures[1].failure ~= failure then
    return 2.5 -- The job was already ending, perhaps with only a victim's failure to show for it.
  elseif failure.kind == "mismatch" and (self.plan.program.is_command or is_behind) then
    -- A library often fails on a mismatch before the logs show it. But a rank that makes a call on
    -- its way out of an exception has failed before that call.
    return failure.follows_exception and 1.5 or 0.5
  end
  local precedence = failure.kind == "skip" and 3 or 1
  return self:is_derived(failure) and precedence + 1 or precedence
end

---Sets `ok`, `exit_code` and `cause` from the events so far.
---@return distrun.Outcome
function Outcome:conclude()
  local first, lowest, earliest = nil, math.huge, math.huge
  for _, each in ipairs(self.failures) do
    local precedence = self:precedence(each.failure)
    if precedence < lowest or precedence == lowest and each.order < earliest then
      first, lowest, earliest = each, precedence, each.order
    end
  end
  self.ok = not first
  self.exit_code = first and first.exit_code or 0
  self.cause = first and first.failure --[[@as distrun.Failure]]
  if first and self.cause.origins and not self:is_derived(self.cause) then
    self.cause.ranks = self:find_origins(self.cause)
  elseif first and self.cause.is_secondary then
    self.cause = diagnosis.of_victim(self, self.ranks[self.cause.ranks[1] + 1]) or self.cause
  elseif first and self.cause.kind == "stall" then
    self.cause.ranks = diagnosis.find_stalled(self)
  end
  return self
end

---@param failure distrun.Failure what has ended the job after this attempt
---@param exit_code integer
function Outcome:replace_cause(failure, exit_code)
  self.failures, self.blamed = {}, nil
  self:add_failure(failure, exit_code)
  self:conclude()
end

---Makes the outcome a failure of the job as a whole, whatever its ranks have done.
---@param status integer
---@param message string
function Outcome:overrule(status, message)
  self.ok, self.exit_code, self.is_overruled = false, status, true
  self.cause = { kind = "error", ranks = {}, message = message }
end

---Whether there is a failure other than a skip.
---@return boolean
function Outcome:has_failed()
  for _, each in ipairs(self.failures) do
    if each.failure.kind ~= "skip" then
      return true
    end
  end
  return false
end

---@param culprits integer[]
---@return string[] hosts without repeats
function Outcome:hosts_of(culprits)
  return lists.union {
    lists.map(culprits, function(rank)
      return self.ranks[rank + 1] and self.ranks[rank + 1].host
    end),
  }
end

---Makes this the outcome of the whole job.
---@param others distrun.Outcome[] of its further worlds
---@param blamed? distrun.Outcome the first of all worlds to fail
---@return distrun.Outcome
function Outcome:include(others, blamed)
  self.others = others
  for _, other in ipairs(others) do
    other:conclude()
    self.stopped_by = self.stopped_by or other.stopped_by
    table.move(other.preempted, 1, #other.preempted, #self.preempted + 1, self.preempted)
    table.move(other.lost, 1, #other.lost, #self.lost + 1, self.lost)
    self.has_job_error = self.has_job_error or other.has_job_error
    if not blamed and not other.ok and not self:has_failed() then
      blamed = other
    end
  end
  if blamed and blamed ~= self then
    self.blamed = blamed
    self.ok, self.exit_code, self.cause = false, blamed.exit_code, blamed.cause
  end
  if self.cause then
    self.cause.hosts = self.cause.hosts or (self.blamed or self):hosts_of(self.cause.ranks)
  end
  if self.plan.program.roles and self.cause and self.cause.ranks[1] then
    local culprit = (self.blamed or self).ranks[self.cause.ranks[1] + 1]
    self.cause.role = culprit and culprit.role or self.cause.role
  end
  return self
end

return Outcome
