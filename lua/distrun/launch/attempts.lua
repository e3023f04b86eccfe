-- Running a job to its end: through its restarts, within its time limit, and with its notices.
local Outcome = require "distrun.launch.outcome"
local job = require "distrun.launch.job"
local native = require "distrun.native"
local plans = require "distrun.launch.plan"
local runtime = require "distrun.runtime"
local signal = require "distrun.signal"

local attempts = {}

local SKIPPED = { [75] = true, [76] = true, [77] = true }

---Sees a job's events, and may act on the job.
---@class distrun.Watcher
---@field watch fun(self: distrun.Watcher, job: distrun.Job, event: distrun.Event)
---@field deadline? number when it wants an event of that kind

---@param running distrun.Job
---@param outcome distrun.Outcome
---@param watcher? distrun.Watcher
local function follow(running, outcome, watcher)
  local deadline = running.plan.deadline
  local function next_event()
    -- A lone script's spawn has the same deadline, and more to say about it.
    local own = not outcome.is_spawning and deadline or math.huge
    return running:next_event(math.min(own, watcher and watcher.deadline or math.huge))
  end
  for event in next_event do
    if event.kind == "note" and event.fields[2] == "console" then
      event = {
        kind = "console",
        fields = {},
        console = require("distrun.repl.console").on_job(running, outcome, event),
      }
    elseif event.kind == "output" then -- it was on its way as the console closed
      local stream = event.fields[1] == "1" and io.stdout or io.stderr
      stream:write(event.fields[2])
      stream:flush()
    end
    local is_time_up = event.kind == "deadline" and native.now() >= (deadline or math.huge)
    if watcher and not is_time_up then
      watcher:watch(running, event)
    end
    if is_time_up then
      deadline = nil
      running:stop(native.signals.TERM, "time_limit")
    elseif event.kind == "surveyed" and event.fields[1] == "late" then
      local report = require "distrun.launch.report"
      io.stderr:write(report.format_notice(outcome:take_sightings(), native.hostname()))
    else
      outcome:record(event)
    end
    if
      event.kind == "exited"
      and running.plan.options.keep_going
      and outcome:has_only_late_ranks()
    then
      running:stop(native.signals.TERM, "late")
    end
  end
end

---Runs one attempt, passing this process's signals on to it.
---@param plan distrun.Plan
---@param request? distrun.Request
---@param watcher? distrun.Watcher
---@return distrun.Outcome
local function attempt(plan, request, watcher)
  local outcome, running = Outcome.new(plan), job.start(plan)
  local restore = signal.intercept(running:signal_handlers())
  local ok, problem = pcall(function()
    if request then
      running:run(request)
    end
    follow(running, outcome, watcher)
  end)
  if not ok then
    running:stop()
    repeat
    until not running:next_event()
  end
  restore()
  if not ok then
    error(problem, 0)
  end
  outcome.stopped_by = outcome.stopped_by or running.stopped_by
  return outcome:conclude()
end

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
    and not (plan.program.is_lone and outcome.cause.report) -- its spawn has used the restarts
end

---@param plan distrun.Plan of the first attempt
---@param request? distrun.Request for Lua ranks
---@param watcher? distrun.Watcher
---@return distrun.Outcome? outcome of the last attempt
---@return string? refusal
function attempts.run(plan, request, watcher)
  local options = plan.options
  -- The trace of a lone script takes in those of its spawns.
  local files = {
    report = options.report,
    trace = options.trace ~= runtime.options.trace and options.trace or nil,
  }
  local record = next(files) and require "distrun.launch.record"
  local problem = record and record.begin(files)
  if problem then
    return nil, problem
  end
  local outcome = attempt(plan, request, watcher)
  while deserves_restart(outcome) do
    if native.now() >= (plan.deadline or math.huge) then -- it is the limit that ends the job, then
      outcome.failures = {}
      outcome:record_stop(native.signals.TERM, "time_limit")
      outcome:conclude()
      break
    end
    io.stderr:write(require("distrun.launch.report").format_restart(outcome))
    local again, refusal = plans.make(options, plan.program, outcome.plan)
    if not again then
      io.stderr:write("distrun: cannot restart: ", refusal, "\n")
      break
    end
    outcome = attempt(again, request, watcher)
  end
  problem = record and record.finish(files, outcome)
  if problem and outcome.ok then
    outcome:record { kind = "problem", fields = { "1", problem } }
    outcome:conclude()
  elseif problem and problem ~= outcome.cause.message then
    io.stderr:write("distrun: ", problem, "\n")
  end
  return outcome
end

return attempts
