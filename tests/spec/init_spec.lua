-- Identity, joining, and the small helpers of the public module.
local dist = require "distrun"
local helper = require "support.helper"
local raises = require "support.raises"
local uv = require "luv"

describe("identity", function()
  local function identity()
    local numbers = {
      dist.rank(),
      dist.world_size(),
      dist.local_rank(),
      dist.local_world_size(),
      dist.node_rank(),
      dist.node_count(),
    }
    return table.concat(numbers, " ") .. " " .. tostring(dist.launcher())
  end

  it("is rank 0 of 1 in a singleton, and the launcher's in a rank", function()
    assert.equal("0 1 0 1 0 1 nil", identity())
    assert.equal("2 3 2 3 0 1 distrun", helper.on_ranks(3, identity, { env = { RANK = 9 } })[3])
    assert.equal(uv.os_gethostname(), dist.hostname())
  end)

  helper.it_on(1, "includes the device and the backend", function()
    dist.set_device(0)
    assert.same({ "cpu", "cpu", 1, 0, "shm" }, {
      dist.device_type(),
      dist.device(),
      dist.device_count(),
      dist.device_count "mps",
      dist.backend(),
    })
    assert.same(dist.devices()[1], dist.device_info())
    assert.equal(uv.get_total_memory(), dist.device_info().memory)
    raises.misuse("the index must be a whole number from 0 to 0", dist.set_device, 1)
    raises.misuse("unknown device type 'cdua'; did you mean 'cuda'?", dist.device_count, "cdua")
  end, { device = "cpu" })

  it("seeds each rank with its number", function()
    local draws = helper.on_ranks(2, function()
      return { dist.initial_seed(), dist.rand(1):item(), math.random() }
    end)
    dist.manual_seed(1)
    assert.same({ 1, dist.rand(1):item(), math.random() }, draws[2])
    assert.is_true(draws[1][2] ~= draws[2][2] and draws[1][3] ~= draws[2][3])
  end)
end)

describe("joining", function()
  it("is by hand in a singleton, and works again after destroy", function()
    local run = helper.run_code(
      nil,
      [[
      local function show() io.write(tostring(dist.is_initialized()), " ") end
      dist.barrier() show() dist.init { rank = 0, world_size = 1, backend = "shm" } show() dist.destroy() show()
      print(pcall(dist.with_group, {}, function(a) show() error(a, 0) end, "boom")) show()
      dist.init() print(dist.with_group(nil, dist.all_reduce, 2)) show()]]
    )
    assert.equal("false true false true false\tboom\nfalse 2\ntrue ", run.stdout)
  end)

  helper.it_on(2, "is done in a launched rank, which refuses what it cannot honour", function()
    assert.is_true(dist.is_initialized())
    raises.misuse(
      "cannot be rank 0 of 3: it was launched as",
      dist.init,
      { rank = 0, world_size = 3 }
    )
    raises.misuse("backend hccl is not available", dist.init, { backend = "hccl" })
    raises.misuse("init_method must be env://", dist.init, { init_method = "ftp://x" })
    local old = dist.world()
    dist.barrier()
    dist.destroy()
    assert.is_false(dist.is_initialized())
    raises.misuse("group world has been freed", old.barrier, old)
    dist.init()
    assert.equal(2, dist.all_reduce(1))
  end)
end)

describe("the store", function()
  local function use_store()
    local store = dist.store
    dist.run_on_rank0(function()
      store:set("text\0key", "12")
      store:set("number", 0.1)
    end)
    store:set("of " .. dist.rank(), { dist.rank() })
    assert.same({ dist.world_size() - 1 }, store:get("of " .. dist.world_size() - 1))
    assert.same({ "12", 0.1 }, { store:get "text\0key", store:get "number" })
    local own = "of " .. dist.rank()
    raises.misuse(("the value of '%s' is not a number"):format(own), store.add, store, own, 1)
    raises.failure("timeout", {}, store.get, store, "unset", { timeout = "10ms" })
    for _ = 1, 100 do
      store:add("count", 1)
    end
    dist.barrier()
    return store:get "count"
  end

  it("is shared by the job, and works in a singleton", function()
    assert.same({ 300, 300, 300 }, helper.on_ranks(3, use_store))
    assert.equal(100, use_store())
    raises.failure("deadlock", {}, dist.store.get, dist.store, "unset")
  end)
end)

