-- The fast path through small collectives. A rank takes it only in a hot loop, because its first calls
-- in each tick of the supervisor look up their line on the full path.
local dist = require "distrun"
local helper = require "support.helper"
local native = require "distrun.native"
local raises = require "support.raises"

local function warm_up()
  for _ = 1, 2000 do
    dist.barrier()
  end
end

-- Makes `call` 1000 times in a singleton, and returns how many of those calls took the fast path.
-- The number is exact, since a singleton has no supervisor that asks for lines and no peer that is late.
local function count_fast_calls(call)
  local code = [[
    local native = require "distrun.native"
    local small, out, large = dist.ones(2), dist.empty(2), dist.ones(4096)
    dist.barrier() -- a group's first call attaches to its gate, on the full path
    for _ = 1, 1000 do %s end
    print(native.fast_path_calls())]]
  return tonumber(helper.expect(helper.run_code(nil, code:format(call)), 0).stdout)
end

describe("the fast path", function()
  for _, call in ipairs {
    "dist.barrier()",
    "dist.all_reduce(small)",
    "dist.all_reduce(small, { op = 'max', out = out })",
    "dist.world():all_reduce(small)",
    "dist.broadcast(small, { root = 0 })",
    "dist.all_gather(small, { out = out })",
    "dist.reduce_scatter(small, { out = out })",
    "dist.all_to_all(small, { out = out })",
  } do
    it("is taken by " .. call, function()
      assert.equal(1000, count_fast_calls(call))
    end)
  end

  for _, call in ipairs {
    "dist.all_reduce(large)",
    "dist.all_reduce(small, { async = true }):wait()",
    "dist.all_reduce(small, { timeout = 60 })",
  } do
    it("is not taken by " .. call, function()
      assert.equal(0, count_fast_calls(call))
    end)
  end
end)

describe("in a hot loop", function()
  helper.it_on({ 2, 3 }, "small blocking calls take the fast path", function()
    local t = dist.zeros(2)
    local before = native.fast_path_calls()
    for _ = 1, 20000 do
      dist.all_reduce(t)
    end
    -- A rank that has to sleep for a late peer changes to the full path, so the exact number depends
    -- on the machine's load. The last rank to arrive never has to sleep.
    assert.is_true(dist.all_reduce(native.fast_path_calls() - before) > 0)
  end)

  helper.it_on(2, "all_to_all returns the rows that each member has sent", function()
    local t, out = dist.ones(6), dist.empty(6)
    for _ = 1, 2000 do
      local _, counts = dist.all_to_all(t, { out = out })
      assert(#counts == 2 and counts[1] == 3 and counts[2] == 3)
    end
  end)

  helper.it_on(
    { 2, 3 },
    "small calls agree with a rank that takes the full path, or is late",
    function()
      local rank, size = dist.rank(), dist.world_size()
      local one, many, each = dist.empty(2), dist.empty { size, 2 }, dist.empty { size, 2 }
      for i = 1, 20000 do
        local timeout = rank == 1 and i % 7 < 3 and 60 or nil
        if i % 5000 == rank then
          dist.sleep(0.01)
        end
        assert(dist.all_reduce(one:fill(i + rank), { op = "min", timeout = timeout }):get(2) == i)
        assert(
          dist.broadcast(one:fill(i + rank), { root = i % size, timeout = timeout }):get(1)
            == i + i % size
        )
        assert(
          dist.all_gather(one:fill(i + rank), { out = many, timeout = timeout }):get(size, 2)
            == i + size - 1
        )
        assert(
          dist.reduce_scatter(many, { out = one, timeout = timeout }):get(1) == size * (i + rank)
        )
        local _, counts = dist.world():all_to_all(many, { out = each, timeout = timeout })
        assert(each:get(1, 1) == i + rank and #counts == size and counts[size] == 1)
        counts[size] = "mine"
      end
    end
  )

  helper.it_on(3, "a mismatch is found at its call", function()
    local t = dist.ones(2)
    warm_up()
    local failure = raises.failure(
      "mismatch",
      { 2 },
      dist.all_reduce,
      t,
      { op = dist.rank() == 2 and "max" or "sum" }
    )
    assert.matches("call 2001 of", failure.message)
    raises.failure("mismatch", { 2 }, dist.barrier)
    assert.same({ 1, 1 }, t:tolist())
  end)

  helper.it_on(2, "misuse is still refused", function()
    local t, freed, whole = dist.ones(2), dist.ones(2), dist.ones(3, { dtype = "i32" })
    freed:free()
    for text, case in pairs {
      ["did you mean 'out'"] = { dist.all_reduce, t, { op = "sum", ou = t } },
      ["did you mean 'sum'"] = { dist.all_reduce, t, { op = "sun" } },
      ["has been freed"] = { dist.all_reduce, freed },
      ["avg is not defined"] = { dist.all_reduce, whole, { op = "avg" } },
      ["out is i32"] = { dist.all_reduce, t, { out = whole } },
      ["expected a tensor as out"] = { dist.all_reduce, t, { out = false } },
      ["too many arguments"] = { dist.all_reduce, t, {}, 1 },
      ["root must be"] = { dist.broadcast, t, { root = 2 } },
      ["not 0.5"] = { dist.broadcast, t, { root = 0.5 } },
      ["do not divide equally"] = { dist.all_to_all, whole, { out = whole:clone() } },
      ["expected a group as self"] = { dist.world().barrier, t },
      ["options go in one trailing table"] = { dist.barrier, 1 },
    } do
      warm_up()
      raises.misuse(text, unpack(case))
    end
    dist.run_on_rank0(function()
      raises.misuse("guard", dist.barrier)
    end)
  end)

  it("a death ends the others' loop, with their line", function()
    local code =
      "for i = 1, math.huge do\ndist.barrier()\nif i == 1e5 and dist.rank() == 1 then os.exit(9) end end"
    helper.expect(helper.run_code(2, code), 9, "rank 0  barrier()  (command line):2")
  end)
end)
