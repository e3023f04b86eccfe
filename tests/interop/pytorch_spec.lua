-- Starting PyTorch programs in place of torchrun.
local helper = require "support.helper"
local hosts = require "support.hosts"

local function train(...)
  return helper.run({ ... }, { env = { PYTHON_EXEC = hosts.python } })
end

describe("DistributedDataParallel", function()
  local LEARNED = ("2 ranks: 3.000 -1.000\n"):rep(2)

  it("trains on one node, after a restart", function()
    local run = train("-n", "2", "--max-restarts=1", "tests/interop/train.py", "crash")
    assert.equal(LEARNED, helper.expect(run, 0, "restart 1 of 1").stdout)
  end)

  it("trains on two nodes", function()
    assert.equal(
      LEARNED,
      helper.expect(train("--hosts=node1,node2", "tests/interop/train.py"), 0).stdout
    )
  end)

  it("has its traceback in the report", function()
    local run = helper.expect(train("--hosts=node1,node2", "tests/interop/train.py", "crash"), 1)
    assert.matches("job failed: rank 1 .*in load_batch.*ValueError: a bad batch", run.stderr)
  end)
end)
