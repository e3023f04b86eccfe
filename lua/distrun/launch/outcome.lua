-- From a job's events to how it ended: each rank's fate, and the first cause of a failure.
local codec = require "distrun.util.codec"
local native = require "distrun.native"
local signal = require "distrun.signal"

---@class distrun.RankOutcome
---@field rank integer
---@field host string
---@field pid? integer absent if it never started, or its end was not seen
---@field exit_code? integer
---@field signal? integer
---@field last_call? string
---@field location? string
---@field inside? boolean it was in that call when it ended
---@field stopped? boolean we ended it
---@field failure? distrun.Failure

---@class distrun.Outcome
---@field ok boolean
---@field exit_code integer
---@field cause distrun.Failure nil if ok
---@field stopped_by? integer the signal that ended the job from outside
---@field ranks distrun.RankOutcome[]
---@field results any[]
---@field failures {failure: distrun.Failure, exit_code: integer}[] in order
local Outcome = {}
Outcome.__index = Outcome

-- Failures that only follow from what happened to their culprits.
local DERIVED = { guard = true, peer_failed = true, peer_exited = true, interrupted = true }

---@param plan distrun.Plan
---@return distrun.Outcome
function Outcome.new(plan)
  local self = setmetatable({ ranks = {}, results = {}, failures = {} }, Outcome)
  for i, rank in ipairs(plan.ranks) do
    self.ranks[i] = { rank = rank.rank, host = rank.host }
    self.results[i] = false
  end
  return self
end

---@param rank distrun.RankOutcome
---@return distrun.Failure
local function failure_of_exit(rank)
  local message = ("rank %d exited with status %d"):format(rank.rank, rank.exit_code)
  if rank.signal then
    message = ("rank %d was killed by SIG%s"):format(rank.rank, signal.name(rank.signal))
  end
  if rank.signal == native.signals.KILL then
    message = message
      .. ", which distrun did not send; check whether it ran out of memory (see dmesg)"
  end
  return { kind = rank.signal and "signal" or "exit", ranks = { rank.rank }, message = message }
end

---@param rank distrun.RankOutcome
---@param fields string[]
function Outcome:record_exit(rank, fields)
  rank.pid, rank.exit_code = tonumber(fields[2]), tonumber(fields[3])
  rank.signal = fields[4] ~= "0" and tonumber(fields[4]) or nil
  rank.stopped, rank.inside = fields[5] == "1", fields[6] == "1"
  rank.last_call, rank.location = fields[7]:match ".+", fields[8]:match ".+"
  if rank.exit_code ~= 0 and not rank.failure and not rank.stopped then
    rank.failure = failure_of_exit(rank)
    table.insert(self.failures, { failure = rank.failure, exit_code = rank.exit_code })
  end
end

---@param event distrun.Event
function Outcome:record(event)
  local fields = event.fields
  local number = tonumber(fields[1]) --[[@as integer]]
  if event.kind == "result" then
    self.results[number + 1] = codec.decode(fields[2]) or false
  elseif event.kind == "error" then
    local failure = codec.decode(fields[2])
    self.ranks[number + 1].failure = failure
    table.insert(self.failures, { failure = failure, exit_code = failure.exit_code or 1 })
  elseif event.kind == "exited" then
    self:record_exit(self.ranks[number + 1], fields)
  elseif event.kind == "stopping" then
    local message = "distrun received SIG" .. signal.name(number)
    self.stopped_by = self.stopped_by or number
    table.insert(
      self.failures,
      { failure = { kind = "signal", ranks = {}, message = message }, exit_code = 128 + number }
    )
  else
    table.insert(
      self.failures,
      { failure = { kind = "error", ranks = {}, message = fields[2] }, exit_code = number }
    )
  end
end

---@param failure distrun.Failure
---@return boolean
function Outcome:is_derived(failure)
  for _, culprit in ipairs(DERIVED[failure.kind] and failure.ranks or {}) do
    local own = self.ranks[culprit + 1] and self.ranks[culprit + 1].failure
    if own and own.kind ~= failure.kind then
      return true
    end
  end
  return false
end

---@return distrun.Outcome
function Outcome:conclude()
  local first = self.failures[1]
  for _, each in ipairs(self.failures) do
    if not self:is_derived(each.failure) then
      first = each
      break
    end
  end
  self.ok, self.exit_code = not first, first and first.exit_code or 0
  self.cause = first and first.failure
  return self
end

return Outcome
