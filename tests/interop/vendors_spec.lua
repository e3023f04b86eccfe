-- Real oneCCL, and the other vendors' real headers and loaders.
local conformance = require "support.conformance"
local dist = require "distrun"
local helper = require "support.helper"
local hosts = require "support.hosts"

local VENDORS = hosts.tools .. "/vendors"

if jit.arch ~= "x64" then
  return pending "the vendors' packages are for x86-64"
end

describe("our declarations", function()
  local ASCEND = VENDORS .. "/torch_npu/include"
  local FOLDERS = { "usr/include", "include", "nvidia/cu13/include" }

  local function compile(name, change)
    local command =
      { "cc", "-fsyntax-only", "-Werror", "-Isrc", "-x", name:find "cc$" and "c++" or "c", "-" }
    for _, folder in ipairs(FOLDERS) do
      command[#command + 1] = ("-isystem%s/%s"):format(VENDORS, folder)
    end
    for _, folder in ipairs { "", "/third_party/acl/inc", "/third_party/hccl/inc" } do
      command[#command + 1] = "-isystem" .. ASCEND .. folder
    end
    local text = helper.read("tests/toolkit/" .. name)
    return hosts.run(
      command,
      { input = text:gsub("\n%u+_FUNCTIONS%(X%)", change or "%0", 1) .. "" }
    )
  end

  for name, call in pairs {
    ["hip.c"] = "hipInit",
    ["level_zero.c"] = "zeInit",
    ["ascend.cc"] = "aclInit",
    ["nvml.c"] = "nvmlInit_v2",
    ["oneccl.cc"] = "onecclGetVersion",
  } do
    it("pass " .. name .. ", which a wrong one does not", function()
      helper.expect(compile(name), 0)
      helper.expect(compile(name, ("\nX(int, %s, (double), 0)"):format(call)), 1, "int (*)(double)")
    end)
  end
end)

it("the real HIP and Level Zero have our symbols, and find no device here", function()
  if helper.shell("ls /dev/kfd /dev/dri 2>&- | grep .").code == 0 then
    pending "this machine may have such a device"
  end
  local env = { LD_LIBRARY_PATH = VENDORS .. "/usr/lib/x86_64-linux-gnu" }
  local facts = dist.json.decode(hosts.must({ helper.binary, "info", "--json" }, { env = env }))
  assert.equal("none is visible", facts.missing_devices.rocm)
  assert.matches("^none is visible", facts.missing_devices.xpu)
end)

describe("oneCCL", function()
  local LIBRARY = "--env=DISTRUN_CCL_LIBRARY=" .. VENDORS .. "/lib/libccl.so.2"

  for name, place in pairs { ["one node"] = "-n3", ["two nodes"] = "--hosts=node1:1,node2:2" } do
    it("conforms on " .. name, function()
      conformance.expect(2500, { place, LIBRARY }, "ccl", { "matrix" })
      conformance.expect(50, { place, LIBRARY }, "ccl", { "random", #name, 120 })
    end)
  end

  it("conforms on tensors that it stages from the double of an Intel GPU", function()
    local options = { env = require("support.doubles").env_for("xpu", 3) }
    local start = { "-n3", "--device=xpu", LIBRARY }
    conformance.expect(2500, start, "ccl", { "matrix" }, options)
    conformance.expect(
      50,
      helper.join(start, { "--checks=behind" }),
      "ccl",
      { "random", 1, 120 },
      options
    )
    local code = "print(dist.backend(), dist.all_reduce(dist.ones(9)):sum())"
    assert.equal(
      ("ccl\t27\n"):rep(3),
      helper.run(helper.join(start, { "-e", code }), options).stdout
    )
  end)

  it("ends the job when a rank dies inside it", function()
    local code = [[local t = dist.zeros(2 ^ 22)
      dist.all_reduce(t)
      if dist.rank() == 1 then os.execute "(sleep 0.1; kill -9 $PPID) &" end
      while true do dist.all_reduce(t) end]]
    helper.expect(
      helper.run { "-n2", "--backend=ccl", "--grace=1", LIBRARY, "-e", code },
      137,
      "rank 1 was killed"
    )
    hosts.expect_nothing_left()
  end)
end)
