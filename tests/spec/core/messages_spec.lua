-- Tags, receives from any rank, cancelling, and waits for any of several, on one node and on several.
local dist = require "distrun"
local doubles = require "support.doubles"
local helper = require "support.helper"
local nodes = require "support.nodes"

for place, flags in pairs { ["one node"] = { "-n3" }, ["three nodes"] = nodes.on "a,b,c" } do
  local function run(code, ...)
    return helper.run(helper.join(flags, { ... }, { "-e", "local me = dist.rank() " .. code }))
  end

  describe("on " .. place, function()
    for seed = 1, 2 do
      it("random messages match the model, with seed " .. seed, function()
        local job = helper.run(helper.join(flags, { "tests/message_model.lua", seed, 60 }))
        local matched, cancelled = helper.expect(job, 0).stdout:match "(%d+) matched, (%d+)"
        assert.is_true(tonumber(matched) > 20 and tonumber(cancelled) > 20)
      end)
    end

    it("tags match independently, and a receive from any rank names its sender", function()
      local job = run [[
        if me > 0 then
          local later = dist.send_object("late" .. me, 0, { tag = 5, async = true })
          dist.send(dist.full(9000, me), 0, { tag = 6 })
          return later:wait()
        end
        for _ = 1, 2 do
          local t, sender = dist.recv(dist.zeros(9000), dist.ANY, { tag = 6 })
          assert(t:mean() == sender)
        end
        print(dist.recv_object(2, { tag = 5 }), dist.recv_object(dist.ANY, { tag = 5 }))]]
      assert.equal("late2\tlate1\t1\n", helper.expect(job, 0).stdout)
    end)

    it("a receive from any rank is in a deadlock only once all its senders are", function()
      local job = run [[
        if me == 0 then print(dist.recv_object(dist.ANY)) dist.recv_object(dist.ANY) end
        if me == 2 then dist.sleep(1) dist.send_object("in time", 0) end
        dist.recv_object(0, { tag = 1 })]]
      helper.expect(
        job,
        1,
        "deadlock: ranks 0-2 wait for each other",
        "recv_object(from any rank)",
        "from 0, tag 1"
      )
      assert.equal("in time\t2\n", job.stdout)
    end)

    it("so is a wait for any of several works", function()
      local job = run [[
        if me > 0 then dist.sleep(me - 1) if me == 2 then dist.send_object(1, 0) end return dist.barrier() end
        local function post(from) return dist.recv_object(from, { async = true }) end
        local works = { post(1), post(2) }
        print((select(2, dist.wait_any(works))))
        dist.wait_any({ works[1], post(2) }):wait()]]
      helper.expect(job, 1, "deadlock: ranks 0-2 wait for each other")
      assert.equal("2\n", job.stdout)
    end)

    it("a cycle is proven beside a receive from any rank that may still be served", function()
      local job = run "if me == 0 then dist.recv_object(dist.ANY) else dist.recv_object(3 - me) end"
      helper.expect(job, 1, "deadlock: ranks 1-2 wait for each other")
    end)

    it("a receive from any rank fails when no sender is left", function()
      local job = run "if me == 0 then dist.recv_object(dist.ANY) end"
      helper.expect(job, 1, "needs ranks 1-2, which have already finished")
    end)

    it("polling leaves no trace, and a send that has timed out is passed over", function()
      local job = run [[
        if me == 1 then assert(not pcall(dist.send_object, "stale", 0, { timeout = 0.01 })) end
        dist.barrier()
        for _ = 1, me == 0 and 200 or 0 do
          assert(select(2, pcall(dist.recv_object, dist.ANY, { timeout = 1e-5 })).kind == "timeout")
          assert(dist.recv_object(2, { async = true }):cancel())
        end
        dist.barrier()
        if me == 0 then print(dist.recv_object(2), dist.recv_object(dist.ANY)) else dist.send_object(me, 0) end]]
      assert.equal("2\t1\t1\n", helper.expect(job, 0).stdout)
    end)

    it("the store deletes, tests and compares", function()
      local job = run [[
        local store = dist.store
        for _ = 1, 20 do
          repeat
            local old = store:has "n" and store:get "n" or nil
          until store:compare_set("n", old, (old or 0) + 1)
        end
        dist.barrier()
        if me == 0 then print(store:get "n", store:delete "n", store:delete "n", store:has "n") end]]
      assert.equal("60\ttrue\tfalse\tfalse\n", helper.expect(job, 0).stdout)
    end)
  end)
end

