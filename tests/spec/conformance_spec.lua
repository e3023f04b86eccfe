local dist = require "distrun"
local helper = require "support.helper"

local function conforms(backend, ranks, least_calls, arguments, env)
  local command =
    { "-n", tostring(ranks), "--backend", backend, "--timeout", "60", "tests/conformance.lua" }
  for _, argument in ipairs(arguments) do
    command[#command + 1] = tostring(argument)
  end
  local run = helper.expect(helper.run(command, { env = env }), 0)
  assert.is_true(tonumber(run.stdout:match("^(%d+) calls conform on " .. backend)) >= least_calls)
end

for backend, info in pairs(dist.backends()) do
  for _, ranks in ipairs(info.available and { 1, 2, 3, 5, 8 } or {}) do
    describe(("%s on %d ranks"):format(backend, ranks), function()
      it("matches the reference for every call, dtype, op and size", function()
        conforms(backend, ranks, 5000, { "matrix" })
      end)

      for seed = 1, 4 do
        it("matches it in random sequence " .. seed, function()
          conforms(backend, ranks, 100, { "random", seed * 100 + ranks, 400 })
        end)
      end
    end)
  end
end

describe("shm", function()
  for _, kernels in ipairs(select(2, require("distrun.native").kernel_sets())) do
    it("conforms with the " .. kernels .. " kernels", function()
      conforms("shm", 3, 100, { "random", 7, 600 }, { DISTRUN_KERNELS = kernels })
    end)
  end

  it("conforms on more ranks than it keeps windows for #unsanitized", function()
    conforms("shm", 140, 3, { "random", 3, 12 })
  end)
end)
