-- The cuda device, on the double of the driver.
local dist = require "distrun"
local doubles = require "support.doubles"
local helper = require "support.helper"
local raises = require "support.raises"

local function run(env, ...)
  return helper.run({ ... }, { env = env })
end

local function info(env)
  return dist.json.decode(helper.expect(run(env, "info", "--json"), 0).stdout)
end

describe("finding GPUs", function()
  it("lists each with its name, memory, UUID and address", function()
    local facts = info(doubles.env(2))
    assert.same({ "cuda", 2, "nccl" }, { facts.device_type, facts.device_count, facts.backend })
    assert.same({
      type = "cuda",
      index = 1,
      name = "Double 1",
      memory = 2 ^ 30,
      uuid = "GPU-11111111-1111-1111-1111-111111111111",
      pci = "0000:A1:00.0",
    }, facts.devices[2])
  end)

  for list, names in pairs {
    [""] = "cpu",
    ["-1"] = "cpu",
    ["2,1"] = "Double 2,Double 1",
    ["0,2,-1,1"] = "Double 0,Double 2",
    ["1,9,2"] = "Double 1",
    ["GPU-13131313,GPU-10"] = "Double 3,Double 0",
  } do
    it(("leaves CUDA_VISIBLE_DEVICES=%s to the driver"):format(list), function()
      local code = [[local name = dist.device() == "cpu" and "cpu" or dist.device_info().name
        local all = dist.all_gather_object(name)
        if dist.rank() == 0 then print(all[1] == "cpu" and "cpu" or table.concat(all, ",")) end]]
      local job =
        run(doubles.env(4), "--env", "CUDA_VISIBLE_DEVICES=" .. list, "-n", "auto", "-e", code)
      assert.equal(names .. "\n", helper.expect(job, 0).stdout)
    end)
  end

  it("counts them without starting the driver in the script, and spawns a rank on each", function()
    local code = [[print(dist.device_count(), table.concat(dist.spawn(function()
      return dist.all_reduce(dist.ones(1)):item() .. dist.device() end), " "))
      local ffi = require "ffi"
      ffi.cdef "int cuDeviceGetCount(int *);"
      ffi.load(os.getenv "DISTRUN_CUDA_LIBRARY").cuDeviceGetCount(ffi.new "int[1]")]]
    local job = helper.expect(
      run(doubles.env(3), "-e", code),
      70,
      "cuDeviceGetCount before the runtime has begun"
    )
    assert.equal("3\t3cuda:0 3cuda:1 3cuda:2\n", job.stdout)
  end)

  local STUB = "/usr/local/cuda/lib64/stubs/libcuda.so"
  for name, case in pairs {
    ["the toolkit's stub"] = {
      doubles.env(1, nil, { DISTRUN_CUDA_LIBRARY = STUB }),
      "is the toolkit's stub",
    },
    ["a driver that fails to start"] = { doubles.env(1, "cuInit=803"), "(CUDA error 803)" },
    ["a driver that hangs"] = {
      doubles.env(1, "cuInit=hang", { DISTRUN_PROBE_TIMEOUT = "1s" }),
      "its library gave no answer in 1 s",
    },
    ["a named driver that is missing"] = {
      doubles.env(1, nil, { DISTRUN_CUDA_LIBRARY = "/no/libcuda.so" }),
      "cannot load DISTRUN_CUDA_LIBRARY: /no/libcuda.so",
    },
    ["another library in the driver's place"] = {
      doubles.env(1, nil, { DISTRUN_CUDA_LIBRARY = "libm.so.6" }),
      "has no cuInit",
    },
  } do
    local env, reason = unpack(case)
    it("never passes " .. name .. " off as a CPU job", function()
      if env.DISTRUN_CUDA_LIBRARY == STUB and not helper.read(STUB) then
        pending "it needs the CUDA toolkit"
      end
      local facts = info(env)
      assert.equal(dist.json.null, facts.device_type)
      assert.matches(reason, facts.missing_devices.cuda, 1, true)
      assert.matches(reason, facts.backends.nccl.reason, 1, true)
      helper.expect(
        run(env, "--backend", "nccl", "-e", ""),
        2,
        "backend nccl is not available",
        reason
      )
      helper.expect(run(env, "-n", "1", "-e", ""), 2, reason, "--device cpu")
      helper.expect(run(env, "-e", "dist.ones(1)"), 1, reason, "--device cpu")
      assert.equal(
        "cpu\n",
        run(env, "--device", "cpu", "-n", "1", "-e", "print(dist.ones(1).device)").stdout
      )
    end)
  end

  it("says that there is no driver, and uses the CPU", function()
    local facts = info {}
    if not facts.missing_devices.cuda:find "was not found" then
      pending "this machine has a CUDA driver"
    end
    assert.equal("cpu", facts.device_type)
    assert.matches("libcuda.so.1 was not found", run({}, "info").stdout, 1, true)
    helper.expect(
      run({}, "--backend", "nccl", "-n", "1", "-e", ""),
      2,
      "libcuda.so.1 was not found"
    )
  end)
end)

