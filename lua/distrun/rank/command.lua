-- A rank of `distrun each`, which runs one command and returns how that has ended.
local identity = require "distrun.process.identity"
local native = require "distrun.native"

local command = {}

---@class distrun.CommandResult
---@field code? integer nil if it could not start
---@field stdout string or else why not
---@field stderr string

---@param words string[]
---@param timeout? number
---@return distrun.CommandResult
function command.run(words, timeout)
  assert(not identity.is_unauthenticated, "an owner without the job's secret has sent a command")
  local code, stdout, stderr = native.run(words, {}, timeout)
  return { code = code, stdout = stdout, stderr = stderr }
end

return command