describe("run", function()
  it("collects a program's status and output, with no shell between", function()
    local result = dist.run(
      { "sh", "-c", 'printf %s "$0$A"; head -c 200000 /dev/zero >&2; exit 3', "$(x) " },
      { env = { A = 1 } }
    )
    assert.same({ 3, "$(x) 1", 200000 }, { result.code, result.stdout, #result.stderr })
    assert.equal(127, dist.run({ "no-such-program" }).code)
    assert.equal(137, dist.run({ "sh", "-c", "kill -9 $$" }).code)
    raises.misuse("expected a list of a program and its arguments", dist.run, "ls -l")
  end)

  it("finds a program by its path or in the PATH given to it, and keeps our variables", function()
    helper.in_folder(function(folder)
      local path, env = folder .. "/greet", { PATH = folder, GREETING = "hello" }
      helper.write(path, 'echo "$GREETING"') -- with no #! line
      assert.matches("Permission denied", dist.run({ path }, { env = env }).stderr)
      assert(uv.fs_chmod(path, tonumber("755", 8)))
      local ours = uv.os_environ()
      for _, program in ipairs { path, "greet" } do
        assert.equal("hello\n", dist.run({ program }, { env = env }).stdout)
        assert.equal(127, dist.run({ program .. "-not" }, { env = env }).code)
        assert.same(ours, uv.os_environ())
      end
    end)
  end)

  it("ends the program and its children at the timeout", function()
    local job = helper.start_code(
      nil,
      "print(dist.run({ 'sh', '-c', 'sleep 1000 & sleep 1000' }, { timeout = '100ms' }).code)"
    )
    assert.equal("124\n", job:finish(2).stdout)
  end)
end)

describe("json", function()
  it("keeps every digit and every character, with sorted keys", function()
    local value = {
      z = { 1, 2.5, dist.json.null },
      a = '"é"\n\0',
      big = helper.integer "9007199254740993LL",
      none = dist.json.object(),
      list = {},
    }
    local text =
      [[{"a":"\"é\"\n\u0000","big":9007199254740993,"list":[],"none":{},"z":[1,2.5,null]}]]
    assert.equal(text, dist.json.encode(value))
    assert.equal(text, dist.json.encode(dist.json.decode("\239\187\191" .. text .. "\r\n")))
    assert.equal("0.1", dist.json.encode(0.1))
    assert.equal(0.1 + 0.2, dist.json.decode(dist.json.encode(0.1 + 0.2)))
  end)

  it("refuses what it cannot hold or read", function()
    local cycle = {}
    cycle[1] = cycle
    raises.misuse("JSON cannot hold NaN", dist.json.encode, { x = { 0 / 0 } })
    raises.misuse("JSON cannot hold a function", dist.json.encode, { print })
    raises.misuse("not UTF-8", dist.json.encode, "\255")
    raises.misuse("contains itself", dist.json.encode, cycle)
    raises.misuse("line 2, column", dist.json.decode, "[1,\n}")
  end)
end)

describe("time and ports", function()
  it("reads durations", function()
    local parse = require("distrun.util.duration").parse
    assert.same(
      { 0.25, 30, 300, 7200, 1.5, 0.001 },
      { parse "250ms", parse "30", parse "5M", parse "2 h", parse(1.5), (parse "1e-3s") }
    )
    for _, wrong in ipairs { "", "-1", "5 days", "1.2.3s", 0 / 0, true } do
      assert.is_nil((parse(wrong)))
    end
  end)

  it("sleeps for at least the time asked", function()
    local start = dist.now()
    dist.sleep "20ms"
    assert.is_true(dist.now() - start >= 0.02)
  end)

  it("finds a port that can be used", function()
    local server = uv.new_tcp()
    assert(server:bind("127.0.0.1", dist.free_port()))
    assert(server:listen(1, function() end))
    server:close()
  end)
end)

it("a long wait for a key of the store gets a notice", function()
  local run = helper.run_code(1, "dist.store:get 'typo'", "--notice=50ms", "--timeout=300ms")
  helper.expect(run, 1, "store:get has waited 50 ms for the key 'typo'  (command line):1")
end)