describe("placing ranks", function()
  it("refuses more ranks than devices, with both numbers", function()
    local job = run(doubles.env(2), "-n", "3", "-e", "print 'started'")
    helper.expect(job, 2, "3 ranks need a device each, but only 2 cuda devices", "--share-devices")
    assert.equal("", job.stdout)
  end)

  it("lets them share with --share-devices", function()
    local results = doubles.on_ranks(2, function()
      return dist.device() .. " " .. dist.all_reduce(dist.ones(1)):item()
    end, nil, { nprocs = 5, share_devices = true })
    assert.same({ "cuda:0 5", "cuda:1 5", "cuda:0 5", "cuda:1 5", "cuda:0 5" }, results)
  end)

  it("lets a rank pose as a host only if it may share its device", function()
    local code =
      "dist.set_device(%s) dist.all_reduce(dist.ones(1)) print(os.getenv 'NCCL_HOSTID' ~= nil)"
    for index, poses in pairs { ["dist.rank()"] = "false false", ["1 - dist.rank()"] = "true true" } do
      local job = run(doubles.env(2), "-n2", "--share-devices", "-e", code:format(index))
      assert.equal(poses, table.concat(helper.sorted_lines(helper.expect(job, 0).stdout), " "))
    end
  end)

  it("shows the devices in a dry run", function()
    local plan = run(doubles.env(2), "-n", "auto", "--dry-run", "-e", "").stdout
    assert.matches("^2 ranks .* backend nccl\n.*device cuda:0.*device cuda:1", plan)
  end)

  it("takes the device from a named backend, and refuses a pair that does not fit", function()
    local code = "print(dist.device(), dist.backend())"
    assert.equal("cpu\tshm\n", run(doubles.env(1), "--backend", "shm", "-e", code).stdout)
    assert.equal("cuda:0\tnccl\n", run(doubles.env(1), "--backend", "nccl", "-e", code).stdout)
    local job = run(doubles.env(1), "--backend", "shm", "--device", "cuda", "-e", code)
    helper.expect(job, 2, "backend shm cannot move tensors on device cuda")
  end)

  it("honours set_device until the first tensor", function()
    local results = doubles.on_ranks(2, function()
      dist.barrier()
      dist.set_device(1 - dist.rank())
      local t = dist.all_reduce(dist.ones(2))
      raises.misuse("is already in use", dist.set_device, dist.rank())
      raises.misuse("a rank uses one device", t.to, t, "cuda:" .. dist.rank())
      return t.device .. " " .. dist.device_info().name
    end)
    assert.same({ "cuda:1 Double 1", "cuda:0 Double 0" }, results)
  end)

  it("lets init choose the device before its first use, and again after destroy", function()
    doubles.on_ranks(2, function()
      dist.init { device = "cpu" }
      assert(dist.all_reduce(dist.ones(1)).device == "cpu" and dist.backend() == "shm")
      raises.misuse("the device is already cpu", dist.init, { backend = "nccl" })
      local t = dist.ones(1, { device = "cuda" })
      raises.misuse("moves only CPU tensors", dist.all_reduce, t)
      dist.destroy()
      dist.init { backend = "nccl" }
      assert(dist.all_reduce(t):item() == 2 and dist.ones(1).device == t.device)
    end)
  end)

  it("gives a spawn on another device a process of its own", function()
    local code = [[dist.ones(1)
      print(dist.spawn(function() return dist.device() end, {nprocs = 1, device = "cpu"})[1], dist.device())]]
    assert.equal("cpu\tcuda:0\n", run(doubles.env(1), "-e", code).stdout)
  end)

  it("binds a rank to the allowed CPUs of its device's NUMA node", function()
    local near = require("distrun.process.topology").cpus_near
    helper.in_folder(function(folder)
      dist.run { "mkdir", folder .. "/0000:3b:00.0" }
      helper.write(folder .. "/0000:3b:00.0/local_cpulist", "4-7,12-15\n")
      assert.same({ 4, 12 }, near("0000:3B:00.0", { 0, 4, 8, 12 }, folder))
      assert.is_nil(near("0000:3B:00.0", { 0, 1 }, folder))
      assert.is_nil(near("0000:AF:00.0", { 0, 4 }, folder))
    end)
  end)
end)

