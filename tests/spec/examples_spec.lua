-- The scripts in examples/.
local helper = require "support.helper"

describe("the example", function()
  require "support.examples" "examples"

  local function output_of(ranks, name, ...)
    return helper.expect(helper.run { "-n", ranks, name, ... }, 0).stdout
  end

  it("halo gives the same on four ranks as on one", function()
    assert.matches("^mean after 100 steps: 0%.[1-9]", output_of(4, "examples/halo.lua", 16))
    assert.equal(output_of(1, "examples/halo.lua", 32), output_of(4, "examples/halo.lua", 16))
  end)

  it("conjugate_gradient finds the parabola", function()
    assert.matches("the peak is 2850.0", output_of(3, "examples/conjugate_gradient.lua"))
  end)

  it("farm counts the primes", function()
    assert.equal("9592 primes up to 100000\n", output_of(4, "examples/farm.lua"))
  end)

  local function with_policy(name, arguments, env)
    return helper.run(
      helper.join({ "--policy", "examples/policy/" .. name }, arguments),
      { env = env }
    )
  end

  it("stop_on_nan stops the job", function()
    local job = with_policy(
      "stop_on_nan.lua",
      { "exec", "sh", "-c", "echo loss: 1; echo Loss=NaN; exec sleep 100" }
    )
    helper.expect(job, 1, "has diverged: Loss=NaN")
  end)

  it("halve_batch finds a batch that fits", function()
    local code =
      "import os\nif int(os.environ['BATCH_SIZE']) > 16: raise MemoryError\nprint(os.environ['BATCH_SIZE'])"
    local job = with_policy(
      "halve_batch.lua",
      { "--max-restarts=5", "exec", "python3", "-c", code },
      { BATCH_SIZE = 64 }
    )
    assert.equal("16\n", helper.expect(job, 0).stdout)
  end)

  it("checkpoint_in_time has the ranks save", function()
    local script = "trap 'echo saved; exit' USR1; while :; do sleep 0.02; done"
    local job = with_policy(
      "checkpoint_in_time.lua",
      { "--tick-interval=0.1", "exec", "sh", "-c", script },
      { SAVE_AFTER = 1 }
    )
    assert.equal("saved\n", helper.expect(job, 0).stdout)
  end)

  it("pool runs every trial", function()
    local ssh = { "--ssh", require("support.nodes").ssh, "--iface=lo" }
    local job = helper.run(
      helper.join(
        ssh,
        { "examples/policy/pool.lua", "a,b", "1,2,3", "sh", "-c", "[ $LEARNING_RATE != 2 ]" }
      )
    )
    assert.same(
      { "rate 1: ok", "rate 2: rank 0 exited with status 1", "rate 3: ok" },
      helper.sorted_lines(helper.expect(job, 1).stdout)
    )
  end)

  it("check_then_train leaves out a host that is dead", function()
    local ssh = { "--ssh", require("support.nodes").ssh, "--iface=lo" }
    local arguments = {
      "examples/policy/check_then_train.lua",
      "a:1,unreachable:1,b:1",
      2,
      1,
      "printenv",
      "WORLD_SIZE",
    }
    assert.matches(
      "^unreachable: cannot start[^\n]*\n2\n2\n$",
      helper.expect(helper.run(helper.join(ssh, arguments)), 0).stdout
    )
  end)

  it("list is whole here", function()
    local specs = helper.read "tests/support/examples.lua"
      .. helper.read "tests/spec/examples_spec.lua"
      .. helper.read "tests/interop/page_spec.lua"
    for name in helper.shell("ls examples/*.lua").stdout:gmatch "examples(%S+)" do
      assert.matches(name .. '"', specs, 1, true)
    end
  end)
end)
