-- Runs the specs with busted, inside the binary under test. scripts/test starts it.

-- busted unloads what each spec file has loaded, but these modules hold the process's state.
for name in pairs(package.preload) do
  if name:find "^distrun" or name == "luv" or name == "ffi" then
    require(name)
  end
end
require "support.helper"
-- The specs are for the CPU and the doubles, on a machine with GPUs too.
require("distrun.native").set_variable("CUDA_VISIBLE_DEVICES", "")

table.insert(arg, 1, "--output=support.summary")
local names_a_spec = table.concat(arg, " "):find "_spec%.lua"
if not names_a_spec then
  table.insert(arg, "tests/spec")
end

-- busted raises nil when a test has failed.
local ok, problem = xpcall(function()
  require "busted.runner" { standalone = false }
end, function(value)
  return value and debug.traceback(tostring(value))
end)
if problem then
  io.stderr:write(problem, "\n")
end
os.exit(ok and 0 or 1)
