local dist = require "distrun"
local helper = require "support.helper"
local raises = require "support.raises"
local uv = require "luv"

describe("spawn", function()
  it("gives each rank's first result, with false for nil", function()
    assert.equal(1, dist.device_count "cpu")
    local results = dist.spawn(function(a, gap, b)
      return dist.rank() ~= 1 and dist.rank() * a + b or gap, "dropped"
    end, { nprocs = 3, args = { 10, nil, 1 } })
    assert.same({ 1, false, 21 }, results)
  end)

  it("runs one rank in the caller, unless an option needs a process", function()
    assert.same({ uv.os_getpid() }, dist.spawn(uv.os_getpid, { device = "cpu" }))
    assert.same(
      { "x y" },
      dist.spawn(os.getenv, { nprocs = 1, args = { "A" }, env = { A = "x y" } })
    )
    raises.failure("error", { 0 }, dist.spawn, error, { nprocs = 1 })
  end)

  it("carries upvalues: data, tensors, functions, classes and modules, still shared", function()
    local count, floor, weights = 0, math.floor, dist.arange(3)
    local Class = { big = helper.integer "7LL" }
    Class.__index = Class
    local object = setmetatable({ weights = weights }, Class)
    local function bump()
      count = count + 1
    end
    local function factorial(n)
      return n < 2 and 1 or n * factorial(n - 1)
    end
    local results = dist.spawn(function()
      bump()
      return {
        count,
        floor(2.5),
        factorial(4),
        tostring(object.big) == "7LL",
        object.weights == weights,
        weights:sum(),
        uv == require "luv",
      }
    end, { nprocs = 2 })
    assert.same({ 1, 2, 24, true, true, 3, true }, results[2])
  end)

  it("carries the script's globals, and finds modules beside it", function()
    helper.in_folder(function(folder)
      helper.write(folder .. "/beside.lua", "return { pid = require('luv').os_getpid() }")
      local script = helper.write(
        folder .. "/job.lua",
        [[
        dist, beside, scale, indirect, unused = require "distrun", require "beside", 3, 4, io.tmpfile()
        function string.twice(s) return s .. s end
        local twice = string.twice
        function scaled(n) return (function() return n * scale + _G.indirect end)() end
        print(unpack(dist.spawn(function()
          return beside.pid == require("luv").os_getpid() and twice(arg[1]) .. scaled(dist.rank())
        end, { nprocs = 2 })))]]
      )
      assert.equal("aa4\taa7\n", helper.expect(helper.run { script, "a" }, 0).stdout)
    end)
  end)

  it("refuses by name what cannot travel", function()
    local log, state = io.tmpfile(), { parts = { coroutine.create(print) } }
    -- stylua: ignore
    for text, case in pairs {
      ["the upvalue 'log' is a file"] = { function() return log end, { nprocs = 2 } },
      ["the upvalue 'state'.parts[1] is a coroutine"] = { function() return state end, { nprocs = 2 } },
      ["args[1] is a group"] = { print, { nprocs = 2, args = { dist.world() } } },
      ["nprocs must be auto, or a number of ranks from 1"] = { print, { nprocs = 0 } },
      ["unknown option 'nporcs'; did you mean 'nprocs'?"] = { print, { nporcs = 2 } },
      ["backend hccl is not available"] = { print, { nprocs = 2, backend = "hccl" } },
      ["a key of the list args must be a whole number"] = { print, { args = { rate = 1 } } },
      ["the first argument must be a function"] = { "job.lua" },
    } do
      raises.misuse(text, dist.spawn, unpack(case))
    end
    log:close()
    helper.expect(
      helper.run_code(nil, "f = io.tmpfile() dist.spawn(function() return f end, { nprocs = 2 })"),
      1,
      "the global 'f' is a file"
    )
    assert.truthy(raises
      .failure("error", { 1 }, dist.spawn, function()
        return dist.rank() == 1 and print
      end, { nprocs = 2 })
      :find "the result is a function")
  end)

  it("raises the first failure", function()
    local failure = raises.failure("error", { 2 }, dist.spawn, function()
      return dist.rank() == 2 and error { code = 7 } or dist.barrier()
    end, { nprocs = 3 })
    assert.same({ code = 7 }, failure.value)
    assert.matches("spawn_spec.lua", failure.traceback)
    raises.failure("mismatch", { 0, 1 }, dist.spawn, function()
      dist.all_reduce(dist.ones(dist.rank()))
    end, { nprocs = 2 })
  end)

  it("ends its script with the job's one report and status", function()
    local run = helper.run_code(
      nil,
      "dist.spawn(function() if dist.rank() == 1 then os.exit(6) end dist.barrier() end, { nprocs = 2 })"
    )
    assert.equal(
      1,
      helper.count(
        helper.expect(run, 6, "job failed: rank 1 exited with status 6").stderr,
        "distrun:"
      )
    )
  end)

  it("takes its defaults from the command line", function()
    local code = [[print(unpack(dist.spawn(function()
      return os.getenv "A" .. os.getenv "B" .. select(2, pcall(dist.store.get, dist.store, "unset")).kind
    end, { nprocs = 2, env = { B = 3 } })))]]
    assert.equal(
      "13timeout\t13timeout\n",
      helper.run_code(nil, code, "--env", "A=1", "--env", "B=2", "--timeout", "50ms").stdout
    )
  end)

  it("stops all ranks on Ctrl-C, which pcall does not swallow", function()
    local code =
      "pcall(dist.spawn, function() print 'ready' while true do end end, { nprocs = 2 }) print 'went on'"
    local job = helper.start_code(nil, code):expect("ready", 2):signal("sigint"):finish()
    assert.not_matches("went on", helper.expect(job, 130).stdout)
  end)

  it("leaves no descriptor behind", function()
    local function descriptors()
      local count = 0
      for _ in uv.fs_scandir_next, uv.fs_scandir "/proc/self/fd" do
        count = count + 1
      end
      return count
    end
    collectgarbage()
    local before = descriptors()
    for _ = 1, 10 do
      dist.spawn(dist.barrier, { nprocs = 2 })
    end
    assert.equal(before, descriptors())
  end)
end)

