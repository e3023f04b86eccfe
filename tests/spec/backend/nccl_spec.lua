-- The nccl backend, and with it the stream backends' shared code, on the doubles.
local dist = require "distrun"
local doubles = require "support.doubles"
local helper = require "support.helper"
local raises = require "support.raises"

local function run(env, ...)
  return helper.run({ ... }, { env = env })
end

local function probe(env)
  return dist.json.decode(helper.expect(run(env, "info", "--json"), 0).stdout).backends.nccl
end

describe("finding NCCL", function()
  it("prints the path and the version that loaded", function()
    local path = doubles.folder .. "/libnccl.so.2"
    assert.same({ available = true, version = "2.28.9", library = path }, probe(doubles.env(1)))
    assert.matches("version 2.28.9, " .. path, run(doubles.env(1), "info").stdout, 1, true)
  end)

  it("refuses one that is too old", function()
    assert.matches("NCCL 2.7.8, but 2.10.3", probe(doubles.env(1, "version=2708")).reason, 1, true)
  end)

  it("gives the reason when there is none, and still runs what needs none", function()
    local env = doubles.env(2, nil, { DISTRUN_NCCL_LIBRARY = "/no/libnccl.so.2" })
    local reason = "cannot load DISTRUN_NCCL_LIBRARY: /no/libnccl.so.2"
    assert.matches(reason, probe(env).reason, 1, true)
    helper.expect(run(env, "--backend", "nccl", "-n", "2", "-e", ""), 2, reason)
    helper.expect(run(env, "-n", "2", "-e", "dist.all_reduce(dist.ones(1))"), 1, reason)
    helper.expect(run(env, "-n", "2", "-e", "dist.all_reduce(dist.ones(1):sum())"), 0)
  end)

  -- A broken library that the loader finds first hides this machine's own.
  for variable, place in pairs {
    CONDA_PREFIX = "lib",
    CUDA_HOME = "lib64",
    VIRTUAL_ENV = "lib/python3.12/site-packages/nvidia/nccl/lib",
  } do
    it(("looks in $%s/%s"):format(variable, place), function()
      helper.in_folder(function(folder)
        local prefix = folder .. "/my [env] *"
        dist.run { "mkdir", "-p", prefix .. "/" .. place }
        dist.run { "cp", doubles.folder .. "/libnccl.so.2", prefix .. "/" .. place }
        helper.write(folder .. "/libnccl.so.2", "not a library")
        local env = { DISTRUN_NCCL_LIBRARY = false, LD_LIBRARY_PATH = folder }
        env.CONDA_PREFIX, env.CUDA_HOME, env.VIRTUAL_ENV = false, false, false
        env[variable] = prefix
        assert.equal(
          ("%s/%s/libnccl.so.2"):format(prefix, place),
          probe(doubles.env(1, nil, env)).library
        )
      end)
    end)
  end
end)

