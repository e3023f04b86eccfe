-- Completes the report of `distrun check` in the job's owner, with what only the supervisors know: how
-- each lost rank has ended, and the host of a rank that never answered.

---Whether a rank had to exit because it was stuck in a library call that cannot be aborted. That
---happens to the healthy partners of a dead rank too, so it does not show who is to blame.
---@param rank distrun.RankOutcome
---@return boolean
local function was_stuck_in_library(rank)
  return rank.exit_code == 1
    and not rank.raised
    and rank.last ~= nil
    and rank.last.is_in_call == true
end

---@param rank distrun.RankOutcome
---@return string message for the rank's finding
local function describe_end(rank)
  if was_stuck_in_library(rank) then
    return "was stuck in a call that its library cannot abort"
  elseif rank.failure then
    -- The finding names the rank itself, and needs no advice after the signal's name.
    return (rank.failure.message:gsub("^rank %d+ ", ""):gsub("(by SIG%u+),.*", "%1"))
  elseif not rank.pid then
    return "has stopped answering, and so has its host"
  elseif rank.stopped or rank.has_returned then
    return "hangs: it has stopped answering"
  end
  return "has exited in the middle of the check"
end

---The report for a check in which no rank was left to make one. Every rank that has no finding of its
---own counts as lost in the latest step.
---@param step {test: string, findings: distrun.Finding[]}
---@param world_size integer
---@return distrun.CheckReport
local function fallback_report(step, world_size)
  local findings = step.findings
  local has_own_finding = {}
  for _, finding in ipairs(findings) do
    if #finding.ranks == 1 then
      has_own_finding[finding.ranks[1]] = true
    end
  end
  for rank = 0, world_size - 1 do
    if not has_own_finding[rank] then
      -- The caller adds the host and the message.
      table.insert(findings, { ranks = { rank }, test = step.test, is_lost = true })
    end
  end
  return {
    ok = false,
    findings = findings,
    ranks = {},
    links = {},
    scale = {},
    skipped = {},
    survivors = {},
  }
end

---@param report? distrun.CheckReport nil if no rank has sent one
---@param step {test: string, findings: distrun.Finding[]} the latest step that the ranks began
---@param ends distrun.RankOutcome[]
---@return distrun.CheckReport
return function(report, step, ends)
  report = report or fallback_report(step, #ends)
  for i, rank in ipairs(ends) do
    report.ranks[i] = report.ranks[i] or { rank = rank.rank }
    report.ranks[i].host = rank.host
  end
  -- Ranks that were stuck in a library are named only if no other rank has died or failed.
  local without_stuck_ranks = {}
  local has_other_cause = false
  for _, finding in ipairs(report.findings) do
    local lost = finding.is_lost and ends[finding.ranks[1] + 1]
    if lost then
      finding.host = lost.host
      finding.message = describe_end(lost)
      finding.is_lost = nil
    end
    if not (lost and was_stuck_in_library(lost)) then
      table.insert(without_stuck_ranks, finding)
      if lost or finding.message:find "^failed: " then
        has_other_cause = true
      end
    end
  end
  if has_other_cause then
    report.findings = without_stuck_ranks
  end
  return report
end
