-- The scripts in examples/.
local helper = require "support.helper"

describe("the example", function()
  require "support.examples" "examples"

  it("list is whole here", function()
    local specs = helper.read "tests/support/examples.lua"
      .. helper.read "tests/spec/examples_spec.lua"
    for name in helper.shell("ls examples/*.lua").stdout:gmatch "examples(%S+)" do
      assert.matches(name .. '"', specs, 1, true)
    end
  end)
end)
