local dist = require "distrun"
local helper = require "support.helper"

local function succeeds(argv)
  local result = dist.run(argv, { timeout = "5m" })
  assert.equal(0, result.code, result.stdout .. result.stderr)
  return result.stdout
end

describe("the C unit tests", function()
  for _, name in ipairs { "frame", "heap", "resources" } do
    it("pass for " .. name, function()
      succeeds { helper.build .. "/tests/unit/" .. name .. "_test" }
    end)
  end

  it("hold this CPU's vector kernels to the portable ones", function()
    local _, sets = require("distrun.native").kernel_sets()
    assert.equal(
      #sets - 1,
      helper.count(succeeds { helper.build .. "/tests/unit/kernels_test" }, "agrees")
    )
  end)

  it("hold the NEON kernels to the portable ones, in an emulator #unsanitized", function()
    if
      dist.run({ "sh", "-c", "command -v aarch64-linux-gnu-gcc && command -v qemu-aarch64" }).code
      ~= 0
    then
      pending "it needs aarch64-linux-gnu-gcc and qemu-aarch64"
    end
    helper.in_folder(function(folder)
      local compile = 'aarch64-linux-gnu-gcc -O2 -ffp-contract=off -Wall -Werror -static -Isrc -o "$0" '
        .. "tests/unit/kernels_test.c src/compute/kernels/{kernels,portable,neon}.c -lm"
      succeeds { "bash", "-c", compile, folder .. "/test" }
      assert.equal("neon agrees\n", succeeds { "qemu-aarch64", folder .. "/test" })
    end)
  end)
end)
