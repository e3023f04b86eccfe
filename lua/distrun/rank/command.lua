-- A rank of `distrun each`, which runs one command and returns how that has ended.
local identity = require "distrun.process.identity"
local native = require "distrun.native"

local command = {}

---@class distrun.CommandResult
---@field code? integer nil if it could not start
---@field stdout string or else why not
---@field stderr string
---@field is_timed_out boolean

---@param words string[]
---@param timeout? number
---@return distrun.CommandResult
function command.run(words, timeout)
  assert(not identity.is_unauthenticated, "an owner without the job's secret has sent a command")
  local started = native.now()
  local code, stdout, stderr = native.run(words, {}, timeout)
  local is_timed_out = code ~= 0 and native.now() - started >= (timeout or math.huge)
  return { code = code, stdout = stdout, stderr = stderr, is_timed_out = is_timed_out }
end

return command
