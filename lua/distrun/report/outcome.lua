-- From a job's events to how it ended: each rank's fate, and the first cause of a failure.
local codec = require "distrun.util.codec"
local lazy = require "distrun.util.lazy"
local lists = require "distrun.util.lists"
local native = require "distrun.native"
local rank_status = require "distrun.report.rank_status"
local signal = require "distrun.process.signal"

local duration = lazy "distrun.util.duration"
local job_handle = lazy "distrun.job.handle"
local python = lazy "distrun.report.python"
local ranks = lazy "distrun.util.ranks"

---@class distrun.RankOutcome
---@field rank integer
---@field host string
---@field role string
---@field pid? integer absent if it never started, or its end was not seen
---@field exit_code? integer
---@field signal? integer
---@field last? distrun.Place where it ended
---@field seen? distrun.Sighting where it was when the job was told to end
---@field error_output? string the end of what a program wrote there
---@field has_returned? boolean from what it was asked to run
---@field stopped? boolean we ended it
---@field is_lost? boolean with its node
---@field failure? distrun.Failure
---@field raised? boolean the failure is an error of its script

---@class distrun.Outcome
---@field plan distrun.Plan
---@field ok boolean
---@field exit_code integer
---@field cause distrun.Failure nil if ok
---@field stopped_by? integer the signal that ended the job from outside
---@field has_own_problem? boolean such as output that cannot be written, which no restart cures
---@field is_overruled? boolean
---@field is_spawning? boolean its lone script is running a job
---@field spawned? {record: string, report: string?} the latest such job, as JSON
---@field others distrun.Outcome[] of the job's further worlds
---@field blamed? distrun.Outcome the world that has the cause, if that is one of those
---@field sightings distrun.Sighting[] of the survey that is arriving
---@field ranks distrun.RankOutcome[]
---@field results any[]
---@field failures {failure: distrun.Failure, exit_code: integer}[] in order
local Outcome = {}
Outcome.__index = Outcome

local TIME_LIMIT_STATUS = 124
-- Failures that only follow from what happened to their culprits.
local DERIVED = { guard = true, peer_failed = true, peer_exited = true, interrupted = true }

---@param plan distrun.Plan
---@return distrun.Outcome
function Outcome.new(plan)
  local self = setmetatable(
    { plan = plan, ranks = {}, results = {}, failures = {}, sightings = {}, others = {} },
    Outcome
  )
  for i, rank in ipairs(plan.ranks) do
    self.ranks[i] = { rank = rank.rank, host = rank.host, role = rank.role.name }
    self.results[i] = false
  end
  return self
end

---@param rank distrun.RankOutcome
---@return distrun.Failure
local function failure_of_exit(rank)
  local message = ("rank %d exited with status %d"):format(rank.rank, rank.exit_code)
  local traceback = rank.last.traceback
  if rank.signal then
    message = ("rank %d was killed by SIG%s"):format(rank.rank, signal.name(rank.signal))
  end
  if rank.signal == native.signals.KILL then -- only an injected one leaves time for last words
    message = message
      .. (
        traceback and ", as injected"
        or ", which distrun did not send; check whether it ran out of memory (see dmesg)"
      )
  end
  if rank.error_output then
    local exception
    traceback, exception = python.find_traceback(rank.error_output)
    message = exception and message .. ": " .. exception or message
  end
  local kind = rank.signal and "signal" or "exit"
  return { kind = kind, ranks = { rank.rank }, message = message, traceback = traceback }
end

---@param failure distrun.Failure
---@param exit_code integer
function Outcome:add_failure(failure, exit_code)
  table.insert(self.failures, { failure = failure, exit_code = exit_code })
end

---@param rank distrun.RankOutcome
---@param fields string[]
function Outcome:record_exit(rank, fields)
  rank.pid, rank.exit_code = tonumber(fields[2]), tonumber(fields[3])
  rank.signal = fields[4] ~= "0" and tonumber(fields[4]) or nil
  rank.stopped, rank.last = fields[5] == "1", rank_status.read(fields, 6)
  rank.error_output = fields[12]:match ".+"
  if rank.exit_code ~= 0 and not rank.failure and not rank.stopped then
    rank.failure = failure_of_exit(rank)
    self:add_failure(rank.failure, rank.exit_code)
  end
end

---@param number integer the signal
---@param reason string
function Outcome:record_stop(number, reason)
  if reason == "time_limit" then
    local limit = duration.format(self.plan.time_limit)
    self:add_failure(
      { kind = reason, ranks = {}, message = "it reached its time limit of " .. limit },
      TIME_LIMIT_STATUS
    )
  elseif reason ~= "unneeded" then
    local message = reason == "quit" and "it was ended at a breakpoint"
      or "distrun received SIG" .. signal.name(number)
    self.stopped_by = self.stopped_by or number
    self:add_failure({ kind = "signal", ranks = {}, message = message }, 128 + number)
  end
end

