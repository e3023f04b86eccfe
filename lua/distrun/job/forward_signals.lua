-- What the signals of an owner or an agent do to its running job.
local native = require "distrun.native"
local signal = require "distrun.process.signal"

local job_signals = {}

---Passes this process's signals on, until the result is called.
---@param jobs distrun.Job[] one for each world
---@return fun() restore
function job_signals.intercept(jobs)
  local was_interrupted = false

  -- A second Ctrl-C does not wait for the grace period.
  local function stop(number)
    local is_interrupt = number == native.signals.INT
    for _, job in ipairs(jobs) do
      if is_interrupt and was_interrupted then
        job:kill()
      else
        job:stop(number)
      end
    end
    was_interrupted = was_interrupted or is_interrupt
    if jobs[1] then
      jobs[1].stopped_by = jobs[1].stopped_by or number
    end
  end

  local function pass_on(number)
    for _, job in ipairs(jobs) do
      job:signal(number)
    end
    signal.deliver(number)
  end

  local function set_suspended(is_suspended)
    for _, job in ipairs(jobs) do
      job:send("suspend", { is_suspended = is_suspended })
    end
  end

  local function suspend()
    set_suspended(true)
    native.raise_signal(native.signals.STOP)
    set_suspended(false)
  end

  local function resize()
    for _, job in ipairs(jobs) do
      job:send_terminal_size()
    end
    signal.deliver(native.signals.WINCH)
  end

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
  return signal.intercept(interceptors)
end

return job_signals
