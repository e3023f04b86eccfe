-- What the signals of an owner or an agent do to its running jobs.
local native = require "distrun.native"
local signal = require "distrun.process.signal"
local tasks = require "distrun.util.tasks"

local job_signals = {}

---The jobs of one attempt, or none for a run that is between two attempts.
---@class distrun.SignalTarget
---@field jobs distrun.Job[]
---@field on_stop? fun(number: integer)
---@field is_awaited boolean the script itself runs these jobs, and not a task

local targets = {} ---@type table<distrun.SignalTarget, true>
local restore_signals ---@type fun()?
local was_interrupted = false

---@param action fun(job: distrun.Job)
local function for_each_job(action)
  for target in next, targets do
    for _, job in ipairs(target.jobs) do
      action(job)
    end
  end
end

---A second Ctrl-C does not wait for the grace period.
---@param number integer
local function stop(number)
  local is_interrupt = number == native.signals.INT
  for_each_job(function(job)
    job.stopped_by = job.stopped_by or number
    if is_interrupt and was_interrupted then
      job:kill()
    else
      job:stop(number)
    end
  end)
  was_interrupted = was_interrupted or is_interrupt
  local is_awaited = false
  for target in next, targets do
    is_awaited = is_awaited or target.is_awaited
    if target.on_stop then
      target.on_stop(number)
    end
  end
  -- A script that has started jobs may be computing, and may never wait for them.
  if tasks.exist() and tasks.is_script_busy() and not is_awaited then
    tasks.wait_until(job_signals.is_idle)
  end
end

---@param number integer
local function pass_on(number)
  for_each_job(function(job)
    job:signal(number)
  end)
  signal.deliver(number)
end

local function suspend()
  for _, is_suspended in ipairs { true, false } do
    for_each_job(function(job)
      job:send("suspend", { is_suspended = is_suspended })
    end)
    if is_suspended then
      native.raise_signal(native.signals.STOP)
    end
  end
end

local function resize()
  for_each_job(function(job)
    job:send_terminal_size()
  end)
  signal.deliver(native.signals.WINCH)
end

---@return boolean whether no job takes signals now
function job_signals.is_idle()
  return next(targets) == nil
end

---Passes this process's signals on, until the result is called.
---@param jobs distrun.Job[] one for each world
---@param on_stop? fun(number: integer)
---@return fun() restore
function job_signals.intercept(jobs, on_stop)
  local target = { jobs = jobs, on_stop = on_stop, is_awaited = not tasks.current() }
  local interceptors = {
    INT = stop,
    TERM = stop,
    HUP = stop,
    QUIT = stop,
    USR1 = pass_on,
    USR2 = pass_on,
    WINCH = resize,
    TSTP = suspend,
  }
  for name in (jobs[1] and jobs[1].plan.options.signals_to_handle or ""):gmatch "SIG(%w+)" do
    interceptors[name] = stop
  end
  if jobs[1] or not restore_signals then
    if restore_signals then
      restore_signals()
    end
    restore_signals = signal.intercept(interceptors, tasks.exist())
  end
  targets[target] = true
  return function()
    targets[target] = nil
    if job_signals.is_idle() and restore_signals then
      restore_signals()
      restore_signals, was_interrupted = nil, false
    end
  end
end

return job_signals
