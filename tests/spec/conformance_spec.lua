local doubles = require "support.doubles"
local helper = require "support.helper"

local function run(backend, ranks, arguments, env)
  local command =
    { "-n", tostring(ranks), "--backend", backend, "--timeout", "60", "tests/conformance.lua" }
  for _, argument in ipairs(arguments) do
    command[#command + 1] = tostring(argument)
  end
  return helper.run(command, { env = env })
end

local function conforms(backend, ranks, least_calls, arguments, env)
  local output = helper.expect(run(backend, ranks, arguments, env), 0).stdout
  assert.is_true(tonumber(output:match("^(%d+) calls conform on " .. backend)) >= least_calls)
end

for backend, suite in pairs {
  shm = { sizes = { 1, 2, 3, 5, 8 }, calls = 5000 },
  nccl = { sizes = { 1, 2, 3, 8 }, calls = 2500, env = doubles.env },
} do
  for _, ranks in ipairs(suite.sizes) do
    local env = suite.env and suite.env(ranks)
    describe(("%s on %d ranks"):format(backend, ranks), function()
      local tag = ranks > 3 and " #unsanitized" or "" -- for time
      it("matches the reference for every call, dtype, op and size" .. tag, function()
        conforms(backend, ranks, suite.calls, { "matrix" }, env)
      end)

      for seed = 1, 4 do
        it(
          "matches it in random sequence " .. seed .. (seed > 2 and " #unsanitized" or tag),
          function()
            conforms(backend, ranks, 100, { "random", seed * 100 + ranks, 400 }, env)
          end
        )
      end
    end)
  end
end

describe("nccl", function()
  it("conforms when NCCL is made non-blocking", function()
    conforms("nccl", 3, 100, { "random", 5, 400 }, doubles.env(3, nil, { NCCL_COMM_BLOCKING = 0 }))
  end)

  it("conforms on slow streams", function()
    conforms("nccl", 2, 100, { "random", 6, 200 }, doubles.env(2, "slow_stream=500"))
  end)

  -- Each fault turns a call of ours into nothing, as if we had left it out.
  for faults, complaint in pairs {
    ["cuCtxSetCurrent=0"] = "on a thread with no current context",
    ["ncclGroupStart=0 ncclGroupEnd=0"] = "a send to oneself needs its receive in the same group",
    ["cuStreamWaitEvent=0 slow_stream=2000"] = "differs from byte",
  } do
    it("fails the suite with " .. faults, function()
      local job = run("nccl", 1, { "random", 6, 200 }, doubles.env(1, faults))
      assert.are_not.equal(0, job.code)
      assert.matches(complaint, job.stderr, 1, true)
    end)
  end
end)

describe("shm", function()
  for _, ranks in ipairs { 1, 2, 3, 5 } do
    it(("conforms on %d ranks in small calls, which go express"):format(ranks), function()
      conforms("shm", ranks, 1000, { "random", ranks, 6000, 8 })
    end)
  end

  for _, kernels in ipairs(select(2, require("distrun.native").kernel_sets())) do
    it("conforms with the " .. kernels .. " kernels", function()
      conforms("shm", 3, 100, { "random", 7, 600 }, { DISTRUN_KERNELS = kernels })
    end)
  end

  it("conforms on more ranks than it keeps windows for #unsanitized", function()
    conforms("shm", 140, 3, { "random", 3, 12 })
  end)
end)
