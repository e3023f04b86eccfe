-- The failure of a rank that has ended with a status other than 0, or that an exception is ending, and
-- that of a job which is ended from outside.
local duration = require "distrun.util.duration"
local exit_status = require "distrun.util.exit_status"
local json = require "distrun.util.json"
local native = require "distrun.native"
local python_stack = require "distrun.report.python_stack"
local signal = require "distrun.process.signal"

local exit = {}

local CRASH_START = "Fatal Python error: "

---What has ended a Python rank.
---@class distrun.Exception
---@field type string
---@field message string
---@field stack distrun.PythonStack
---@field is_secondary boolean it says only that another rank has gone or is late
---@field is_timeout boolean

---@param event distrun.Event an exception message
---@return distrun.Exception?
function exit.read_exception(event)
  return event.exception_type
    and {
      type = event.exception_type,
      message = event.text,
      stack = python_stack.describe(event.python_stack),
      is_secondary = event.has_lost_peer or event.is_timeout,
      is_timeout = event.is_timeout,
    }
end

---Reads what the `record` decorator of torchrun's users writes. A rank has it even without our module.
---@param text? string
---@return distrun.Exception?
local function read_error_file(text)
  local ok, fields = pcall(json.decode, text or "")
  local error = ok and type(fields) == "table" and fields.message
  if type(error) ~= "table" or type(error.message) ~= "string" then
    return nil
  end
  local kind, message = error.message:match "^([%w_.]+): (.*)"
  local traceback = type(error.extraInfo) == "table" and error.extraInfo.py_callstack
  return {
    type = kind or "Exception",
    message = message or error.message,
    stack = { traceback = type(traceback) == "string" and traceback or nil },
    is_secondary = false,
    is_timeout = false,
  }
end

---@param exception distrun.Exception
---@return string
local function format_exception(exception)
  local message = exception.message:gsub("%s+$", "")
  return exception.type .. (message ~= "" and ": " .. message or "")
end

---@param failure distrun.Failure
---@param exception distrun.Exception
---@return distrun.Failure
local function with_exception(failure, exception)
  failure.exception = { type = exception.type, message = exception.message }
  failure.traceback, failure.raised_at = exception.stack.traceback, exception.stack.location
  failure.is_secondary = exception.is_secondary
  return failure
end

---The stack of a crash. If the program has enabled faulthandler itself, it is on standard error.
---@param exited distrun.Event
---@return string?
local function find_crash(exited)
  if exited.python_stack and exited.python_stack:find(CRASH_START, 1, true) then
    return exited.python_stack
  end
  return exited.signal and (exited.stderr_tail or ""):match(".*(" .. CRASH_START .. ".*)")
end

---@param exited distrun.Event
---@param crash? string
---@return string
local function describe_signal(exited, crash)
  local text = "was killed by SIG" .. signal.name(exited.signal)
  if exited.signal == native.signals.KILL and (exited.traceback or crash) then
    return text .. ", as injected" -- Only --inject leaves a stack before that signal.
  elseif exited.was_out_of_memory then
    return text .. ", because its control group ran out of memory"
  elseif exited.signal == native.signals.KILL then
    return text .. ", which distrun did not send; check whether it ran out of memory (see dmesg)"
  elseif exited.signal == native.signals.ABRT then -- C++ says what it has not caught, and aborts.
    local what = (exited.stderr_tail or ""):match ".*\n  what%(%):%s+([^\n]+)"
    return what and text .. ": " .. what or text
  end
  return text
end

---@param exited distrun.Event
---@param exception? distrun.Exception
---@return distrun.Failure
function exit.failure_of(exited, exception)
  local crash = find_crash(exited)
  local stack = python_stack.describe(crash)
  local how = exited.signal and describe_signal(exited, crash)
    or "exited with status " .. exited.exit_code
  local failure = {
    kind = exited.signal and "signal" or "exit",
    ranks = { exited.rank },
    message = ("rank %d %s"):format(exited.rank, how),
    traceback = exited.traceback or stack.traceback,
    raised_at = stack.location,
    out_of_memory = exited.was_out_of_memory or nil,
  }
  exception = exception or not exited.signal and read_error_file(exited.error_file) or nil
  if not exception then
    return failure
  elseif exception.type ~= "SystemExit" or not tonumber(exception.message) then
    local joint = exited.signal and ", after " or ": "
    failure.message = failure.message .. joint .. format_exception(exception)
  end
  return with_exception(failure, exception)
end

---@param failure distrun.Failure of a rank that has raised the exception before
---@param exception distrun.Exception
---@return distrun.Failure
function exit.add_exception(failure, exception)
  failure.message = ("%s, after %s"):format(failure.message, format_exception(exception))
  return with_exception(failure, exception)
end

---The failure of a rank that has raised an exception, but has not ended by itself.
---@param rank integer
---@param exception distrun.Exception
---@return distrun.Failure
function exit.unfinished(rank, exception)
  local message = format_exception(exception)
  local summary = ("rank %d raised an error, and did not exit: %s"):format(rank, message)
  local failure = { kind = "error", ranks = { rank }, message = message, summary = summary }
  return with_exception(failure, exception)
end

---@param seconds number
---@return distrun.Failure failure
---@return integer exit_code
function exit.time_limit(seconds)
  local message = "it reached its time limit of " .. duration.format(seconds)
  return { kind = "time_limit", ranks = {}, message = message }, exit_status.TIME_LIMIT
end

---@param number integer a signal to distrun
---@return distrun.Failure failure
---@return integer exit_code
function exit.interruption(number)
  local message = "distrun received SIG" .. signal.name(number)
  return { kind = "signal", ranks = {}, message = message }, exit_status.of_signal(number)
end

return exit
