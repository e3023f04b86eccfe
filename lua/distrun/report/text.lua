-- The words of a failed job's report: the first cause, and then every rank, with equal ones folded.
local defaults = require "distrun.util.defaults"
local duration = require "distrun.util.duration"
local fault = require "distrun.process.fault_injection"
local lists = require "distrun.util.lists"
local native = require "distrun.native"
local rank_status = require "distrun.report.rank_status"
local ranks = require "distrun.util.ranks"
local signal = require "distrun.process.signal"

local report_text = {}

---@param cause distrun.Failure
---@param raisers? integer[] all ranks that raised it; by default the cause's own
---@return string
function report_text.headline(cause, raisers)
  local role = cause.role and ("in role %s, "):format(cause.role) or ""
  if cause.kind ~= "error" then
    return role .. (cause.summary or cause.message)
  elseif cause.summary or #cause.ranks == 0 then
    return cause.summary or cause.message
  end
  return ("%s%s raised an error: %s"):format(
    role,
    ranks.label(raisers or cause.ranks),
    cause.message
  )
end

---The report of a script that runs by itself.
---@param failure distrun.Failure
---@return string
function report_text.format_singleton(failure)
  if failure.report then
    return failure.report
  elseif failure.kind == "skip" then
    return ("distrun: skipped: %s\n"):format(failure.message)
  end
  return ("distrun: %s\n%s"):format(failure.message, rank_status.indent(failure.traceback, "  "))
end

---@param options distrun.JobOptions
---@return string
local function format_heartbeat(options)
  return duration.format(options.heartbeat or defaults.HEARTBEAT)
end

---What has become of a node, as the end of a sentence about it.
---@param options distrun.JobOptions
---@param was_silent boolean
---@return string
function report_text.describe_loss(options, was_silent)
  if was_silent then
    return ("has been silent for %s; it is frozen, down or cut off"):format(
      format_heartbeat(options)
    )
  end
  return "has gone; its distrun was killed, or its connection broke"
end

---What this node says when it wakes from a freeze, and finds that it has been given up.
---@param options distrun.JobOptions
---@return string
function report_text.describe_own_silence(options)
  local text = "this node (%s) was itself silent for %s or more, as when it is frozen, "
    .. "so the rest of the job has given it up"
  return text:format(native.hostname(), format_heartbeat(options))
end

---@param message string
---@return string
local function without_numbers(message)
  return (message:gsub("[%d.]+ ?%a*", ""))
end

---@param failure distrun.Failure what the rank raised
---@param last distrun.Location
---@param cause distrun.Failure
---@return string
local function describe_raised(failure, last, cause)
  if failure.kind == "skip" then
    return "skipped"
  elseif failure.kind == "error" or not failure.location then
    -- Errors often differ only in a number, such as the free memory that each rank saw.
    if without_numbers(failure.message) == without_numbers(cause.message) then
      return "raised such an error"
    end
    return "raised an error: " .. failure.message:match "[^\n]*"
  elseif failure.kind == "guard" then
    return "waited for the guard  " .. failure.location
  end
  return (last.is_in_call and last.call or failure.message) .. "  " .. failure.location
end

---@param rank distrun.RankOutcome one that has ended with a status other than 0
---@return string
local function describe_exit(rank)
  if rank.outlasted_grace then
    return "killed after the grace period"
  elseif rank.stopped then
    return "stopped by distrun"
  elseif rank.signal then
    return "killed by SIG" .. signal.name(rank.signal)
  end
  return "exited with status " .. rank.exit_code
end

---The row of a Python rank that an exception has ended, or was ending.
---@param rank distrun.RankOutcome
---@param exception distrun.Exception
---@return distrun.Row
local function describe_exception(rank, exception)
  local last, line = rank.last or rank.status or {}, exception.stack.location
  local state, traceback = "raised " .. exception.type, nil
  if exception.is_secondary then
    state = exception.is_timeout and "timed out" or "lost a peer"
  elseif rank.pid and not rank.stopped then
    state = describe_exit(rank)
  elseif rank.status then
    traceback = rank.status.traceback -- It shows what keeps the rank from exiting.
  end
  if exception.is_secondary and last.call and last.call_location == line then
    return { text = ("%s in %s  %s"):format(state, last.call, line) }
  end
  local location = { script_location = line, has_python = true, call = last.call }
  return { text = rank_status.describe(state, location), traceback = traceback }
end

