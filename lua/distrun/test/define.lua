-- Makes the test function that `with_comms` returns, and chooses where its scenarios run.
local identity = require "distrun.process.identity"
local lazy = require "distrun.util.lazy"
local scenario = require "distrun.test.scenario"

local run_on_fresh_ranks = lazy "distrun.test.on_fresh_ranks"
local run_on_world = lazy "distrun.test.on_world"

local define = {}

---A process that is already a rank runs the scenario in its own world. A singleton starts a job for it.
---@param each distrun.Scenario
function define.run_scenario(each)
  if identity.launcher then
    run_on_world(each)
  else
    run_on_fresh_ranks(each)
  end
end

---@param options? table the options of `with_comms`
---@param body function
---@return function test runs all the scenarios, one after the other
function define.test(options, body)
  local parts = {}
  for i, each in ipairs(scenario.list(options, body)) do
    parts[i] = {
      label = each.label,
      run = function()
        define.run_scenario(each)
      end,
    }
  end
  local function test()
    for _, part in ipairs(parts) do
      part.run()
    end
  end
  scenario.tests[test] = parts
  return test
end

return define
