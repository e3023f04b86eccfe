-- Small services of the machine: sleeping, ports and other programs.
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local validate = require "distrun.util.validate"

local environment = lazy "distrun.util.environment"

local system = {}

local ENOENT = 2

---@param time distrun.Duration
function system.sleep(time)
  native.sleep(validate.duration("sleep", "the time", time))
end

---A TCP port that is free now.
---@return integer
function system.free_port()
  local port, reason = native.probe_port(0)
  if not port then
    validate.fail("free_port: %s", reason)
  end
  return port --[[@as integer]]
end

---Runs a program, without a shell and without input, and collects its output.
---@param argv (string|number)[]
---@param options? {timeout: distrun.Duration?, env: table?}
---@return {code: integer, stdout: string, stderr: string}
function system.run(argv, options)
  if type(argv) ~= "table" or #argv == 0 then
    validate.fail 'run: expected a list of a program and its arguments, like {"ls", "-l"}'
  end
  local arguments = {}
  for i = 1, table.maxn(argv) do
    arguments[i] = type(argv[i]) == "number" and tostring(argv[i]) or argv[i]
    if type(arguments[i]) ~= "string" or arguments[i]:find "%z" then
      validate.fail(
        "run: argument %d must be text without NUL, not %s",
        i,
        validate.describe(argv[i])
      )
    end
  end
  options = validate.options("run", options, { "timeout", "env" })
  local timeout = validate.duration("run", "timeout", options.timeout or 0)
  local variables, expected = environment.parse(options.env or {})
  if not variables then
    validate.fail("run: env must be %s", expected)
  end
  local changes = environment.changes(variables or {})
  local code, stdout, stderr = native.run(arguments, changes, timeout > 0 and timeout or nil)
  if not code then -- the other two are then the reason and its errno
    local reason = ("%s: %s\n"):format(arguments[1], stdout)
    return { code = stderr == ENOENT and 127 or 126, stdout = "", stderr = reason }
  end
  return { code = code, stdout = stdout, stderr = stderr }
end

return system