---@param rank distrun.RankOutcome
---@param cause distrun.Failure
---@return distrun.Row
local function describe_rank(rank, cause)
  local last, status = rank.last or {}, rank.status
  local is_informative = status
    and (status.call or status.traceback or status.script_location or status.state == "stopped")
  if cause.kind == "mismatch" and rank.diagnosed_call then
    local location = rank.diagnosed_call.location
    local row = { text = rank.diagnosed_call.call .. (location and "  " .. location or "") }
    if cause.follows_exception and status then
      row.traceback = (status.traceback or ""):match "while handling [^\n]*"
    end
    return row
  elseif rank.exception and (rank.exit_code ~= 0 or rank.stopped) then
    return describe_exception(rank, rank.exception)
  elseif rank.failure and rank.failure.raised_at then -- A Python rank has crashed.
    local location =
      { script_location = rank.failure.raised_at, has_python = true, call = last.call }
    return { text = rank_status.describe(describe_exit(rank), location) }
  elseif status and is_informative and (rank.stopped or not rank.pid) then
    return rank_status.row(status)
  elseif rank.raised then
    return { text = describe_raised(rank.failure, last, cause) }
  elseif rank.is_lost then
    return { text = "lost with " .. rank.host }
  elseif not rank.pid then
    return { text = status and "could not be killed" or "did not start" }
  elseif rank.exit_code ~= 0 then
    return { text = rank_status.describe(describe_exit(rank), last) }
  elseif lists.index_of(cause.ranks, rank.rank) then
    return { text = rank_status.describe("finished", last) }
  end
  return { text = "finished" }
end

