-- AMD's, Huawei's and Intel's devices, on the doubles.
local dist = require "distrun"
local doubles = require "support.doubles"
local helper = require "support.helper"

local ALL = "cuda rocm npu xpu"

local function info(env, ...)
  local run = helper.run({ "info", "--json", ... }, { env = env })
  return dist.json.decode(helper.expect(run, 0).stdout)
end

local function output(env, code, ...)
  return helper.expect(helper.run(helper.join({ ... }, { "-e", code }), { env = env }), 0).stdout
end

describe("a machine with several vendors' libraries", function()
  it("uses the first that has a device, and says why not the others", function()
    local env = doubles.env_for(ALL, 2)
    for _, step in ipairs {
      { "cuda", "nccl", "CUDA", "2.28.9" },
      { "rocm", "nccl", "HIP", "2.20.5" },
      { "npu", "hccl", "ACL" },
      { "cpu", "shm", "ZE", dist.version },
    } do
      local facts = info(env)
      assert.same(
        { step[1], step[2], step[4] },
        { facts.device_type, facts.backend, facts.backends[step[2]].version }
      )
      env[("DOUBLE_%s_DEVICES"):format(step[3])] = 0
      assert.matches(
        "^none is visible",
        info(env).missing_devices[step[1] == "cpu" and "xpu" or step[1]]
      )
    end
  end)

  it("runs on the one that is named", function()
    local code =
      "print(dist.all_reduce(dist.ones(1)):item(), dist.device():match '%a+', dist.backend())"
    local env = doubles.env_for(ALL, 2)
    assert.equal(
      ("2\trocm\tnccl\n"):rep(2),
      output(env, code, "-n2", "--device=rocm", "--backend=nccl")
    )
    assert.equal(("2\tnpu\thccl\n"):rep(2), output(env, code, "-n2", "--backend=hccl"))
    helper.expect(
      helper.run({ "--device=npu", "--backend=nccl", "-e", "" }, { env = env }),
      2,
      "cannot move"
    )
    local both = "dist.ones(1) dist.ones(1, { device = 'rocm' })"
    helper.expect(helper.run({ "-e", both }, { env = env }), 1, "this one's is cuda:0, not rocm")
  end)

  it("finds them by the loader's search, and below their homes", function()
    local env = doubles.env_for("", 1, nil, { LD_LIBRARY_PATH = doubles.folder })
    assert.equal(5, #info(env).devices)
    helper.in_folder(function(folder)
      dist.run { "ln", "-s", doubles.folder, folder .. "/lib64" }
      local facts = info(doubles.env_for("", 1, nil, { ASCEND_HOME_PATH = folder }))
      assert.equal(folder .. "/lib64/libhccl.so", facts.backends.hccl.library)
    end)
  end)

  it("names a missing symbol, an old library and a driver that fails", function()
    local wrong = doubles.folder .. "/libdouble.so"
    for name, symbol in pairs {
      HIP = "hipGetErrorString",
      ACL = "aclGetRecentErrMsg",
      ZE = "zeInit",
      HCCL = "HcclGetRootInfo",
      CCL = "onecclGetErrorString",
    } do
      local run = helper.run(
        { "info" },
        { env = { [("DISTRUN_%s_LIBRARY"):format(name)] = wrong } }
      )
      assert.matches(("%s has no %s; it is too old"):format(wrong, symbol), run.stdout, 1, true)
    end
    local old = info(doubles.env_for("rocm", 1, "version=2708")).backends.nccl
    assert.matches("is RCCL 2.7.8, but 2.10.3", old.reason, 1, true)
    for kind, call in pairs { rocm = "hipInit", npu = "aclInit" } do
      local run = helper.run({ "-n1", "-e", "" }, { env = doubles.env_for(kind, 1, call .. "=3") })
      helper.expect(run, 2, kind .. " is installed but fails to start: " .. call .. " failed")
    end
    assert.equal("cpu", info(doubles.env_for("xpu", 1, "zeInit=3")).device_type)
  end)
end)

describe("visible devices", function()
  local NAMES = "for _, d in ipairs(dist.devices(arg[1])) do io.write(d.uuid:sub(-1)) end"

  for _, case in ipairs {
    { "rocm", { ROCR_VISIBLE_DEVICES = "1,2,3", HIP_VISIBLE_DEVICES = "2,0" }, "31" },
    { "npu", { ASCEND_RT_VISIBLE_DEVICES = "1,3" }, "13" },
    { "npu", { ASCEND_RT_VISIBLE_DEVICES = "" }, "" },
    { "npu", { ASCEND_RT_VISIBLE_DEVICES = "9" }, "" },
    { "xpu", { ZE_AFFINITY_MASK = "2" }, "2" },
  } do
    it(("of %s follow %s"):format(case[1], dist.json.encode(case[2])), function()
      local run = helper.run(
        { "-e", NAMES, case[1] },
        { env = doubles.env_for(case[1], 4, nil, case[2]) }
      )
      assert.equal(case[3], helper.expect(run, 0).stdout)
    end)
  end
end)

describe("an Intel GPU", function()
  it("is listed, and is used only by name", function()
    local env = doubles.env_for("xpu", 2)
    local code =
      "print(dist.device_count 'xpu', dist.device(), dist.json.encode(dist.devices('xpu')[2]))"
    local count, own, second = output(env, code):match "(%d)\t(%a+)\t(.*)"
    assert.same({ "2", "cpu" }, { count, own })
    second = dist.json.decode(second)
    assert.same(
      { "Level Zero double 1", 2 ^ 30, "0000:31:00.0" },
      { second.name, second.memory, second.pci }
    )
  end)

  it("has the CPU's local operations, and needs no library on one rank", function()
    local options = { env = doubles.env_for("xpu", 1, "slow_stream=20") }
    helper.expect(helper.run({ "--device=xpu", "tests/conformance.lua", "tensors" }, options), 0)
    local code = "local t = dist.all_gather(dist.ones(3)) print(t.device, t:sum(), dist.backend())"
    assert.equal("xpu:0\t3\tccl\n", output(options.env, code, "--device=xpu"))
  end)
end)

for kind, call in pairs { rocm = "ncclAllReduce", npu = "HcclAllReduce" } do
  describe("a job on " .. kind, function()
    local function on_ranks(count, body, faults, ...)
      return helper.on_ranks(
        count,
        body,
        { env = doubles.env_for(kind, count, faults), args = { ... } }
      )
    end

    it("redistributes, and runs a benchmark", function()
      on_ranks(4, require("support.layouts").check_chains, nil, 4, 25)
      local bench = helper.words "bench all_reduce all_to_all -o avg -b 1K -e 1K --iters 3"
      helper.expect(helper.run(bench, { env = doubles.env_for(kind, 2) }), 0)
    end)

    it("raises the library's error on every rank", function()
      on_ranks(2, function()
        local _, err = pcall(dist.all_reduce, dist.ones(4))
        assert(err.kind == "backend" and err:find(call .. " failed: an error of the double"))
      end, call .. "=4")
    end)

    it("says how much of a full device is free", function()
      local run = helper.run({ "-e", "dist.empty(2 ^ 29)" }, { env = doubles.env_for(kind, 1) })
      helper.expect(run, 1, "of its 1 GiB is free")
    end)
  end)
end

describe("HCCL, which cannot abort,", function()
  local function run(faults, ...)
    local code = "dist.all_reduce(dist.ones(9, { dtype = arg[1] }))"
    return helper.run(
      { "-n2", "--grace=300ms", "--timeout=1", "-e", code, ... },
      { env = doubles.env_for("npu", 2, faults) }
    )
  end

  it("still ends the job when a rank dies inside it", function()
    helper.expect(run "HcclAllReduce=kill@1", 137, "rank 1 was killed")
    helper.expect(run("HcclBatchSendRecv=kill@1", "u32"), 137, "rank 1 was killed")
  end)

  it("still ends the job when it hangs", function()
    helper.expect(run "device_hangs=1", 1, "could not be aborted within the grace period")
  end)
end)