describe("spawn in a launched world", function()
  helper.it_on(3, "is collective", function()
    assert.same({ 0, 1, 2 }, dist.spawn(dist.rank))
    raises.misuse("nprocs = 2 needs new processes", dist.spawn, dist.rank, { nprocs = 2 })
    raises.misuse("the option env needs new processes", dist.spawn, dist.rank, { env = {} })
    raises.failure("error", { 1 }, dist.spawn, function()
      assert(dist.rank() ~= 1)
    end)
    dist.world():reset() -- in case a rank was too slow for that to have been done
    assert.same({ 3, 3, 3 }, dist.spawn(dist.all_reduce, { nprocs = 3, args = { 1 } }))
  end)

  helper.it_on(2, "never pairs a call inside the function with one after it", function()
    raises.failure("error", { 0 }, dist.spawn, function()
      return dist.rank() == 0 and error "boom" or dist.store:set("inside", dist.all_reduce(1))
    end)
    pcall(dist.all_reduce, 100)
    assert.equal(0, dist.store:add("inside", 0))
  end)

  it("has no timeout for ranks that only finish at different times", function()
    helper.on_ranks(2, function()
      dist.spawn(dist.sleep, { args = { dist.rank() * 0.3 } })
    end, { timeout = 0.05 })
  end)

  it("reports a rank's error, though the others wait for it inside the function", function()
    local run = helper.run_code(
      3,
      "dist.spawn(function() assert(dist.rank() ~= 1, 'boom') dist.barrier() end)"
    )
    assert.matches(
      "^distrun: job failed: rank 1 raised an error: %(command line%):1: boom\n",
      run.stderr
    )
  end)
end)