---@param event distrun.Event
function Outcome:record_loss(event)
  local node, lost = tonumber(event.fields[1]), {}
  local failure = { kind = "peer_failed", ranks = lost }
  for i, rank in ipairs(self.ranks) do
    if self.plan.ranks[i].node_rank == node and not rank.pid then
      lost[#lost + 1], rank.is_lost, rank.failure = rank.rank, true, rank.failure or failure
    end
  end
  if lost[1] then
    failure.message = ("node %d (%s), with %s, %s"):format(
      node,
      self.plan.layout.hosts[node + 1],
      ranks.label(lost),
      job_handle.describe_loss(self.plan, event)
    )
    self:add_failure(failure, 1)
  end
end

---@return distrun.Sighting[]
function Outcome:take_sightings()
  local sightings = self.sightings
  self.sightings = {}
  return rank_status.sort(sightings)
end

---@param event distrun.Event
function Outcome:record(event)
  local fields = event.fields
  local number = tonumber(fields[1]) --[[@as integer]]
  if event.kind == "result" then
    self.ranks[number + 1].has_returned = true
    self.results[number + 1] = codec.decode(fields[2]) or false
  elseif event.kind == "error" then
    local rank, failure = self.ranks[number + 1], codec.decode(fields[2])
    rank.failure, rank.raised = failure, true
    self:add_failure(failure, failure.exit_code or 1)
  elseif event.kind == "exited" then
    self:record_exit(self.ranks[number + 1], fields)
  elseif event.kind == "where" then
    table.insert(self.sightings, rank_status.read_sighting(fields))
  elseif event.kind == "surveyed" then
    for _, seen in ipairs(self:take_sightings()) do
      local rank = self.ranks[seen.rank + 1]
      rank.seen = seen.pid and not rank.raised and seen or nil
    end
  elseif event.kind == "note" and fields[2] == "spawn" then
    self.is_spawning = not fields[3]
    self.spawned = fields[3] and { record = fields[3], report = fields[4] }
  elseif event.kind == "stopping" then
    self:record_stop(number, fields[2])
  elseif event.kind == "problem" then
    self.has_own_problem = true
    local where = fields[3] and ("on %s: "):format(self.plan.layout.hosts[fields[3] + 1]) or ""
    self:add_failure({ kind = "error", ranks = {}, message = where .. fields[2] }, number)
  elseif event.kind == "lost" then
    self:record_loss(event)
  end
end

---Whether ranks are left, and others have ended on a timeout in waiting for each of them.
---@return boolean
function Outcome:has_only_late_ranks()
  local is_late, any = {}, false
  for _, each in ipairs(self.failures) do
    for _, rank in
      ipairs(each.failure.kind == "timeout" and (each.failure.origins or each.failure.ranks) or {})
    do
      is_late[rank] = true
    end
  end
  for _, rank in ipairs(self.ranks) do
    local runs = not rank.pid and not rank.is_lost
    if runs and not is_late[rank.rank] then
      return false
    end
    any = any or runs
  end
  return any
end

---The ranks behind a timeout, less those that turn out to have timed out in waiting for others.
---@param timeout distrun.Failure
---@return integer[]
function Outcome:find_origins(timeout)
  local origins = {}
  for _, rank in ipairs(timeout.origins) do
    local own = self.ranks[rank + 1] and self.ranks[rank + 1].failure
    local waited = own and own.origins and not lists.index_of(own.origins, rank)
    origins[#origins + 1] = not waited and rank or nil
  end
  return origins
end

---@param failure distrun.Failure
---@return boolean
function Outcome:is_derived(failure)
  if failure.kind == "skip" then
    return failure.follows == true
  elseif failure.kind == "exit" then
    return python.has_lost_a_peer(failure.message)
  elseif failure.origins then
    return #self:find_origins(failure) == 0
  end
  for _, culprit in ipairs(DERIVED[failure.kind] and failure.ranks or {}) do
    local own = self.ranks[culprit + 1] and self.ranks[culprit + 1].failure
    local is_same = own and own.kind == failure.kind and lists.index_of(own.ranks, culprit)
    if own and not is_same and own.kind ~= "skip" then
      return true
    end
  end
  return false
end

---@return distrun.Outcome
function Outcome:conclude()
  -- Any failure comes before a skip, and a cause before its effects.
  local first, least = nil, math.huge
  for _, each in ipairs(self.failures) do
    local order = (each.failure.kind == "skip" and 2 or 0)
      + (self:is_derived(each.failure) and 1 or 0)
    -- Under keep_going no failure has ended the job, but the limit has.
    order = each.failure.kind == "time_limit" and self.plan.options.keep_going and -1 or order
    if order < least then
      first, least = each, order
    end
  end
  self.ok, self.exit_code = not first, first and first.exit_code or 0
  self.cause = first and first.failure --[[@as distrun.Failure]]
  if first and self.cause.origins and not self:is_derived(self.cause) then
    self.cause.ranks = self:find_origins(self.cause)
  end
  return self
end

---Makes it a failure of the job as a whole, whatever its ranks have done.
---@param status integer
---@param message string
function Outcome:overrule(status, message)
  self.ok, self.exit_code, self.is_overruled = false, status, true
  self.cause = { kind = "error", ranks = {}, message = message }
end

---@return boolean
function Outcome:has_failed()
  for _, each in ipairs(self.failures) do
    if each.failure.kind ~= "skip" then
      return true
    end
  end
  return false
end

---Makes this the outcome of the whole job.
---@param others distrun.Outcome[] of its further worlds
---@param blamed? distrun.Outcome the first of all to fail
---@return distrun.Outcome
function Outcome:include(others, blamed)
  self.others = others
  for _, other in ipairs(others) do
    other:conclude()
    self.stopped_by = self.stopped_by or other.stopped_by
    self.has_own_problem = self.has_own_problem or other.has_own_problem
    blamed = blamed or not self:has_failed() and not other.ok and other or nil
  end
  if blamed and blamed ~= self then
    self.ok, self.exit_code, self.cause, self.blamed = false, blamed.exit_code, blamed.cause, blamed
  end
  local culprit = self.cause and (self.blamed or self).ranks[(self.cause.ranks[1] or -1) + 1]
  if culprit and self.plan.program.roles then
    self.cause.role = culprit.role
  end
  return self
end

return Outcome
