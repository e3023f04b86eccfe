-- The deadline of a wait that tells the user, now and then, that it is still waiting.
local defaults = require "distrun.util.defaults"
local duration = require "distrun.util.duration"
local exit_status = require "distrun.util.exit_status"
local failure = require "distrun.util.failure"
local native = require "distrun.native"

---@class distrun.Deadline
---@field began number
---@field seconds number
---@field notice_after number
---@field on_notice fun(waited: string)
local Deadline = {}
Deadline.__index = Deadline

---@param seconds? number
---@return number
local function zero_as_never(seconds)
  return (seconds or 0) > 0 and seconds or math.huge
end

---@param seconds? number nil or 0 for no deadline
---@param notice_after? number the time of the first notice; each later one comes when it has doubled
---@param on_notice fun(waited: string)
---@return distrun.Deadline
function Deadline.new(seconds, notice_after, on_notice)
  return setmetatable({
    began = native.now(),
    seconds = zero_as_never(seconds),
    notice_after = zero_as_never(notice_after),
    on_notice = on_notice,
  }, Deadline)
end

---Gives the notice if it is due.
---@return number? time at which to poll again at the latest; nil once the deadline has passed
function Deadline:poll()
  local waited = native.now() - self.began
  if waited >= self.seconds then
    return nil
  elseif waited >= self.notice_after then
    self.on_notice(duration.format(self.notice_after))
    self.notice_after = 2 * self.notice_after
  end
  return self.began + math.min(self.notice_after, self.seconds)
end

---Like Deadline:poll, but raises a failure once the deadline has passed.
---@alias distrun.SetupDeadline fun(): number

---The deadline of a wait for other processes, before a job runs.
---@param options distrun.JobOptions
---@param describe fun(): string says what is awaited
---@param margin? number further seconds, for a process that expects the owner to give up first
---@return distrun.SetupDeadline
function Deadline.for_setup(options, describe, margin)
  local timeout =
    zero_as_never((options.rdzv_conf or {}).timeout or options.timeout or defaults.TIMEOUT)
  local time_limit = zero_as_never(options.time_limit)
  local seconds = math.min(timeout, time_limit)
  local notice_after = defaults.NOTICE
  if not margin and (options.notice or 0) > 0 then
    notice_after = options.notice
  end
  local deadline = Deadline.new(seconds + (margin or 0), notice_after, function(waited)
    io.stderr:write(("distrun: still waiting, after %s, for %s\n"):format(waited, describe()))
  end)
  return function()
    local next_poll = deadline:poll()
    if next_poll then
      return next_poll
    end
    local raised = failure.new {
      kind = "timeout",
      ranks = {},
      message = ("gave up after %s of waiting for %s"):format(duration.format(seconds), describe()),
      exit_code = time_limit < timeout and exit_status.TIME_LIMIT or nil,
    }
    error(raised, 0)
  end
end

return Deadline
