-- The hardware test of `distrun check`, on the double of NVML and on made-up sysfs trees.
local doubles = require "support.doubles"
local helper = require "support.helper"

local CHECK = helper.words "check --memory=4K --message=4K --slowdown=1e6 --rounds=1"

describe("a GPU", function()
  for fault, message in pairs {
    ["ecc=2"] = "uncorrected ECC errors",
    ["remap_pending=1"] = "only a reset will take out of use",
    ["retirement_pending=1"] = "only a reset will take out of use",
    ["remap_failed=1"] = "failed to remap",
    ["xid=79"] = "raised XID 79",
    ["throttle=64"] = "throttled by its temperature",
    ["throttle=136"] = "throttled by the power supply",
    ["nvlinks=11"] = "11 of its NVLinks are up, where other GPUs have 12",
    ["nvlink_errors=1"] = "an NVLink had to recover",
    ["pcie_width=8"] = "PCIe link is x8, of x16",
    ["processes=3"] = "2 other process",
    ["nvmlDeviceGetTotalEccErrors=15"] = "GPU is lost",
  } do
    it("with " .. fault .. " is named, and no other", function()
      local run = helper.run(CHECK, { env = doubles.env(2, "one_model=1 " .. fault .. "@1") })
      local pattern = "^rank 1 on %S+ %(cuda:1 GPU%-[^\n]*: hardware: [^\n]*"
        .. message
        .. "[^\n]*\n1 finding "
      assert.matches(pattern, helper.expect(run, 3).stdout)
    end)
  end

  it("that is healthy gives no finding, even where NVML fails", function()
    assert.equal(
      "",
      doubles.stderr_of(
        helper.expect(helper.run(CHECK, { env = doubles.env(2, "one_model=1 xid=45") }), 0)
      )
    )
    helper.expect(
      helper.run(CHECK, { env = doubles.env(2, "one_model=1 nvmlInit_v2=9") }),
      0,
      "state is not read"
    )
  end)
end)

describe("a host", function()
  if require("luv").getuid() ~= 0 then
    return pending "it needs root, who may lock any amount of memory"
  end

  -- Each host has one port with a cable and one without. The stand-in for ssh gives it its tree.
  local SETUP = [[for host in a b c; do (
      mkdir -p $host/class/net/eth0 $host/bridge/card $host/class/infiniband/mlx5_0/ports/{1,2}/counters; cd $host
      echo up >class/net/eth0/operstate; echo 9000 >class/net/eth0/mtu
      for file in bridge/max bridge/card/{max,current}; do echo 16 >${file}_link_width; done
      cd class/infiniband/mlx5_0; ln -s ../../../bridge/card device; cd ports
      echo "4: ACTIVE" >1/state; echo "400 Gb/sec (4X NDR)" >1/rate; echo 5 >1/counters/symbol_error
      echo "1: DOWN" >2/state; echo "10 Gb/sec (4X SDR)" >2/rate
    ) done
    echo 'host=$1; shift; '"export DISTRUN_SYSFS=$PWD/"'$host; [ ! -e $DISTRUN_SYSFS/login ] || . $DISTRUN_SYSFS/login
      exec $WRAPPER sh -c "$*"' >ssh
    PORT=b/class/infiniband/mlx5_0/ports/1; ]]

  local function check_with(change, env)
    local run
    helper.in_folder(function(folder)
      helper.expect(helper.shell(SETUP .. change, { cwd = folder }), 0)
      local hosts = { "--ssh", "sh " .. folder .. "/ssh", "--iface=lo", "--hosts=a:1,b:1,c:1" }
      run = helper.run(helper.join(hosts, CHECK), { env = env, patience = 5 })
    end)
    return run
  end

  it("that is healthy gives no finding, even in a narrow slot", function()
    helper.expect(
      check_with "echo 8 | tee b/bridge/max_link_width b/bridge/card/current_link_width",
      0
    )
  end)

  it("that has no sysfs is said to be unread", function()
    helper.expect(check_with "rm -r {a,b,c}/class", 0, "the network's state is not read without")
  end)

  it("on which NCCL has fallen back to TCP is named, even if all have", function()
    local own_gpus =
      "n=0; for host in a b c; do echo export CUDA_VISIBLE_DEVICES=$((n++)) >$host/login; done"
    helper.expect(check_with(own_gpus, doubles.env(3, "one_model=1")), 0)
    local run = helper.expect(check_with(own_gpus, doubles.env(3, "one_model=1 sockets=1")), 3)
    assert.equal(3, helper.count(run.stdout, "%(mlx5_0 port 1%): hardware: NCCL uses TCP sockets"))
  end)

  for change, finding in pairs {
    ["echo '1: DOWN' >$PORT/state"] = "(mlx5_0 port 1): hardware: it is DOWN, where most hosts' is ACTIVE",
    ["echo '2: INIT' >$PORT/state"] = "(mlx5_0 port 1): hardware: it has a link, but stays in INIT",
    ["rm -r b/class/infiniband"] = "(mlx5_0 port 1): hardware: it is missing",
    ["echo '100 Gb/sec (1X NDR)' >$PORT/rate"] = "(mlx5_0 port 1): hardware: its rate is 100 Gb/s, where most hosts' is 400",
    ["ln -sf /proc/self/schedstat $PORT/counters/symbol_error"] = "(mlx5_0 port 1): hardware: its counter symbol_error rose by",
    ["echo 'ulimit -l 64; WRAPPER=\"setpriv --bounding-set=-ipc_lock\"' >b/login"] = "(mlx5_0 port 1): hardware: ranks may lock only 64 KiB",
    ["echo 8 >b/bridge/card/current_link_width"] = "(mlx5_0): hardware: its PCIe link is x8, of x16",
    ["echo 1500 >b/class/net/eth0/mtu"] = "(eth0): hardware: its MTU is 1500, where most hosts' is 9000",
  } do
    it("is named after " .. change, function()
      local run = helper.expect(check_with(change), 3)
      assert.matches("rank 1 on b " .. finding, run.stdout, 1, true)
      assert.matches("\n1 finding ", run.stdout)
    end)
  end
end)
