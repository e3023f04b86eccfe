-- Running a job to its end, through its restarts, and recording it.
local attempt = require "distrun.job.attempt"
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local plans = require "distrun.plan"
local settings = require "distrun.process.settings"

local report_text = lazy "distrun.report.text"

local attempts = {}

local SKIPPED = { [75] = true, [76] = true, [77] = true }

---@param outcome distrun.Outcome
---@return boolean
local function deserves_restart(outcome)
  local plan = outcome.plan
  return not outcome.ok
    and plan.attempt < (plan.options.max_restarts or 0)
    and not SKIPPED[outcome.exit_code]
    and not outcome.stopped_by
    and not outcome.has_own_problem
    and outcome.cause.kind ~= "time_limit"
    and not (plan.program.is_lone and (outcome.cause.report or plan.program.is_suite)) -- its jobs had them
end

---@param plan distrun.Plan of the first attempt
---@param request? distrun.Request for Lua ranks
---@param watcher? distrun.Watcher
---@param judge? fun(outcome: distrun.Outcome) may overrule it, before it is recorded
---@return distrun.Outcome? outcome of the last attempt
---@return string? refusal
function attempts.run(plan, request, watcher, judge)
  local options = plan.options
  -- The trace of a lone script takes in those of its spawns.
  local files = {
    report = options.report,
    trace = options.trace ~= settings.options.trace and options.trace or nil,
  }
  local record = next(files) and require "distrun.report.files"
  local problem = record and record.begin(files)
  if problem then
    return nil, problem
  end
  local outcome = attempt(plan, request, watcher)
  while deserves_restart(outcome) do
    if native.now() >= (plan.deadline or math.huge) then -- it is the limit that ends the job, then
      outcome.failures, outcome.blamed = {}, nil
      outcome:record_stop(native.signals.TERM, "time_limit")
      outcome:conclude()
      break
    end
    io.stderr:write(report_text.format_restart(outcome))
    local planned, again, refusal = pcall(plans.make, options, plan.program, outcome.plan)
    if not planned or not again then
      io.stderr:write("distrun: cannot restart: ", tostring(refusal or again), "\n")
      break
    end
    outcome = attempt(again, request, watcher)
  end
  if judge then
    judge(outcome)
  end
  problem = record and record.finish(files, outcome)
  if problem and outcome.ok then
    outcome:record { kind = "problem", fields = { "1", problem } }
    outcome:conclude()
  elseif problem and problem ~= outcome.cause.message then
    io.stderr:write("distrun: ", problem, "\n")
  end
  if plan.cluster and not outcome.ok then
    plan.cluster.report = report_text.format(outcome)
  end
  return outcome
end

return attempts
