-- Starting PyTorch programs in place of torchrun, and agreeing with PyTorch.
local dist = require "distrun"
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
    assert.matches("job failed: rank 1 .*ValueError: a bad batch.*in load_batch", run.stderr)
  end)
end)

it("distributed tensors lie as PyTorch's do in fresh random cases", function()
  local cases =
    helper.expect(train("-n", "4", "tests/interop/layouts.py", tostring(os.time()), "200"), 0)
  local check = require("support.layouts").check_table
  assert.equal(200, helper.on_ranks(4, check, { args = { cases.stdout } })[1])
end)

it("checkpoints pass both ways with the safetensors package", function()
  local made = { scalar = dist.tensor(2.5), empty = dist.empty { 2, 0 } }
  local dtypes = helper.words(
    "float32 float64 float16 bfloat16 int8 uint8 int32 uint32 int64 uint64 "
      .. "int16 uint16 bool float8_e4m3fn float8_e5m2"
  )
  for _, name in ipairs(dtypes) do
    made[name] = dist.arange(15, { dtype = name }):view { 3, 5 }
  end
  helper.in_folder(function(folder)
    dist.save(folder .. "/ours", made, { by = "distrun ü" })
    hosts.must {
      hosts.python,
      "tests/interop/resave.py",
      folder .. "/ours",
      folder .. "/theirs",
      unpack(dtypes),
    }
    local read, metadata = dist.load(folder .. "/theirs")
    local sharded = dist.load(folder .. "/theirs.index.json")
    assert.same({ by = "Python ü" }, metadata)
    for name, tensor in pairs(made) do
      assert.is_true(read[name].dtype == tensor.dtype and read[name]:equal(tensor), name)
      assert.is_true(sharded[name]:equal(tensor), name)
    end
  end)
end)
