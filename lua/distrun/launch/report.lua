-- Wording the one report of a failed job: the first cause, and then every rank, equal ones folded.
local check = require "distrun.util.check"
local ranks = require "distrun.util.ranks"
local signal = require "distrun.signal"

local report = {}

---@param cause distrun.Failure
---@param raisers? integer[] the ranks that raised it, if more than its own
---@return string
function report.headline(cause, raisers)
  if cause.kind == "error" and #cause.ranks > 0 and not cause.summary then
    return ("%s raised an error: %s"):format(ranks.label(raisers or cause.ranks), cause.message)
  end
  return cause.summary or cause.message
end

---@param text? string
---@return string
local function indent(text)
  return text and text ~= "" and text:gsub("[^\n]+", "  %0"):gsub("\n?$", "\n", 1) or ""
end

---The report of a lone process.
---@param failure distrun.Failure
---@return string
function report.format_lone(failure)
  return failure.report or ("distrun: %s\n%s"):format(failure.message, indent(failure.traceback))
end

---@param rank distrun.RankOutcome
---@param cause distrun.Failure
---@return string
local function describe(rank, cause)
  local failure = rank.failure
  local at = rank.location and "  " .. rank.location or ""
  if failure and failure.kind == "error" then
    -- Such errors differ in a number, like the free memory that each rank saw.
    local is_alike = failure.message:gsub("[%d.]+ ?%a*", "")
      == cause.message:gsub("[%d.]+ ?%a*", "")
    return is_alike and "raised a like error"
      or "raised an error: " .. failure.message:match "[^\n]*"
  elseif failure and failure.kind == "guard" then
    return "waited for the guard  " .. failure.location
  elseif failure and failure.location then
    return rank.inside and rank.last_call .. at or failure.message .. "  " .. failure.location
  elseif not rank.pid then
    return "did not start"
  elseif rank.exit_code == 0 then
    return "finished"
  elseif rank.stopped and rank.inside then
    return rank.last_call .. at
  end
  local fate = rank.stopped and "stopped by distrun"
    or rank.signal and "killed by SIG" .. signal.name(rank.signal)
    or "exited with status " .. rank.exit_code
  return rank.last_call and fate .. (rank.inside and " in " or " after ") .. rank.last_call .. at
    or fate
end

---@param outcome distrun.Outcome
---@param texts table<integer, string>
---@return string
local function format_rows(outcome, texts)
  local rows, width, lines = ranks.fold(texts), 0, {}
  for _, row in ipairs(rows) do
    width = math.max(width, math.min(#ranks.label(row.ranks), 24))
  end
  for i, row in ipairs(rows) do
    local only = #row.ranks == 1 and outcome.ranks[row.ranks[1] + 1]
    local is_culprit = only and only.pid and check.find(outcome.cause.ranks, only.rank)
    local process = is_culprit and only and ("   on %s, pid %d"):format(only.host, only.pid) or ""
    lines[i] = ("  %-" .. width .. "s  %s%s\n"):format(ranks.label(row.ranks), row.text, process)
  end
  return table.concat(lines)
end

---@param outcome distrun.Outcome one that is not ok
---@return string
function report.format(outcome)
  local cause = outcome.cause
  if cause.kind == "error" and #cause.ranks == 0 then -- the job's own problem, and no rank's
    return "distrun: " .. cause.message .. "\n"
  end
  local texts, raisers = {}, {}
  for _, rank in ipairs(outcome.ranks) do
    if cause.kind == "error" and rank.failure and rank.failure.message == cause.message then
      raisers[#raisers + 1] = rank.rank
    else
      texts[rank.rank] = describe(rank, cause)
    end
  end
  -- A collective's rows already say where each rank was.
  local shows_traceback = cause.kind == "error" or cause.kind == "guard"
  return ("distrun: job %s: %s\n%s%s"):format(
    cause.kind == "signal" and #cause.ranks == 0 and "stopped" or "failed",
    report.headline(cause, raisers),
    indent(cause.report or shows_traceback and cause.traceback or nil),
    format_rows(outcome, texts)
  )
end

return report
