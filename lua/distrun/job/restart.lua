-- Running a job to its end, through its restarts.
local attempt = require "distrun.job.attempt"
local exit_status = require "distrun.util.exit_status"
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"

local owner_output = lazy "distrun.job.owner_output"
local report_text = lazy "distrun.report.text"

local restart = {}

---@param outcome distrun.Outcome
---@return boolean
function restart.is_wanted(outcome)
  local plan = outcome.plan
  if outcome.ok or plan.attempt >= (plan.options.max_restarts or 0) then
    return false
  elseif plan.mode.is_singleton and (outcome.cause.report or plan.program.is_suite) then
    return false -- Do not restart the script: its spawns have already used the restarts.
  end
  -- To a program, the statuses of a skip mean something else. 75 even means "try again".
  local is_program = (outcome.blamed or outcome).plan.program.is_command
  return (is_program or not exit_status.is_skip(outcome.exit_code))
    and not outcome.stopped_by
    and not outcome.has_job_error
    and outcome.cause.kind ~= "time_limit"
end

---@param plan distrun.Plan that of the first attempt
---@param hooks distrun.AttemptHooks
---@param plan_again fun(failed: distrun.Outcome): distrun.Plan?, string? gives the plan of the next attempt
---@return distrun.Outcome outcome of the last attempt
function restart.run(plan, hooks, plan_again)
  local outcome = attempt.run(plan, hooks)
  while restart.is_wanted(outcome) do
    if plan.deadline and native.now() >= plan.deadline then
      outcome:blame_time_limit()
      break
    end
    owner_output.write(io.stderr, report_text.format_restart(outcome), plan.deadline)
    local ok, next_plan, err = pcall(plan_again, outcome)
    if not ok or not next_plan then
      local text = ("distrun: cannot restart: %s\n"):format(tostring(err or next_plan))
      owner_output.write(io.stderr, text, plan.deadline)
      break
    end
    outcome = attempt.run(next_plan, hooks)
  end
  return outcome
end

return restart
