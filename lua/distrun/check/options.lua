-- Reads the options that a script gives to a check.
local defaults = require "distrun.check.defaults"
local site_tests = require "distrun.check.site_tests"
local size = require "distrun.util.size"
local validate = require "distrun.util.validate"

local ENDLESS_SECONDS = 1e6
local FULL_ROUNDS = 127
-- stylua: ignore
local OPTIONS = {
  "timeout", "rounds", "slowdown", "memory", "message", "level", "fill", "python", "tests", "host", "on_step",
}

---Checks the options, and fills in the defaults for a kind of device.
---@param call string
---@param given? table
---@param device string
---@return distrun.CheckOptions
return function(call, given, device)
  given = validate.options(call, given, OPTIONS)
  local options, usual = {}, defaults.for_device(device)
  for _, name in ipairs(OPTIONS) do
    options[name] = given[name] or usual[name]
  end
  options.level = options.level or "quick"
  validate.name(call, "level", options.level, { "quick", "full" })
  options.rounds = given.rounds or options.level == "full" and FULL_ROUNDS or options.rounds
  options.python = options.python == true and (os.getenv "PYTHON_EXEC" or "python3")
    or options.python
  validate.type(call, "python", options.python or "", "string")
  local err = options.tests and site_tests.validate(options.tests)
  if err then
    validate.fail("%s: tests: %s", call, err)
  end
  options.timeout = validate.duration(call, "timeout", options.timeout)
  if options.timeout == 0 then
    options.timeout = ENDLESS_SECONDS
  end
  validate.whole(call, "rounds", options.rounds, 1, 2 ^ 53)
  validate.type(call, "slowdown", options.slowdown, "number")
  for _, name in ipairs { "memory", "message", options.fill and "fill" } do
    local bytes, expected = size.parse(options[name])
    if not bytes then
      validate.fail("%s: %s must be %s", call, name, expected)
    end
    options[name] = math.max(assert(bytes), 64)
  end
  return options
end
