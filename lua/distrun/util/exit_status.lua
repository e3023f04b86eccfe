-- The exit statuses that have a meaning of their own.
local exit_status = {
  USAGE = 2,
  SKIPPED_TOO_FEW = 75,
  SKIPPED_NO_BACKEND = 76,
  SKIPPED_KNOWN_ISSUE = 77,
  TIME_LIMIT = 124,
  NOT_FOUND = 127,
}

---The status with which a shell reports a process that a signal has ended.
---@param number integer
---@return integer
function exit_status.of_signal(number)
  return 128 + number
end

---@param status integer
---@return boolean
function exit_status.is_skip(status)
  return status >= exit_status.SKIPPED_TOO_FEW and status <= exit_status.SKIPPED_KNOWN_ISSUE
end

return exit_status
