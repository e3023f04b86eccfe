-- Small services of the machine: sleeping, ports, seeds and other programs.
local check = require "distrun.util.validate"
local native = require "distrun.native"
local runtime = require "distrun.process.runtime"

local system = {}

local ENOENT = 2

---@param time distrun.Duration
function system.sleep(time)
  native.sleep(check.duration("sleep", "the time", time))
end

---A TCP port that is free now.
---@return integer
function system.free_port()
  local port, reason = native.probe_port(0)
  if not port then
    check.fail("free_port: %s", reason)
  end
  return port --[[@as integer]]
end

---Seeds dist.rand and math.random.
---@param seed number|ffi.cdata*
function system.manual_seed(seed)
  native.seed(seed)
  math.randomseed(tonumber(seed) --[[@as integer]])
  runtime.seed = seed
end

---Runs a program, without a shell and without input, and collects its output.
---@param argv (string|number)[]
---@param options? {timeout: distrun.Duration?, env: table?}
---@return {code: integer, stdout: string, stderr: string}
function system.run(argv, options)
  local environment = require "distrun.util.environment"
  if type(argv) ~= "table" or #argv == 0 then
    check.fail 'run: expected a list of a program and its arguments, like {"ls", "-l"}'
  end
  local arguments = {}
  for i = 1, table.maxn(argv) do
    arguments[i] = type(argv[i]) == "number" and tostring(argv[i]) or argv[i]
    if type(arguments[i]) ~= "string" or arguments[i]:find "%z" then
      check.fail("run: argument %d must be text without NUL, not %s", i, check.describe(argv[i]))
    end
  end
  options = check.options("run", options, { "timeout", "env" })
  local timeout = check.duration("run", "timeout", options.timeout or 0)
  local variables, expected = environment.parse(options.env or {})
  if not variables then
    check.fail("run: env must be %s", expected)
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
