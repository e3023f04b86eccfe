-- The default policy: which failures a job is restarted after, if no hook says otherwise.
local exit_status = require "distrun.util.exit_status"

local restart = {}

---Whether any policy could restart the job.
---@param outcome distrun.Outcome of an attempt that has failed
---@return boolean
function restart.is_possible(outcome)
  return not outcome.stopped_by and outcome.cause.kind ~= "time_limit"
end

---What a `failure` hook that returns nothing has chosen.
---@param outcome distrun.Outcome of an attempt that has failed
---@return "restart"|"stop"
function restart.default_action(outcome)
  local plan = outcome.plan
  if plan.mode.is_singleton and (outcome.cause.report or plan.program.is_suite) then
    return "stop" -- Do not restart the script: its spawns have already used the restarts.
  end
  -- To a program, the statuses of a skip mean something else. 75 even means "try again".
  local is_program = (outcome.blamed or outcome).plan.program.is_command
  local is_skip = not is_program and exit_status.is_skip(outcome.exit_code)
  return (is_skip or outcome.has_job_error) and "stop" or "restart"
end

return restart
