-- Running the conformance suite.
local assert = require "luassert"
local helper = require "support.helper"

local conformance = {}

-- `start` is the command line up to the options that this adds, and `options` are helper.run's.
function conformance.run(start, backend, arguments, options)
  local suite = { "--backend", backend, "--timeout", "60", "tests/conformance.lua" }
  return helper.run(helper.join(start, suite, arguments), options)
end

function conformance.expect(least_calls, start, backend, arguments, options)
  local output = helper.expect(conformance.run(start, backend, arguments, options), 0).stdout
  assert.is_true(tonumber(output:match("^(%d+) calls conform on " .. backend)) >= least_calls)
end

return conformance
