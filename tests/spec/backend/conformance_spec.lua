-- Runs the conformance suite, tests/conformance.lua, on each backend that needs no other launcher.
local conformance = require "support.conformance"
local doubles = require "support.doubles"
local helper = require "support.helper"
local nodes = require "support.nodes"

local function conforms(backend, ranks, least_calls, arguments, env)
  conformance.expect(least_calls, { "-n", ranks }, backend, arguments, { env = env })
end

for backend, suite in pairs {
  shm = { sizes = { 1, 2, 3, 5, 8 }, calls = 5000, seeds = 4 },
  nccl = { sizes = { 1, 2, 3, 6 }, calls = 2500, seeds = 2, env = doubles.env },
} do
  for _, ranks in ipairs(suite.sizes) do
    local env = suite.env and suite.env(ranks)
    describe(("%s on %d ranks"):format(backend, ranks), function()
      local tag = ranks ~= 3 and " #unsanitized" or "" -- for time
      it("matches the reference for every call, dtype, op and size" .. tag, function()
        conforms(backend, ranks, suite.calls, { "matrix" }, env)
      end)

      for seed = 1, suite.seeds do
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

  for _, version in ipairs { 22809, 22500 } do
    it(("conforms with checks behind on version %d"):format(version), function()
      local options = { env = doubles.env(3, "version=" .. version) }
      conformance.expect(
        100,
        { "-n3", "--checks=behind" },
        "nccl",
        { "random", version, 400 },
        options
      )
    end)
  end

  it("conforms across nodes", function()
    local start, jobs = nodes.meeting(2), {}
    for node, visible in pairs { [0] = "0,1", "2,3" } do
      local env = doubles.env(4, nil, { CUDA_VISIBLE_DEVICES = visible })
      local suite = { "--nproc-per-node=auto", "tests/conformance.lua", "random", 9, 300 }
      jobs[node] = start(node, suite, { env = env })
    end
    assert.matches("calls conform on nccl", helper.expect(jobs[0]:finish(), 0).stdout)
    helper.expect(jobs[1]:finish(), 0)
  end)

  it("conforms on slow streams", function()
    conforms("nccl", 2, 100, { "random", 6, 200 }, doubles.env(2, "slow_stream=500"))
  end)

  -- Each fault turns a call of ours into nothing, as if we had left it out.
  for faults, message in pairs {
    ["cuCtxSetCurrent=0"] = "on a thread with no current context",
    ["ncclGroupStart=0 ncclGroupEnd=0"] = "a send to oneself needs its receive in the same group",
    ["cuStreamWaitEvent=0 slow_stream=2000"] = "differs from byte",
  } do
    it("fails the suite with " .. faults, function()
      local job = conformance.run(
        { "-n", 1 },
        "nccl",
        { "random", 6, 200 },
        { env = doubles.env(1, faults) }
      )
      assert.are_not.equal(0, job.code)
      assert.matches(message, job.stderr, 1, true)
    end)
  end
end)

for kind, backend in pairs { rocm = "nccl", npu = "hccl" } do
  describe(("%s on %s"):format(backend, kind), function()
    for _, ranks in ipairs { 1, 3 } do
      it(
        ("conforms on %d ranks%s"):format(
          ranks,
          (kind == "rocm" or ranks == 1) and " #unsanitized" or ""
        ),
        function()
          local env = doubles.env_for(kind, ranks)
          conforms(backend, ranks, 2500, { "matrix" }, env)
          conforms(backend, ranks, 100, { "random", ranks, 400 }, env)
        end
      )
    end

    it("conforms on slow streams", function()
      conforms(backend, 2, 100, { "random", 6, 150 }, doubles.env_for(kind, 2, "slow_stream=300"))
    end)

    it("conforms with checks behind #unsanitized", function()
      local options = { env = doubles.env_for(kind, 3) }
      conformance.expect(100, { "-n3", "--checks=behind" }, backend, { "random", 4, 300 }, options)
    end)

    it("has the CPU's local operations #unsanitized", function()
      conforms(backend, 1, 500, { "tensors" }, doubles.env_for(kind, 1))
    end)
  end)
end

describe("gloo", function()
  for _, hosts in ipairs { "a:1", "a:3", "a:2,b:2", "a:1,b:3,c:1" } do
    local tag = hosts == "a:2,b:2" and "" or " #unsanitized"
    it("matches the reference on " .. hosts .. tag, function()
      conformance.expect(2500, nodes.on(hosts), "gloo", { "matrix" })
      conformance.expect(100, nodes.on(hosts), "gloo", { "random", #hosts, 400 })
    end)
  end

  -- In a smaller group, an all_reduce already connects every pair.
  for _, checks in ipairs { "before", "behind" } do
    it("connects the pairs that each call and dtype needs, with checks " .. checks, function()
      conformance.expect(100, { "-n8", "--checks", checks }, "gloo", { "groups" })
    end)
  end

  it("matches it with checks behind", function()
    conformance.expect(100, nodes.on("a,b,c", "--checks=behind"), "gloo", { "random", 1, 400 })
  end)
end)

describe("shm", function()
  for _, ranks in ipairs { 1, 2, 3, 5 } do
    it(("conforms on %d ranks in small calls, which take the fast path"):format(ranks), function()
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
