-- Runs the C unit tests. Each *_test.c below tests/unit is a program, which CMake has built.
local dist = require "distrun"
local helper = require "support.helper"

local KERNELS_TEST = "tests/unit/compute/kernels/kernels_test"

-- Runs a command, asserts that it succeeds, and returns its standard output.
local function succeeds(argv)
  local result = dist.run(argv, { timeout = "5m" })
  assert.equal(0, result.code, result.stdout .. result.stderr)
  return result.stdout
end

describe("the C unit tests", function()
  local sources = helper.sorted_lines(succeeds { "find", "tests/unit", "-name", "*_test.c" })
  assert(#sources > 0, "found no *_test.c below tests/unit")

  for _, source in ipairs(sources) do
    it("pass for " .. source:match "^tests/unit/(.*)_test%.c$", function()
      succeeds { helper.build .. "/" .. source:match "^(.*)%.c$" }
    end)
  end

  it("hold this CPU's vector kernels to the portable ones", function()
    local _, sets = require("distrun.native").kernel_sets()
    assert.equal(
      #sets - 1,
      helper.count(succeeds { helper.build .. "/" .. KERNELS_TEST }, "agrees")
    )
  end)

  it("hold the NEON kernels to the portable ones, in an emulator #unsanitized", function()
    local find_tools = "command -v aarch64-linux-gnu-gcc && command -v qemu-aarch64"
    if dist.run({ "sh", "-c", find_tools }).code ~= 0 then
      pending "it needs aarch64-linux-gnu-gcc and qemu-aarch64"
    end
    helper.in_folder(function(folder)
      local compile = 'aarch64-linux-gnu-gcc -O2 -ffp-contract=off -Wall -Werror -static -Isrc -o "$0" '
        .. KERNELS_TEST
        .. ".c src/compute/kernels/{kernels,portable,neon}.c -lm"
      succeeds { "bash", "-c", compile, folder .. "/test" }
      assert.equal("neon agrees\n", succeeds { "qemu-aarch64", folder .. "/test" })
    end)
  end)
end)
