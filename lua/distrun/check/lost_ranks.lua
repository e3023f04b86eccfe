-- Completes the report of `distrun check` with what only the supervisors know: how a lost rank has
-- ended, and where it was even if it never said.

---A library that cannot abort takes a rank with it when a call fails, whoever is to blame.
---@param rank distrun.RankOutcome
---@return boolean
local function was_stranded(rank)
  return rank.exit_code == 1 and not rank.raised and rank.last ~= nil and rank.last.inside
end

---@param rank distrun.RankOutcome
---@return string
local function describe_end(rank)
  return was_stranded(rank) and "was stuck in a call that its library cannot abort"
    or rank.failure and rank.failure.message:gsub("^rank %d+ ", ""):gsub("(by SIG%u+),.*", "%1")
    or not rank.pid and "has stopped answering, and so has its host"
    or (rank.stopped or rank.has_returned) and "hangs: it has stopped answering"
    or "has exited in the middle of the check"
end

---With no rank left to report, all that had no finding are lost in the latest step.
---@param step {test: string, findings: distrun.Finding[]}
---@param count integer
---@return distrun.CheckReport
local function stand_in(step, count)
  local findings, is_named = step.findings, {}
  for _, finding in ipairs(findings) do
    is_named[finding.ranks[1]] = is_named[finding.ranks[1]] or not finding.ranks[2]
  end
  for rank = 0, count - 1 do
    findings[#findings + 1] = not is_named[rank]
        and { ranks = { rank }, test = step.test, is_lost = true }
      or nil
  end
  return { ok = false, findings = findings, ranks = {}, links = {}, survivors = {} }
end

---@param report? distrun.CheckReport
---@param step {test: string, findings: distrun.Finding[]} the latest
---@param outcome distrun.Outcome
---@return distrun.CheckReport
return function(report, step, outcome)
  report = report or stand_in(step, #outcome.ranks)
  for i, rank in ipairs(outcome.ranks) do
    report.ranks[i] = report.ranks[i] or { rank = rank.rank }
    report.ranks[i].host = rank.host
  end
  local own_faults, is_explained = {}, false
  for _, finding in ipairs(report.findings) do
    local rank = finding.is_lost and outcome.ranks[finding.ranks[1] + 1]
    if rank then
      finding.host, finding.message, finding.is_lost = rank.host, describe_end(rank), nil
    end
    if not (rank and was_stranded(rank)) then
      own_faults[#own_faults + 1] = finding
      is_explained = is_explained or (rank or finding.message:find "^failed: ") ~= nil
    end
  end
  report.findings = is_explained and own_faults or report.findings
  return report
end