---@param outcome distrun.Outcome one that is not ok
---@param is_bystander? boolean the cause is in another world
---@return string rows for every rank but those that raised the cause
---@return integer[] raisers
function report_text.format_rows(outcome, is_bystander)
  local cause = is_bystander and { kind = "", ranks = {}, message = "" } or outcome.cause
  local rows, raisers = {}, {}
  for _, rank in ipairs(outcome.ranks) do
    local has_same_error = rank.failure and rank.failure.message == cause.message
    if cause.kind == "error" and has_same_error and not cause.exception then
      raisers[#raisers + 1] = rank.rank
    else
      local row = describe_rank(rank, cause)
      if lists.index_of(cause.ranks, rank.rank) then
        row.process = rank_status.process(rank.host, rank.pid)
      end
      if #outcome.plan.roles > 1 then
        row.text = rank.role .. ": " .. row.text
      end
      rows[rank.rank] = row
    end
  end
  return rank_status.format_rows(rows), raisers
end

---The rows of the worlds that do not have the cause, each under a heading.
---@param outcome distrun.Outcome
---@return string
local function format_bystanders(outcome)
  local parts = {}
  for _, world in ipairs { outcome, unpack(outcome.others) } do
    if world ~= (outcome.blamed or outcome) then
      local name = world.plan.program.name
      parts[#parts + 1] = ("  %s:\n%s"):format(
        name and "role " .. name or "the Lua roles",
        rank_status.indent(report_text.format_rows(world, true), "  ")
      )
    end
  end
  return table.concat(parts)
end

---Says why the report knows less about some ranks than it could.
---@param outcome distrun.Outcome
---@return string
local function format_limitations(outcome)
  local reasons, lines = {}, {}
  for i, rank in ipairs(outcome.ranks) do
    local last, arguments = rank.last or {}, outcome.plan.program.arguments or {}
    local is_python = outcome.plan.program.is_command and (arguments[1] or ""):find "python[%d.]*$"
    if last.limitation then
      reasons[i - 1] = "the calls of %s are not known, since " .. last.limitation:gsub("%%", "%%%%")
    elseif
      is_python
      and rank.pid
      and not last.has_python
      and outcome.plan.options.observe ~= "off"
    then
      reasons[i - 1] = "%s did not load distrun's Python module, which -I, -S and -E keep out"
    end
  end
  for i, fold in ipairs(ranks.fold(reasons)) do
    lines[i] = "  note: " .. fold.text:format(ranks.label(fold.ranks)) .. "\n"
  end
  local statuses = {}
  for _, rank in ipairs(outcome.ranks) do
    statuses[#statuses + 1] = rank.status
  end
  return table.concat(lines) .. rank_status.format_missing_stacks(statuses)
end

---Names the ranks that were killed because they had not ended in time, perhaps in mid-checkpoint.
---@param outcome distrun.Outcome
---@return string
local function format_grace_notes(outcome)
  local notes = {}
  for _, world in ipairs { outcome, unpack(outcome.others) } do
    local killed = lists.filter(world.ranks, function(rank)
      return rank.outlasted_grace
    end)
    if #killed > 0 then
      local role = world.plan.program.name
      notes[#notes + 1] = ("  note: %s%s %s killed after the grace period of %s; see --grace\n"):format(
        ranks.label(lists.pluck(killed, "rank")),
        role and " of role " .. role or "",
        #killed == 1 and "was" or "were",
        duration.format(world.plan.grace)
      )
    end
  end
  return table.concat(notes)
end

---A singleton's failure reads as it would without a supervisor.
---@param outcome distrun.Outcome
---@return string? report nil if the job needs the usual one
local function format_supervised_singleton(outcome)
  local cause, rank = outcome.cause, outcome.ranks[1]
  if cause.kind == "exit" and not rank.raised then
    return ""
  elseif outcome.spawned and outcome.spawned.report and #cause.ranks == 0 then
    return outcome.spawned.report
  elseif rank.raised and rank.failure == cause then
    return report_text.format_singleton(cause)
  end
  return nil
end

---@param outcome distrun.Outcome one that is not ok
---@return string
function report_text.format(outcome)
  local cause = outcome.cause
  if cause.kind == "error" and #cause.ranks == 0 then -- It is the job's own error, and no rank's.
    return "distrun: " .. cause.message .. "\n"
  elseif cause.kind == "skip" then
    return report_text.format_singleton(cause)
  end
  local own = (outcome.plan.mode.is_singleton or outcome.spawned)
    and format_supervised_singleton(outcome)
  if own then
    return own
  end
  local rows, raisers = report_text.format_rows(outcome.blamed or outcome)
  local detail = cause.report
  -- A failed collective needs no traceback, since the rows say where each rank was.
  if not detail and (not cause.location or cause.kind == "guard") then
    detail = cause.traceback
  end
  local restarts = outcome.plan.attempt
  return ("distrun: job %s%s: %s\n%s%s%s%s%s"):format(
    #cause.ranks == 0 and not cause.location and "stopped" or "failed",
    restarts > 0 and (" after %d restart%s"):format(restarts, restarts == 1 and "" or "s") or "",
    report_text.headline(cause, raisers),
    rank_status.indent(detail, "  "),
    rows,
    format_bystanders(outcome),
    format_grace_notes(outcome),
    format_limitations(outcome.blamed or outcome)
  )
end

---The notice about a wait that has grown long. It is empty if the wait has just ended.
---@param statuses distrun.RankStatus[]
---@param plan distrun.Plan
---@return string
function report_text.format_notice(statuses, plan)
  for _, status in ipairs(statuses) do
    status.host = plan.ranks[status.rank + 1].host
  end
  local summary = rank_status.summarise_wait(statuses)
  if not summary then
    return ""
  end
  return ("distrun: still waiting: %s\n%s"):format(summary, rank_status.format(statuses))
end

---The notice about an MPI program that has written nothing, and whose ranks have stayed in their calls.
---@param statuses distrun.RankStatus[]
---@param notice number the seconds after which one is due
---@return string
function report_text.format_mpi_notice(statuses, notice)
  local silence = math.huge
  for _, status in ipairs(statuses) do
    silence = math.min(silence, (status.silent_ms or math.huge) / 1000)
  end
  local waiting = rank_status.find_in_mpi(statuses)
  if #waiting == 0 or silence < notice then
    return ""
  end
  return ("distrun: still waiting: no rank has written output for %s, and %s %s in MPI\n%s"):format(
    duration.format(silence < 10 and silence or math.floor(silence)),
    ranks.label(waiting),
    #waiting == 1 and "is" or "are",
    rank_status.format(statuses)
  )
end

---A warning for a program that --inject could not reach, or else nothing.
---@param plan distrun.Plan
---@param exited distrun.Event
---@return string
function report_text.format_missed_faults(plan, exited)
  local is_unobserved = not exited.has_python or exited.limitation
  if is_unobserved and fault.select(plan.options.inject, exited.rank, plan.attempt)[1] then
    local text = "distrun: warning: --inject had no effect on rank %d, whose calls we cannot see\n"
    return text:format(exited.rank)
  end
  return ""
end

---@param outcome distrun.Outcome of an attempt that has failed
---@return string
function report_text.format_restart(outcome)
  local plan = outcome.plan
  return ("distrun: restart %d of %d, since %s\n"):format(
    plan.attempt + 1,
    plan.options.max_restarts,
    report_text.headline(outcome.cause):match "[^\n]*"
  )
end

return report_text
