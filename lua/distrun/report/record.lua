-- What each kind of event changes in an outcome. The functions have the names of the events.
local codec = require "distrun.util.codec"
local lazy = require "distrun.util.lazy"

local diagnosis = lazy "distrun.report.diagnosis"
local exit = lazy "distrun.report.exit"
local lists = lazy "distrun.util.lists"
local native = lazy "distrun.native"
local rank_status = lazy "distrun.report.rank_status"
local ranks = lazy "distrun.util.ranks"
local report_text = lazy "distrun.report.text"

local record = {}

---@param outcome distrun.Outcome
---@param event distrun.Event
function record.result(outcome, event)
  outcome.ranks[event.rank + 1].has_returned = true
  outcome.results[event.rank + 1] = codec.decode(event.packed_value) or false
end

---@param outcome distrun.Outcome
---@param event distrun.Event
function record.error(outcome, event)
  local rank = outcome.ranks[event.rank + 1]
  rank.failure, rank.raised = event.failure, true
  outcome:add_failure(event.failure, event.failure.exit_code or 1)
end

---@param outcome distrun.Outcome
---@param event distrun.Event
function record.exited(outcome, event)
  local rank = outcome.ranks[event.rank + 1]
  rank.pid, rank.exit_code, rank.signal = event.pid, event.exit_code, event.signal
  rank.stopped, rank.outlasted_grace = event.was_stopped, event.outlasted_grace
  rank.last = event --[[@as distrun.Location]]
  if rank.exit_code ~= 0 and not rank.failure and not rank.stopped then
    rank.failure = exit.failure_of(event, rank.exception)
    outcome:add_failure(rank.failure, rank.exit_code, rank.raised_as)
  elseif rank.stopped and rank.exception and not rank.exception.is_secondary then
    rank.failure = exit.unfinished(rank.rank, rank.exception)
    outcome:add_failure(rank.failure, 1, rank.raised_as)
  elseif rank.exit_code == 0 and not rank.stopped and outcome:get_mpi() then
    outcome:add_mpi_failure(outcome.mpi:take_exit(rank.rank))
  end
end

---@param outcome distrun.Outcome
---@param event distrun.Event
function record.mpi_request(outcome, event)
  local rank = outcome.ranks[event.rank + 1]
  local failure = outcome:get_mpi() and outcome.mpi:take_request(event)
  if failure and rank.exception and failure.ranks[1] == rank.rank then -- mpi4py aborts after one.
    failure = exit.add_exception(failure, rank.exception)
  end
  outcome:add_mpi_failure(failure)
end

---An exception that comes after the final status is the rank's answer to being stopped.
---@param outcome distrun.Outcome
---@param event distrun.Event
function record.exception(outcome, event)
  local rank = outcome.ranks[event.rank + 1]
  if not rank.final_wait then
    rank.exception = exit.read_exception(event)
    rank.raised_as = rank.exception and outcome:next_order()
  end
end

---@param outcome distrun.Outcome
---@param event distrun.Event
function record.diagnosed_call(outcome, event)
  outcome.ranks[event.rank + 1].diagnosed_call = { call = event.call, location = event.location }
end

---@param outcome distrun.Outcome
---@param event distrun.Event
function record.diagnosis(outcome, event)
  local failure = diagnosis.of_event(outcome, event)
  if failure then
    outcome:add_failure(failure, 1)
  end
end

---@param outcome distrun.Outcome
---@param event distrun.Event
function record.unraised_failure(outcome, event)
  local failure = assert(diagnosis.of_event(outcome, event))
  outcome.ranks[event.rank + 1].failure = failure
  outcome:add_failure(failure, 1)
end

---@param outcome distrun.Outcome
---@param event distrun.Event
function record.rank_status(outcome, event)
  table.insert(outcome.statuses, rank_status.read(event))
end

---@param outcome distrun.Outcome
function record.status_done(outcome)
  for _, status in ipairs(outcome:take_statuses()) do
    local rank = outcome.ranks[status.rank + 1]
    rank.final_wait = status
    if status.pid and not rank.raised then
      rank.status = status
    end
  end
end

---@param outcome distrun.Outcome
---@param event distrun.Event
function record.rank_event(outcome, event)
  if event.topic == "spawn_started" then
    outcome.is_spawning, outcome.spawned = true, nil
  elseif event.topic == "spawn_ended" then
    outcome.is_spawning, outcome.spawned = false, event.value
  end
end

---Eviction and spot notices come as SIGTERM. On any node but the first, that is the loss of the node,
---from which a restart can recover.
---@param plan distrun.Plan
---@param stopping distrun.Event
---@return boolean
local function is_preemption(plan, stopping)
  return stopping.node ~= nil
    and stopping.signal == native.signals.TERM
    and not plan.mode.has_node_daemons
    and plan.has_restarts
end

---@param outcome distrun.Outcome
---@param event distrun.Event
function record.stopping(outcome, event)
  if event.reason == "time_limit" then
    outcome:add_failure(exit.time_limit(outcome.time_limit))
  elseif event.reason ~= "unneeded" then
    local layout, failure, exit_code = outcome.plan.layout, exit.interruption(event.signal)
    failure.hosts = event.node and { layout.hosts[event.node + 1] }
    if event.reason == "quit" then
      failure.message = "it was ended at a breakpoint"
    elseif event.node then
      failure.message = ("%s on node %d (%s)"):format(failure.message, event.node, failure.hosts[1])
    end
    local name = is_preemption(outcome.plan, event) and layout.names[event.node + 1]
    if name and not lists.index_of(outcome.preempted, name) then
      table.insert(outcome.preempted, name)
    end
    -- A signal to all nodes is meant for the job, unless the job has further hosts.
    local is_for_job = #outcome.preempted == layout.node_count and not outcome.plan.options.spares
    if not name or is_for_job then
      outcome.stopped_by = outcome.stopped_by or event.signal
    end
    outcome:add_failure(failure, exit_code)
  end
end

---@param outcome distrun.Outcome
---@param event distrun.Event
function record.job_error(outcome, event)
  local where = event.node and ("on %s: "):format(outcome.plan.layout.hosts[event.node + 1]) or ""
  outcome:add_job_error(event.status, where .. event.text)
end

---@param outcome distrun.Outcome
---@param event distrun.Event
function record.node_lost(outcome, event)
  if event.we_were_silent and not outcome.own_silence then
    outcome:add_own_silence()
  end
  table.insert(outcome.lost, outcome.plan.layout.names[event.node + 1])
  local failure = { kind = "peer_failed", ranks = {} }
  for i, rank in ipairs(outcome.ranks) do
    if outcome.plan.ranks[i].node_rank == event.node and not rank.pid then
      table.insert(failure.ranks, rank.rank)
      rank.is_lost = true
      rank.failure = rank.failure or failure
    end
  end
  if #failure.ranks > 0 then
    failure.message = ("node %d (%s), with %s, %s"):format(
      event.node,
      outcome.plan.layout.hosts[event.node + 1],
      ranks.label(failure.ranks),
      report_text.describe_loss(outcome.plan.options, event.was_silent)
    )
    outcome:add_failure(failure, 1)
  end
end

return record
