-- Tests the guards, which run a function on one rank while the other ranks wait.
local dist = require "distrun"
local helper = require "support.helper"
local raises = require "support.raises"

local on_ranks = helper.on_ranks

-- Adds 1 to a counter in the store. It pauses first, so that a rank that fails to wait would overtake.
local function slowly_count(key)
  dist.sleep(0.03)
  return dist.store:add(key, 1)
end

describe("run_on_rank0", function()
  helper.it_on(3, "runs once while the others wait, and gives its results there", function()
    local results = {
      dist.run_on_rank0("label", function(a, b)
        return slowly_count "runs", a, b
      end, nil, 3),
    }
    assert.same(dist.rank() == 0 and { 1, nil, 3 } or {}, results)
    assert.equal(1, dist.store:add("runs", 0))
  end)

  helper.it_on(
    3,
    "raises the original value there and guard elsewhere, with no need to reset",
    function()
      local original = { message = "no data" }
      if dist.rank() == 0 then
        assert.equal(original, select(2, pcall(dist.run_on_rank0, "download", error, original)))
      else
        local failure = raises.failure("guard", { 0 }, dist.run_on_rank0, "download", error)
        assert.equal("the guard 'download' failed on rank 0: no data", failure.message)
      end
      local _, err = pcall(dist.run_on_rank0, function()
        error "boom"
      end)
      assert.matches(
        dist.rank() == 0 and "boom$" or "^the guard at .*guard_spec.lua:%d+ failed",
        tostring(err)
      )
      assert.equal(3, dist.all_reduce(1))
    end
  )

  helper.it_on(
    3,
    "pauses the default timeout, also on ranks that wait for a waiting rank",
    function()
      dist.barrier()
      dist.init { timeout = 0.5 }
      if dist.rank() < 2 then
        dist.new_group({ 0, 1 }):run_on_rank0(dist.sleep, 1.2)
      end
      if dist.rank() > 0 then
        dist.new_group({ 1, 2 }):barrier()
      end
    end
  )

  helper.it_on(
    3,
    "refuses at once a call that needs the waiting ranks, and allows others",
    function()
      local apart = dist.new_group { 0, 2 }
      if dist.rank() == 2 then
        return apart:barrier()
      end
      dist.new_group({ 0, 1 }):run_on_rank0("setup", function()
        raises.misuse("inside the guard 'setup' needs rank 1", dist.barrier)
        raises.misuse("needs rank 1", dist.send_object, 1, 1)
        raises.misuse("needs rank 1", dist.run_on_rank0, os.exit, 9)
        apart:barrier()
      end)
    end
  )
end)

describe("run_or_wait_on_rank0", function()
  helper.it_on(3, "runs everywhere, and passes on only rank 0's error", function()
    assert.equal(
      dist.rank() == 0,
      dist.run_or_wait_on_rank0(function(is_rank0)
        dist.barrier()
        return is_rank0
      end)
    )
    local function fails_on(rank)
      local _, err = pcall(dist.run_or_wait_on_rank0, function()
        if dist.rank() == rank then
          error("boom", 0)
        end
      end)
      return err and (err.kind or err)
    end
    assert.equal(dist.rank() == 1 and "boom" or nil, fails_on(1))
    assert.equal(dist.rank() == 0 and "boom" or "guard", fails_on(0))
  end)
end)

describe("run_on_rank", function()
  helper.it_on(3, "runs between two barriers", function()
    if dist.rank() == 0 then
      slowly_count "before"
    end
    local seen = dist.run_on_rank(2, function()
      return dist.store:add("before", 0) + slowly_count "inside"
    end)
    assert.same({ dist.rank() == 2 and 2 or nil, 1 }, { seen, dist.store:add("inside", 0) })
  end)

  helper.it_on(2, "can leave out the barriers, or run on all", function()
    dist.run_on_rank(function()
      dist.store:get "rank 1 went on"
    end, { sync_before = false, sync_after = false })
    dist.store:set("rank 1 went on", true)
    assert.equal(tostring(dist.rank() == 1), dist.run_on_rank(1, tostring, { all = true }))
    raises.misuse(
      "unknown option 'sync_afer'; did you mean 'sync_after'?",
      dist.run_on_rank,
      print,
      { sync_afer = true }
    )
    raises.misuse("the rank must be a whole number from 0 to 1, not 2", dist.run_on_rank, 2, print)
    raises.misuse("the body must be a function", dist.run_on_rank, 1)
  end)
end)

describe("only_on_rank", function()
  it("wraps a function, and waits for nobody", function()
    assert.same(
      { false, 5, false },
      on_ranks(3, function()
        return dist.rank() > 0 and dist.only_on_rank(1, math.max)(2, 5)
      end)
    )
  end)
end)

describe("rank0_first", function()
  it("runs on rank 0 before the others, and not on them if that fails", function()
    local counts = on_ranks(3, function()
      local ok = pcall(dist.rank0_first, function()
        error(dist.store:add("attempts", 1))
      end)
      assert.same({ false, 1 }, { ok, dist.store:add("attempts", 0) })
      return dist.node():rank0_first("cache", slowly_count, "runs")
    end)
    assert.same({ 1, 5 }, { counts[1], counts[2] + counts[3] })
  end)
end)

describe("an error in a guard", function()
  it("keeps its traceback", function()
    local code = "local function inner() error 'deep' end dist.run_on_rank0(function() inner() end)"
    helper.expect(helper.run_code(2, code), 1, "in function 'inner'")
  end)
end)

describe("a guard whose body yields", function()
  for _, sync_after in ipairs { false, true } do
    it(
      "and is never resumed lets others time out, with sync_after " .. tostring(sync_after),
      function()
        local code = [[
        local yield = coroutine.yield
        coroutine.wrap(dist.run_on_rank)(0, function()
          dist.new_group({ 0 }):run_on_rank0(yield)
        end, { sync_after = %s })
        if dist.rank() == 0 then dist.sleep(1000) end
        dist.barrier()]]
        local run = helper.run_code(2, code:format(sync_after), "--timeout=300ms")
        helper.expect(run, 1, "timed out after 300 ms waiting for rank 0")
      end
    )
  end

  helper.it_on(2, "passes values both ways, and is a guard again when it is resumed", function()
    local step = coroutine.wrap(dist.run_on_rank0)
    local yielded = step(function()
      local given = coroutine.yield "out"
      raises.misuse("needs rank 1", dist.barrier)
      return given
    end)
    if dist.rank() == 0 then
      assert.same({ "out", "in" }, { yielded, step "in" })
    end
    assert.equal(2, dist.all_reduce(1))
  end)
end)