for name, options in pairs { nccl = {}, ["nccl with checks behind"] = { "--checks=behind" } } do
  it("random messages match the model on " .. name, function()
    local arguments = helper.join(options, { "-n3", "tests/message_model.lua", 3, 15 })
    assert.matches(
      "%d%d matched",
      helper.expect(helper.run(arguments, { env = doubles.env(3) }), 0).stdout
    )
  end)
end

helper.it_on({ 1, 4 }, "numbers and objects take part in more calls", function()
  local me, size = dist.rank(), dist.world_size()
  assert.same(
    { (me + 1) * (me + 2) / 2, me, size },
    { dist.scan(me + 1), dist.exscan(1), dist.broadcast(me + 1, { root = size - 1 }) }
  )
  assert.equal(
    me == 0 and -32768 or me - 1,
    dist.exscan(dist.tensor(me, { dtype = "i16" }), { op = "max" }):item()
  )
  local works = {
    dist.all_gather(me, { async = true }),
    dist.all_gather_object(me, { async = true }),
    dist.broadcast_object({ t = dist.ones(2) }, { async = true }),
    dist.gather_object(nil, { async = true }),
    dist.scatter_object({ unpack({ "a", "b", "c", "d" }, 1, size) }, { async = true }),
  }
  assert.same({ unpack({ 0, 1, 2, 3 }, 1, size) }, works[1]:wait())
  assert.same(works[1]:wait(), works[2]:wait())
  assert.equal(works[3]:wait().t, works[3]:wait().t)
  assert.equal(me == 0 and size or 0, #(works[4]:wait() or {}))
  assert.same({ string.char(97 + me), false }, { works[5]:wait(), works[5]:cancel() })
end)

helper.it_on(6, "a shift has no neighbour at the edge, unless it is periodic", function()
  local mesh, me = dist.mesh({ 2, 3 }, { "y", "x" }), dist.rank()
  local source, destination = mesh:shift("x", 1)
  assert.equal(
    me % 3 == 0 and -1 or me - 1,
    dist.sendrecv(dist.tensor(me), destination, dist.tensor(-1), source):item()
  )
  assert.same({ (me + 3) % 6, (me + 3) % 6 }, { mesh:shift("y", -1, { periodic = true }) })
  assert.is_nil(dist.recv_object(dist.NONE, { async = true }):wait())
end)

helper.it_on(2, "a cancelled collective fails for every member", function()
  if dist.rank() == 0 then
    assert.is_true(dist.barrier({ async = true }):cancel())
    dist.store:set("cancelled", true)
  end
  dist.store:get "cancelled"
  assert.matches("its work was cancelled", select(2, pcall(dist.barrier)).message)
  dist.reset()
end)

it("polling takes no memory", function()
  local job = helper.run_code(
    2,
    [[
    local function poll(count)
      for _ = 1, dist.rank() == 0 and count or 0 do
        local work = dist.recv_object(1, { async = true })
        assert(not pcall(dist.wait_any, { work }, { timeout = 1e-6 }) and work:cancel())
      end
      collectgarbage()
      return tonumber(io.open("/proc/self/status"):read("*a"):match "RssShmem:%s*(%d+)")
    end
    local before = poll(100)
    assert(poll(5000) - before < 200)
    dist.barrier()]]
  )
  helper.expect(job, 0)
end)

it("wait_any gives the first job that ends, or times out", function()
  local job = helper.run_code(
    nil,
    [[
    local slow, fast = dist.start { { name = "a", command = { "sleep", "60" } } }, dist.start { { name = "b", command = { "true" } } }
    local work = dist.recv_object(0, { async = true })
    print((select(2, dist.wait_any { slow, work, fast })), select(2, pcall(dist.wait_any, { slow }, { timeout = 0.01 })).kind)
    work:cancel()
    slow:stop()
    pcall(slow.wait, slow)]]
  )
  assert.equal("3\ttimeout\n", helper.expect(job, 0).stdout)
end)

it("an error in a luv callback is reported like any other", function()
  local job = helper.run_code(
    2,
    [[local uv = require "luv"
    uv.new_timer():start(1, 0, function() error { code = 7 } end)
    assert(select(2, pcall(uv.run)).code == 7)
    uv.new_timer():start(1, 0, function() dist.all_reduce(dist.ones(dist.rank() + 1)) end)
    uv.run()]]
  )
  helper.expect(job, 1, "ranks disagree", "(command line):4")
end)

helper.it_on(3, "a receive fails once its senders have freed the group", function()
  local group = dist.split(0)
  group:barrier()
  if dist.rank() > 0 then
    group:free()
  else
    for _, sender in ipairs { 1, dist.ANY } do
      assert.matches("freed the group", select(2, pcall(group.recv_object, group, sender)).message)
    end
  end
  dist.barrier()
end)
