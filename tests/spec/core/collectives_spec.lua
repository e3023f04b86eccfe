-- What the conformance suite leaves out: shapes, numbers, objects, groups, async work and misuse.
local dist = require "distrun"
local helper = require "support.helper"
local raises = require "support.raises"

local on_ranks = helper.on_ranks

describe("collectives", function()
  helper.it_on(2, "join and cut along dimension 1", function()
    local me = dist.rank()
    local t = dist.full({ 2, 3 }, me)
    assert.same({ 4, 3 }, dist.all_gather(t).shape)
    assert.same({ 0, 1 }, dist.all_gather(dist.tensor(me)):tolist())
    assert.same({ { 1, 1, 1 } }, dist.reduce_scatter(t):tolist())
    assert.equal(me == 0, dist.gather(t, { root = 1 }) == nil)
    local part = dist.scatter(me == 1 and t:to "i8" or nil, { root = 1 })
    assert.same({ { 1, 3 }, "i8" }, { part.shape, part.dtype })
    local received, counts = dist.all_to_all(t, { send_counts = { 2 * me, 2 - 2 * me } })
    assert.same({ { 2, 3 }, { 2 * me, 2 - 2 * me } }, { received.shape, counts })
    assert.same({ 1, 1 }, select(2, dist.all_to_all(t, { async = true }):wait()))
  end)

  helper.it_on(3, "reduce a number as f64", function()
    assert.equal(0.1 + 0.1 + 0.1, dist.all_reduce(0.1))
    assert.equal(1, dist.all_reduce(dist.rank(), { op = "avg", async = true }):wait())
    assert.equal(
      dist.rank() == 1 and 2 or dist.rank(),
      dist.reduce(dist.rank(), { op = "max", root = 1 })
    )
  end)

  helper.it_on(3, "let a NaN lose in min and max, wherever it is", function()
    for _, dtype in ipairs { "f32", "f64", "f16", "bf16" } do
      for holder = 0, 2 do
        local t = dist.full(301, dist.rank() == holder and 0 / 0 or 5, { dtype = dtype })
        assert.equal(5 * 301, dist.all_reduce(t:clone(), { op = "min" }):sum())
        assert.equal(5 * 301, dist.all_reduce(t, { op = "max" }):sum())
      end
    end
  end)

  helper.it_on(5, "give the same bits for a buffer and for its halves", function()
    for _, count in ipairs { 6, 600, 6e4 } do
      local whole = dist.rand(count):mul(1000 ^ dist.rank())
      local halves = whole:clone()
      dist.all_reduce(halves:narrow(1, count / 2))
      dist.all_reduce(halves:narrow(count / 2 + 1, count / 2))
      assert.is_true(dist.all_reduce(whole):bytes() == halves:bytes())
    end
  end)

  helper.it_on(2, "copy an input that overlaps the output out of place", function()
    local t = dist.arange(1e5 + 1)
    local sum = dist.all_reduce(t:narrow(1, 1e5), { out = t:narrow(2, 1e5) })
    assert.is_true(sum:equal(dist.arange(1e5):mul(2)))
  end)

  helper.it_on(2, "work on more than 2^31 elements #unsanitized", function()
    local count = 2 ^ 31 + 5
    local t = dist.ones(count, { dtype = "u8" }):set(count, 7)
    dist.all_reduce(t)
    assert.same({ 2, 2, 14 }, { t:get(1), t:get(count - 1), t:get(count) })
  end)

  it("see a table's tensors in the same order on every rank", function()
    on_ranks(3, function()
      local keys = {}
      for key in pairs { b = 1, [10] = 1, a = 1, [-1.5] = 1, B = 1, [2] = false } do
        keys[#keys + 1] = key
      end
      assert.same({ -1.5, 2, 10, "B", "a", "b" }, keys)
    end)
    local t, seen = { a = 1, b = 2, c = 3 }, ""
    for key in pairs(t) do
      t.b, seen = nil, seen .. key
    end
    assert.equal("ac", seen)
  end)
end)

describe("objects", function()
  helper.it_on(3, "travel in every pattern", function()
    local me = dist.rank()
    local value = {
      1.5,
      "a\0b",
      [true] = { deep = { false } },
      big = require("ffi").new("uint64_t", 2 ^ 63),
      long = ("x"):rep(1e6),
    }
    assert.same(value, dist.broadcast_object(me == 2 and value or nil, { root = 2 }))
    assert.is_nil(dist.broadcast_object(nil))
    assert.same({ 0, false, 2 }, dist.all_gather_object(me ~= 1 and me or nil))
    assert.same(
      me == 1 and { "", "x", "xx" } or nil,
      dist.gather_object(("x"):rep(me), { root = 1 })
    )
    assert.same(
      ({ "a", {}, false })[me + 1],
      dist.scatter_object(me == 0 and { "a", {}, false } or nil)
    )
    if me == 2 then
      dist.send_object({ t = dist.ones({ 2, 1 }, { dtype = "bf16" }) }, 0)
    elseif me == 0 then
      local t = dist.recv_object(2).t
      assert.same({ "bf16", { { 1 }, { 1 } } }, { t.dtype, t:tolist() })
    end
  end)

  it("are refused by name when they are not plain data, or pass a limit", function()
    local deep, cycle = {}, {}
    for _ = 1, 99 do
      deep = { deep }
    end
    cycle.self = cycle
    assert.same(deep, dist.broadcast_object(deep))
    raises.misuse("nested over 100 deep", dist.broadcast_object, { deep })
    raises.misuse("value.self contains itself", dist.broadcast_object, cycle)
    raises.misuse("value.hooks[1] is a function", dist.all_gather_object, { hooks = { print } })
    raises.misuse("over the limit of 256 MiB", dist.broadcast_object, dist.empty(2 ^ 26 + 2 ^ 10))
  end)
end)

describe("groups", function()
  it("are made by their members alone", function()
    local results = on_ranks(4, function()
      local group = dist.rank() ~= 1 and dist.new_group { 3, 0 } or nil
      return group
        and {
          group:rank(),
          group:size(),
          group:ranks(),
          group:broadcast_object(dist.rank(), { root = 1 }),
        }
    end)
    assert.same({ { 0, 2, { 0, 3 }, 3 }, false, false, { 1, 2, { 0, 3 }, 3 } }, results)
  end)

  it("are split by color and ordered by key", function()
    local results = on_ranks(5, function()
      local group = dist.world():split(dist.rank() < 4 and dist.rank() % 2 or nil, -dist.rank())
      return group and group:all_gather(dist.tensor { dist.rank() }):tolist()
    end)
    assert.same({ { 2, 0 }, { 3, 1 }, { 2, 0 }, { 3, 1 }, false }, results)
  end)

  helper.it_on(2, "with the same members are apart", function()
    local groups = { dist.new_group { 0, 1 }, dist.new_group { 0, 1 }, dist.node(), dist.world() }
    local works = {}
    for step = 1, 4 do
      local index = dist.rank() == 0 and step or 5 - step
      works[index] = groups[index]:all_reduce(index, { async = true })
    end
    for index, work in ipairs(works) do
      assert.equal(2 * index, work:wait())
    end
  end)

  it("can be made and freed without end #unsanitized", function()
    -- The address space has room for only a few thousand groups at a time.
    local code = "for _ = 1, 3e4 do local g = dist.new_group {0, 1} "
      .. "g:sendrecv(dist.ones(1), 1 - g:rank(), dist.ones(1), 1 - g:rank()) g:barrier() g:free() end"
    helper.expect(
      helper.shell('ulimit -v 500000; $0 -n 2 -e "$CODE"', { env = { CODE = code } }),
      0
    )
  end)
end)

describe("async work", function()
  helper.it_on(2, "advances while the script does not call us", function()
    local t = dist.ones(1e6)
    if dist.rank() == 0 then
      local work = dist.all_reduce(t, { async = true })
      dist.store:get "rank 1 is through"
      assert.equal(t, work:wait())
      assert.is_true(work:done())
    else
      dist.all_reduce(t)
      dist.store:set("rank 1 is through", true)
    end
    assert.equal(2e6, t:sum())
  end)

  helper.it_on(3, "matches sends in order, whatever order they are posted in", function()
    local sends, receives = {}, {}
    for peer = 0, 2 do
      for number = 1, 3 do
        table.insert(sends, dist.send(dist.full(10 ^ number, dist.rank()), peer, { async = true }))
      end
    end
    for peer = 2, 0, -1 do
      for number = 1, 3 do
        receives[peer * 3 + number] = dist.recv(dist.empty(10 ^ number), peer, { async = true })
      end
    end
    for index, work in ipairs(receives) do
      assert.equal(math.floor((index - 1) / 3), work:wait():max())
      sends[index]:wait()
    end
  end)

  helper.it_on(2, "holds its tensors, and a send waits for its receive", function()
    local t = dist.ones(1)
    local work = dist.rank() == 0 and dist.send(t, 1, { async = true })
    dist.barrier()
    if work then
      assert.is_false(work:done())
      raises.misuse("pending work holds this tensor", t.free, t)
    end
    dist.barrier()
    t = work and work:wait() or dist.recv(t, 0)
    t:free()
  end)

  it("is finished for the peers' sake even if the script drops it and ends", function()
    local run = helper.run_code(
      2,
      [[
      if dist.rank() == 0 then dist.all_reduce(dist.ones(1e5), { async = true })
        collectgarbage() dist.store:set("gone", 1)
      else dist.store:get "gone" print(dist.all_reduce(dist.ones(1e5)):sum()) end]]
    )
    assert.equal("200000\n", helper.expect(run, 0).stdout)
    run = helper.run_code(2, "dist.recv(dist.ones(1), 1 - dist.rank(), { async = true })")
    helper.expect(run, 0, "warning: (command line):1: async work was never waited for")
  end)
end)

describe(
  "misuse of a collective blames the caller's line, and leaves the group healthy:",
  function()
    it("in every case", function()
      on_ranks(2, function()
        local t, freed = dist.ones(3), dist.new_group { 0, 1 }
        freed:free()
      -- stylua: ignore
      for text, case in pairs {
        ["all_reduce: unknown option 'root'; did you mean 'out'?"] = { dist.all_reduce, t, { root = 0 } },
        ["unknown op 'mean'; did you mean 'min'?"] = { dist.all_reduce, t, { op = "mean" } },
        ["options go in one trailing table, not 'sum'"] = { dist.all_reduce, t, "sum" },
        ["avg is not defined for i32"] = { dist.all_reduce, t:to "i32", { op = "avg" } },
        ["expected a tensor as the data, not a table"] = { dist.all_reduce, { 1, 2 } },
        ["expected a tensor as the data, not nil"] = { dist.broadcast },
        ["out is f32 of shape {2}, but the result is f32 of shape {3}"] =
          { dist.all_reduce, t, { out = dist.ones(2) } },
        ["timeout must be seconds, or a duration"] = { dist.barrier, { timeout = -1 } },
        ["async must be true or false"] = { dist.barrier, { async = 1 } },
        ["root must be a whole number from 0 to 1, not 2"] = { dist.broadcast, t, { root = 2 } },
        ["root must be a whole number from 0 to 1, not -1"] = { dist.gather_object, 1, { root = -1 } },
        ["the receiver must be a whole number from 0 to 1, not nil"] = { dist.send, t },
        ["3 rows do not divide equally among 2 ranks"] = { dist.reduce_scatter, t },
        ["counts must be a list with a count for each of the 2 ranks"] = { dist.all_gather, t, { counts = { 3 } } },
        ["counts gives this rank 2 rows, but its tensor has 3"] = { dist.all_gather, t, { counts = { 2, 2 } } },
        ["send_counts add up to 2, but the tensor has 3 rows"] = { dist.all_to_all, t, { send_counts = { 1, 1 } } },
        ["the root needs a list with a value for each"] = { dist.scatter_object, { 1 }, { root = dist.rank() } },
        ["a rank must be a whole number from 0 to 1, not 2"] = { dist.new_group, { 0, 2 } },
        ["rank 1 is listed twice"] = { dist.new_group, { 1, 1 } },
        ["barrier: group {0-1} has been freed"] = { freed.barrier, freed },
        ["use a colon"] = { dist.world().all_reduce, t },
        ["the world is freed with dist.destroy()"] = { freed.free, dist.world() },
      } do
        raises.misuse(text, unpack(case))
      end
        assert.equal(2, dist.all_reduce(1))
      end)
    end)
  end
)
