-- Services of the operating system for scripts: sleeping, finding a free port, and running a program.
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local tasks = require "distrun.util.tasks"
local validate = require "distrun.util.validate"

local environment = lazy "distrun.util.environment"
local exit_status = lazy "distrun.util.exit_status"

local system = {}

local ENOENT = 2
local CANNOT_EXECUTE = 126 -- a shell's status for a program that exists but cannot be started

---@param time distrun.Duration
function system.sleep(time)
  local seconds = validate.duration("sleep", "the time", time)
  if tasks.exist() then
    tasks.sleep(seconds)
  else
    native.sleep(seconds)
  end
end

---Finds a TCP port that is free now.
---@return integer
function system.free_port()
  local port, err = native.probe_port(0)
  if not port then
    validate.fail("free_port: %s", err)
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
  local code, stdout, stderr = native.run(
    arguments,
    changes,
    timeout > 0 and timeout or nil,
    tasks.exist() and tasks.step or nil
  )
  if not code then
    -- The program did not start, and the other two results say why. Report that as a shell would.
    local reason, errno = stdout, stderr
    return {
      code = errno == ENOENT and exit_status.NOT_FOUND or CANNOT_EXECUTE,
      stdout = "",
      stderr = ("%s: %s\n"):format(arguments[1], reason),
    }
  end
  return { code = code, stdout = stdout, stderr = stderr }
end

return system