describe("tensors on a GPU", function()
  for name, faults in pairs {
    ["our kernels"] = "",
    ["the host, under an old driver"] = "cuModuleLoadData=222",
  } do
    it("compute as on the CPU, through " .. name, function()
      local job = run(doubles.env(1, faults), "tests/conformance.lua", "tensors")
      assert.is_true(tonumber(helper.expect(job, 0).stdout:match "^%d+") > 1000)
    end)
  end

  it("use the kernels wherever the build had nvcc, on a driver for CUDA 11.4", function()
    assert.equal(doubles.has_kernels, info(doubles.env(1)).cuda_kernels.loaded)
  end)

  it("say once that the kernels did not load, and info says why", function()
    local env = doubles.env(3, "cuModuleLoadData=222")
    local job = helper.expect(run(env, "-n", "3", "-e", "dist.ones(9):add(1)"), 0)
    assert.equal(1, helper.count(job.stderr, "warning: the cuda kernels did not load"))
    assert.matches("the CUDA kernels did not load: ", run(env, "info").stdout)
  end)

  it("fold more elements than one pass of threads takes, from any address", function()
    doubles.on_ranks(1, function()
      local count = 2 ^ 20 + 5
      local whole = dist.arange(count, { dtype = "i32" })
      for first = 1, 2 do
        local part = whole:narrow(first, count - 1)
        assert(part:min() == first - 1 and part:max() == count + first - 3)
        assert(part:sum() == (count - 1) * (count + 2 * first - 4) / 2)
      end
    end)
  end)

  it("keep their order on a slow stream", function()
    doubles.on_ranks(2, function()
      local t = dist.zeros(1000)
      for step = 1, 5 do
        local work = dist.all_reduce(t:fill(step):add(dist.ones(1000)), { async = true })
        dist.zeros(1000):free()
        assert(work:wait():mul(2):min() == 4 * (step + 1))
      end
    end, "slow_stream=3000")
  end)

  it("reuse freed memory, and give the cache back when the device is full", function()
    doubles.on_ranks(1, function()
      local first = dist.empty(1000)
      local address = tostring(first:ptr())
      first:free()
      assert(tostring(dist.empty(999):ptr()) == address)
      for megabytes = 300, 340 do -- dropped, and never of the same size
        dist.empty(megabytes * 2 ^ 20, { dtype = "u8" })
      end
      raises.misuse("out of memory for a tensor of 2 GiB on cuda: only", dist.empty, 2 ^ 29)
    end)
  end)

  it("can be worked on through the FFI, on dist.stream()", function()
    doubles.on_ranks(1, function()
      local ffi = require "ffi"
      ffi.cdef "unsigned cuMemcpyDtoDAsync_v2(void *, void *, size_t, void *);"
      local driver = ffi.load(os.getenv "DISTRUN_CUDA_LIBRARY")
      local from, to = dist.arange(4), dist.zeros(4)
      assert(driver.cuMemcpyDtoDAsync_v2(to:ptr(), from:ptr(), 16, dist.stream()) == 0)
      dist.synchronize()
      assert(dist.from_pointer(to:ptr(), 4):sum() == 6)
    end, "slow_stream=3000")
  end)

  it("raise the driver's error", function()
    doubles.on_ranks(1, function()
      raises.misuse("cuMemcpyDtoHAsync_v2 failed", function()
        dist.ones(1):item()
      end)
    end, "cuMemcpyDtoHAsync_v2=700")
  end)
end)
