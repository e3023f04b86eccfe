-- The options that apply to this process, and the timeout of its calls.
local defaults = require "distrun.util.defaults"
local native = require "distrun.native"
local read_only = require "distrun.util.read_only"

---@class distrun.Settings
---@field options distrun.JobOptions as they were given, without defaults
---@field timeout number the seconds that a call waits if it names no timeout of its own
local settings = { options = {} }

---@param seconds? number nil goes back to what the options say
function settings.set_timeout(seconds)
  settings.timeout = seconds or settings.options.timeout or defaults.TIMEOUT
  native.set_timeout(settings.timeout)
end

---@param options distrun.JobOptions
function settings.set_options(options)
  settings.options = options
  settings.set_timeout()
end

settings.set_timeout()

return read_only(settings)