describe("a job on NCCL", function()
  for _, example in ipairs { "hello", "guard", "gradient_descent" } do
    it("runs the example " .. example .. " unchanged", function()
      helper.expect(run(doubles.env(4), "-n", "4", "examples/" .. example .. ".lua"), 0)
    end)
  end

  it("moves CPU tensors, numbers and objects beside those on the GPU", function()
    doubles.on_ranks(3, function()
      local gpu = dist.all_reduce(dist.ones(5), { async = true })
      local cpu = dist.all_reduce(dist.ones(5, { device = "cpu" }))
      local part = dist.scatter(dist.rank() == 0 and dist.arange(3, { device = "cpu" }) or nil)
      local object = dist.broadcast_object { dist.full(2, dist.rank() + 7), cpu }
      assert(gpu:wait():sum() == 15 and cpu:sum() == 15 and dist.all_reduce(2) == 6)
      assert(part.device == "cpu" and part:item() == dist.rank())
      assert(
        object[1].device == dist.device() and object[1]:sum() == 14 and object[2].device == "cpu"
      )
    end)
  end)

  it("finds a mismatch before the library does, also of the device", function()
    doubles.on_ranks(3, function()
      local odd = dist.rank() == 2
      raises.failure("mismatch", { 2 }, dist.all_reduce, dist.ones(odd and 5 or 4))
      dist.reset()
      local t = dist.ones(4, { device = odd and "cpu" or nil })
      assert(raises.failure("mismatch", { 2 }, dist.all_reduce, t):find "on the device")
      dist.reset()
      assert(dist.all_reduce(dist.ones(1)):item() == 3)
    end)
  end)

  it("runs async work of several groups, posted in different orders", function()
    doubles.on_ranks(3, function()
      local groups, works =
        { dist.new_group { 0, 1, 2 }, dist.new_group { 0, 1, 2 }, dist.world() }, {}
      for i = 1, 30 do
        local index = (i + dist.rank()) % 3 + 1
        works[i] = { index, groups[index]:all_reduce(dist.full(100, index), { async = true }) }
      end
      for _, work in ipairs(works) do
        assert(work[2]:wait():max() == 3 * work[1])
      end
    end)
  end)

  it("ignores an inherited NCCL_COMM_ID", function()
    local env = doubles.env(2, nil, { NCCL_COMM_ID = "127.0.0.1:1" })
    helper.expect(run(env, "-n", "2", "-e", "dist.all_reduce(dist.ones(1))"), 0)
    helper.expect(run(env, "-e", "dist.all_reduce(dist.ones(1))"), 0)
  end)

  for _, fault in ipairs {
    "ncclAllReduce=3@1",
    "async_error=3@1",
    "ncclCommInitRank=3@1",
    "cuEventQuery=700@1",
  } do
    it("raises backend on every rank after " .. fault, function()
      doubles.on_ranks(2, function()
        assert(
          raises
            .failure("backend", { 1 }, dist.all_reduce, dist.ones(4))
            :find "failed: an error of the double"
        )
      end, fault)
    end)
  end

  it("works again after a reset, with a new communicator", function()
    doubles.on_ranks(2, function()
      raises.failure("backend", { 0 }, dist.broadcast, dist.ones(4))
      dist.reset()
      assert(dist.all_reduce(dist.ones(4)):sum() == 8)
    end, "ncclBroadcast=3@0")
  end)

  it("passes on NCCL's words when two ranks take one GPU", function()
    local job =
      run(doubles.env(2), "-n", "2", "-e", "dist.set_device(0) dist.all_reduce(dist.ones(1))")
    helper.expect(job, 1, "ncclCommInitRank failed: invalid usage: Duplicate GPU detected")
  end)

  for _, fault in ipairs { "device_hangs=1", "ncclCommInitRank=hang@1" } do
    it("times out after " .. fault, function()
      local job = run(
        doubles.env(2, fault),
        "-n",
        "2",
        "--timeout",
        "300ms",
        "-e",
        "dist.all_reduce(dist.ones(1))"
      )
      helper.expect(job, 1, "timed out after 300 ms", "(command line):1")
    end)
  end

  for whom, stops in pairs { ["only the stopped rank"] = true, ["all"] = false } do
    it("blames " .. whom .. " among late ranks that are inside the library", function()
      local code = [[
        local pair, t = dist.new_group { 1, 2 }, dist.ones(1)
        if pair then
          pair:all_reduce(t)
          require("luv").os_setenv("DOUBLE_FAULTS", "device_hangs=1")
        end
        local pids = dist.all_gather_object(require("luv").os_getpid())
        if pair then pair:all_reduce(t) end
        dist.sleep(0.2)
        if %s then require("luv").kill(pids[2], "sigstop") end
        local _, failure = pcall(dist.barrier, { timeout = 1 })
        print(table.concat(failure.ranks, ","), table.concat(failure.origins, ","))
        os.exit(3)]]
      local job = helper.expect(run(doubles.env(3), "-n", "3", "-e", code:format(stops)), 3)
      assert.equal(stops and "1,2\t1\n" or "1,2\t1,2\n", job.stdout)
    end)
  end

  it("lets the survivors of a death inside a collective go on", function()
    local code = [[
      local t = dist.all_reduce(dist.ones(2 ^ 20))
      if dist.rank() == 1 then require("luv").os_setenv("DOUBLE_FAULTS", "ncclAllReduce=kill") end
      local _, failure = pcall(dist.all_reduce, t)
      print(failure.kind, failure.ranks[1], dist.shrink():all_reduce(dist.ones(1)):item())]]
    local job = helper.expect(run(doubles.env(3), "-n", "3", "--keep-going", "-e", code), 137)
    assert.equal(("peer_failed\t1\t2\n"):rep(2), job.stdout)
  end)

  it("ends and names the dead rank when the abort never returns", function()
    local env = doubles.env(2, "ncclAllReduce=kill@1 ncclCommAbort=hang")
    for _, option in ipairs { "--keep-going", "--tag" } do
      local job =
        run(env, "-n", "2", option, "--grace", "300ms", "-e", "dist.all_reduce(dist.ones(1))")
      helper.expect(job, 137, "job failed: rank 1 was killed by SIGKILL")
    end
  end)

  it("ends well when closing a communicator never returns", function()
    helper.expect(
      run(doubles.env(2, "ncclCommFinalize=hang"), "-n", "2", "-e", "dist.all_reduce(dist.ones(1))"),
      0
    )
  end)
end)
