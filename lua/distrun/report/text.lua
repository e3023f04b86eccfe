-- Wording the one report of a failed job: the first cause, and then every rank, equal ones folded.
local lists = require "distrun.util.lists"
local rank_status = require "distrun.report.rank_status"
local ranks = require "distrun.util.ranks"
local signal = require "distrun.process.signal"

local report = {}

---@param cause distrun.Failure
---@param raisers? integer[] the ranks that raised it, if more than its own
---@return string
function report.headline(cause, raisers)
  local role = cause.role and ("in role %s, "):format(cause.role) or ""
  if cause.kind == "error" and #cause.ranks > 0 and not cause.summary then
    return ("%s%s raised an error: %s"):format(
      role,
      ranks.label(raisers or cause.ranks),
      cause.message
    )
  end
  return (cause.kind == "error" and "" or role) .. (cause.summary or cause.message)
end

---The report of a lone process.
---@param failure distrun.Failure
---@return string
function report.format_lone(failure)
  return failure.report
    or failure.kind == "skip" and ("distrun: skipped: %s\n"):format(failure.message)
    or ("distrun: %s\n%s"):format(failure.message, rank_status.indent(failure.traceback, "  "))
end

---@param failure distrun.Failure what the rank raised
---@param last distrun.Place
---@param cause distrun.Failure
---@return string
local function describe_failure(failure, last, cause)
  if failure.kind == "skip" then
    return "skipped"
  elseif failure.kind == "error" or not failure.location then
    -- Such errors differ in a number, like the free memory that each rank saw.
    local is_alike = failure.message:gsub("[%d.]+ ?%a*", "")
      == cause.message:gsub("[%d.]+ ?%a*", "")
    return is_alike and "raised a like error"
      or "raised an error: " .. failure.message:match "[^\n]*"
  elseif failure.kind == "guard" then
    return "waited for the guard  " .. failure.location
  end
  return (last.inside and last.call or failure.message) .. "  " .. failure.location
end

---@param rank distrun.RankOutcome
---@param cause distrun.Failure
---@return distrun.Row
local function describe(rank, cause)
  local last, seen = rank.last or { inside = false }, rank.seen
  if
    seen
    and (rank.stopped or not rank.pid)
    and (seen.call or seen.traceback or seen.state == "stopped")
  then
    return rank_status.row(seen)
  elseif rank.raised then
    return { text = describe_failure(rank.failure, last, cause) }
  elseif rank.is_lost then
    return { text = "lost with " .. rank.host }
  elseif not rank.pid then
    return { text = seen and "could not be killed" or "did not start" }
  elseif rank.exit_code == 0 then
    local is_culprit = lists.index_of(cause.ranks, rank.rank)
    return { text = is_culprit and rank_status.describe("finished", last) or "finished" }
  end
  local fate = rank.stopped and "stopped by distrun"
    or rank.signal and "killed by SIG" .. signal.name(rank.signal)
    or "exited with status " .. rank.exit_code
  return { text = rank_status.describe(fate, last) }
end

---@param outcome distrun.Outcome one that is not ok
---@param is_bystander? boolean the cause is in another world
---@return string rows for every rank but those that raised the cause
---@return integer[] raisers
function report.format_rows(outcome, is_bystander)
  local cause = is_bystander and { kind = "", ranks = {}, message = "" } or outcome.cause
  local rows, raisers = {}, {}
  for _, rank in ipairs(outcome.ranks) do
    if cause.kind == "error" and rank.failure and rank.failure.message == cause.message then
      raisers[#raisers + 1] = rank.rank
    else
      rows[rank.rank] = describe(rank, cause)
      rows[rank.rank].process = lists.index_of(cause.ranks, rank.rank)
        and rank_status.process(rank.host, rank.pid)
      rows[rank.rank].text = (outcome.plan.roles[2] and rank.role .. ": " or "")
        .. rows[rank.rank].text
    end
  end
  return rank_status.format_rows(rows), raisers
end

---@param outcome distrun.Outcome one that is not ok
---@return string
function report.format(outcome)
  local cause = outcome.cause
  if cause.kind == "error" and #cause.ranks == 0 then -- the job's own problem, and no rank's
    return "distrun: " .. cause.message .. "\n"
  elseif cause.kind == "skip" then
    return report.format_lone(cause)
  elseif outcome.plan.program.is_lone and cause.kind == "exit" and not outcome.ranks[1].raised then
    return "" -- as it would be without a supervisor
  elseif outcome.spawned and outcome.spawned.report and #cause.ranks == 0 then
    return outcome.spawned.report
  elseif
    outcome.plan.program.is_lone
    and outcome.ranks[1].raised
    and outcome.ranks[1].failure == cause
  then
    return report.format_lone(cause)
  end
  local rows, raisers = report.format_rows(outcome.blamed or outcome)
  for _, world in ipairs(outcome.others[1] and { outcome, unpack(outcome.others) } or {}) do
    if world ~= (outcome.blamed or outcome) then
      local heading = world.plan.program.name and "role " .. world.plan.program.name
        or "the Lua roles"
      rows = ("%s  %s:\n%s"):format(
        rows,
        heading,
        rank_status.indent(report.format_rows(world, true), "  ")
      )
    end
  end
  -- A collective's rows already say where each rank was.
  local shows_traceback = not cause.location or cause.kind == "guard"
  local restarts = outcome.plan.attempt
  return ("distrun: job %s%s: %s\n%s%s"):format(
    #cause.ranks == 0 and not cause.location and "stopped" or "failed",
    restarts > 0 and (" after %d restart%s"):format(restarts, restarts == 1 and "" or "s") or "",
    report.headline(cause, raisers),
    rank_status.indent(cause.report or shows_traceback and cause.traceback or nil, "  "),
    rows
  )
end

---The notice about a wait that has grown long; empty if it has just ended.
---@param sightings distrun.Sighting[]
---@param plan distrun.Plan
---@return string
function report.format_notice(sightings, plan)
  for _, seen in ipairs(sightings) do
    seen.host = plan.ranks[seen.rank + 1].host
  end
  local summary = rank_status.summarise_wait(sightings)
  return summary
      and ("distrun: still waiting: %s\n%s"):format(
        summary,
        rank_status.format_sightings(sightings)
      )
    or ""
end

---@param outcome distrun.Outcome of an attempt that has failed
---@return string
function report.format_restart(outcome)
  local plan = outcome.plan
  return ("distrun: restart %d of %d, since %s\n"):format(
    plan.attempt + 1,
    plan.options.max_restarts,
    report.headline(outcome.cause):match "[^\n]*"
  )
end

return report
