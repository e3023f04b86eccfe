-- The failures of programs that follow from their call logs and stacks, in the words of Lua ranks.
local duration = require "distrun.util.duration"
local failure = require "distrun.util.failure"
local rank_status = require "distrun.report.rank_status"
local ranks = require "distrun.util.ranks"

local diagnosis = {}

---@param facts table the fields of distrun.FailureFacts that apply
---@return distrun.Failure
local function from_facts(facts)
  facts.origins, facts.calls = facts.origins or {}, facts.calls or {}
  facts.detail = facts.detail or ""
  local made = failure.from_facts(facts)
  made.origins, made.location = nil, made.location or ""
  made.ranks = facts.origins[1] and facts.origins or facts.ranks
  return setmetatable(made, nil)
end

---@param outcome distrun.Outcome
---@param event distrun.Event
---@return distrun.Failure
local function of_mismatch(outcome, event)
  local calls, location = {}, nil
  for _, rank in ipairs(outcome.ranks) do
    calls[rank.rank] = rank.diagnosed_call and rank.diagnosed_call.call
    location = location or rank.diagnosed_call and rank.diagnosed_call.location
  end
  local made = from_facts {
    kind = "mismatch",
    ranks = ranks.find_minority(calls),
    group = event.group,
    sequence = event.call_number,
    call = "",
    location = location,
    calls = calls,
  }
  table.sort(made.ranks)
  made.follows_exception = event.follows_exception
  return made
end

---The failure that the checker has found. It gives nil where a rank's own exception is the failure.
---@param outcome distrun.Outcome
---@param event distrun.Event a diagnosis or unraised_failure message
---@return distrun.Failure?
function diagnosis.of_event(outcome, event)
  local options, is_unraised = outcome.plan.options, event.kind == "unraised_failure"
  if event.failure_kind == "error" then
    return nil
  elseif event.failure_kind == "mismatch" and not is_unraised then
    return of_mismatch(outcome, event)
  elseif event.failure_kind == "stall" then
    local message = "no rank has made a call or written output for "
    return {
      kind = "stall",
      ranks = {},
      message = message .. duration.format(options.stall_timeout),
    }
  end
  table.sort(event.ranks)
  table.sort(event.origins)
  return from_facts {
    kind = event.failure_kind,
    ranks = event.ranks,
    origins = event.origins,
    group = event.group,
    sequence = event.call_number,
    call = event.call,
    location = event.location,
    detail = is_unraised and event.detail or nil,
    seconds = is_unraised and event.seconds or options.timeout,
  }
end

---The ranks that stand apart in a stall: those that are awaited, those outside MPI while others are
---inside, or else those at an unusual line.
---@param outcome distrun.Outcome
---@return integer[]
function diagnosis.find_stalled(outcome)
  local statuses, places = {}, {}
  for _, rank in ipairs(outcome.ranks) do
    statuses[#statuses + 1] = rank.status
    places[rank.rank] = rank.status
      and (rank.status.blocked_in or "") .. (rank.status.traceback or "")
  end
  local late = rank_status.find_late(statuses)
  if #late == 0 and #rank_status.find_in_mpi(statuses) > 0 then
    for _, status in ipairs(statuses) do
      late[#late + 1] = not status.is_in_mpi and status.rank or nil
    end
  end
  if #late == 0 then
    local minority, usual = ranks.find_minority(places)
    late = usual and minority or {}
  end
  table.sort(late)
  return late
end

---A victim's exception names no rank, but its log shows who had not made the call that failed.
---@param outcome distrun.Outcome
---@param victim distrun.RankOutcome
---@return distrun.Failure? nil if that is not known
function diagnosis.of_victim(outcome, victim)
  local wait, reached, is_reached = victim.final_wait, { victim }, { [victim.rank] = true }
  local origins, all_have_exited = {}, true
  for _, rank in ipairs(reached) do
    local awaited = rank.final_wait and rank.final_wait.awaited or {}
    for _, other in ipairs(awaited) do
      reached[#reached + 1] = not is_reached[other] and outcome.ranks[other + 1] or nil
      is_reached[other] = true
    end
    if #awaited == 0 and not (rank.exception and rank.exception.is_secondary) then
      origins[#origins + 1] = rank.rank
      all_have_exited = all_have_exited and rank.exit_code == 0 and not rank.stopped
    end
  end
  if not wait or #origins == 0 then
    return nil
  end
  table.sort(origins)
  -- A rank that times out closes its connections, so another may have noticed that first.
  local is_timeout = false
  for _, rank in ipairs(outcome.ranks) do
    is_timeout = is_timeout or rank.exception ~= nil and rank.exception.is_timeout
  end
  return from_facts {
    kind = is_timeout and "timeout" or "peer_exited",
    ranks = origins,
    detail = not all_have_exited and "closed its connections" or nil,
    group = wait.group,
    sequence = wait.call_number,
    call = wait.call,
    location = wait.call_location,
  }
end

return diagnosis
