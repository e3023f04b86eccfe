-- The job that dist.start returns, and that hooks get.
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local tasks = require "distrun.util.tasks"
local validate = require "distrun.util.validate"

local failure = lazy "distrun.util.failure"
local status_client = lazy "distrun.job.status_client"

---@class distrun.JobHandle
---@field attempt? distrun.Attempt while one runs
---@field request? {action: "stop"|"restart", reason: string} until the job has acted on it
---@field result? fun(): table gives or raises the outcome, once the job has ended
---@field policy? distrun.Policy
local JobHandle = {}
JobHandle.__index = JobHandle

---@return distrun.JobHandle
function JobHandle.new()
  return setmetatable({}, JobHandle)
end

---@return boolean whether the job has ended
function JobHandle:done()
  if not self.result and not tasks.current() then
    tasks.wait({}, 0)
  end
  return self.result ~= nil
end

---@param options? {timeout: distrun.Duration?}
---@return table outcome as dist.launch gives it
function JobHandle:wait(options)
  options = validate.options("wait", options, { "timeout" })
  local seconds = validate.duration("wait", "timeout", options.timeout or 0)
  if
    not self.result
    and self.policy
    and self.policy.task == tasks.current()
    and tasks.current()
  then
    validate.fail "wait: a hook cannot wait for its own job"
  end
  local has_ended = tasks.wait_until(function()
    return self.result
  end, seconds > 0 and native.now() + seconds or nil)
  if not has_ended then
    failure.raise("timeout", "wait: the job has not ended within the timeout, and goes on")
  end
  return self.result()
end

---@return table? status that of `distrun status --json`; nil while no attempt runs
function JobHandle:status()
  local job = self.attempt and status_client.connect(self.attempt.jobs[1].plan)
  if not job then
    return nil
  end
  local statuses = status_client.query(job)
  job.link:close()
  return statuses and status_client.describe(job, statuses)
end

---Sends a signal to every rank, and lets the job go on.
---@param name string like "USR1"
function JobHandle:signal(name)
  local number = type(name) == "string" and native.signals[name:upper():gsub("^SIG", "")]
  if not number then
    validate.fail("signal: %s is not the name of a signal", validate.describe(name))
  end
  for _, job in ipairs(self.attempt and self.attempt.jobs or {}) do
    job:signal(number --[[@as integer]])
  end
end

---@param action "stop"|"restart"
---@param reason? string
function JobHandle:end_attempt(action, reason)
  reason = reason == nil and ("its script asked it to " .. action) or reason
  validate.type(action, "the reason", reason, "string")
  ---@cast reason string
  local earlier = self.request
  if not earlier or action == "stop" and earlier.action ~= "stop" then
    self.request = { action = action, reason = reason }
  end
  if self.attempt and not earlier then
    self.attempt:stop_for(reason)
  end
end

---Ends the job, with the grace period.
---@param reason? string
function JobHandle:stop(reason)
  self:end_attempt("stop", reason)
end

---Ends the attempt, and starts the next one if restarts remain.
---@param reason? string
function JobHandle:restart(reason)
  self:end_attempt("restart", reason)
end

return JobHandle
