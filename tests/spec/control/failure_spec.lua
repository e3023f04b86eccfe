-- How collectives fail: mismatches, ranks that have ended, timeouts, deadlocks, and recovery.
local dist = require "distrun"
local helper = require "support.helper"
local nodes = require "support.nodes"
local raises = require "support.raises"

for _, layout in ipairs(nodes.LAYOUTS) do
  local on_ranks, it_on, run_code = layout.on_ranks, layout.it_on, layout.run_code

  describe(layout.name .. ", a mismatch", function()
  -- Each function is told whether this rank is the one whose call differs.
  -- stylua: ignore
  for name, call in pairs {
    count = function(odd) dist.all_reduce(dist.ones(odd and 409598 or 409600)) end,
    emptiness = function(odd) dist.all_gather(dist.ones(odd and 0 or 1)) end,
    dtype = function(odd) dist.all_reduce(dist.ones(4, { dtype = odd and "i32" or "f32" })) end,
    op = function(odd) dist.all_reduce(1, { op = odd and "max" or "sum" }) end,
    root = function(odd) dist.broadcast(dist.ones(1e5), { root = odd and 1 or 0 }) end,
    call = function(odd) dist[odd and "broadcast" or "all_reduce"](dist.ones(4), { async = true }):wait() end,
    object = function(odd) dist[odd and "broadcast_object" or "all_gather_object"](1) end,
    guard = function(odd) (odd and dist.barrier or dist.run_on_rank0)(not odd and os.time or nil) end,
    counts = function(odd) dist.all_gather(dist.ones(odd and 2 or 1), { counts = { 1, 1, odd and 2 or 1 } }) end,
  } do
    it("of the " .. name .. " blames the odd rank on every member, until they reset", function()
      local node_size = layout == nodes.LAYOUTS[1] and 3 or 1
      local messages = on_ranks(3, function()
        local failure = raises.failure("mismatch", { 2 }, call, dist.rank() == 2)
        assert.equal(failure.message, raises.failure("mismatch", { 2 }, dist.barrier).message)
        raises.failure("mismatch", { 2 }, dist.send, dist.ones(1), 0)
        assert.equal(node_size, dist.node():all_reduce(1))
        assert.equal(3, dist.new_group({ 0, 1, 2 }):all_reduce(1))
        dist.world():reset()
        assert.equal(3, dist.all_reduce(1))
        return "" .. failure
      end)
      assert.matches("^ranks disagree on call 1 of group world: ranks 0%-1 called .*; rank 2 called", messages[1])
      assert.same({ messages[1], messages[1] }, { messages[2], messages[3] })
    end)
  end

    it_on(4, "blames all on a tie, before any data is changed", function()
      local t = dist.ones(1e5)
      raises.failure(
        "mismatch",
        { 0, 1, 2, 3 },
        dist.all_reduce,
        t,
        { op = dist.rank() < 2 and "sum" or "prod" }
      )
      assert.equal(1e5, t:sum())
    end)

    it_on(3, "of splits reaches the members that it does not concern", function()
      local options =
        { send_counts = { 1, 1, 1 }, recv_counts = { 1, 1, dist.rank() == 1 and 2 or 1 } }
      local failure = raises.failure("mismatch", { 1, 2 }, dist.all_to_all, dist.ones(3), options)
      assert.truthy(failure:find "rank 2 sends 1 row to rank 1, which expects 2")
    end)

    it_on(2, "is found in an out that cannot hold a scatter's part", function()
      raises.failure(
        "mismatch",
        { 1 },
        dist.scatter,
        dist.ones(4),
        { out = dist.ones(2 + dist.rank()) }
      )
    end)

    it_on(3, "of a send concerns only that send", function()
      local call = ({ dist.send, dist.recv })[dist.rank() + 1]
      if call then
        local failure =
          raises.failure("mismatch", { 0, 1 }, call, dist.ones(1 + dist.rank()), 1 - dist.rank())
        assert.truthy(
          failure:find "rank 0 called send%(1 x f32, to 1%); rank 1 called recv%(2 x f32, from 0%)"
        )
        assert.equal(7, call(dist.full(1, 7 - dist.rank()), 1 - dist.rank()):item())
      end
      assert.equal(3, dist.all_reduce(1))
    end)
  end)

  describe(layout.name .. ", a rank that has gone", function()
    it_on(3, "fails the calls that need it, and no others", function()
      if dist.rank() ~= 1 then
        raises.failure("peer_exited", { 1 }, dist.recv, dist.ones(1), 1)
        raises.failure("peer_exited", { 1 }, dist.barrier)
        assert.equal(2, dist.new_group({ 0, 2 }):all_reduce(1))
      end
    end)

    for how, code in pairs {
      raised = "error 'boom'",
      exited = "os.exit(3)",
      ["was killed in a call"] = "dist.all_reduce(dist.ones(1e6), { async = true }) "
        .. "require('luv').kill(require('luv').os_getpid(), 'sigkill')",
    } do
      it("and " .. how .. " is peer_failed, and the survivors can shrink", function()
        local run = run_code(
          4,
          "if dist.rank() == 2 then "
            .. code
            .. [[ end
        local ok, failure
        repeat ok, failure = pcall(dist.all_reduce, dist.ones(1e6)) until not ok
        local group, lost = dist.world():shrink()
        print(failure.kind, failure.ranks[1], lost[1], #lost, group:all_reduce(dist.rank()))]],
          "--keep-going"
        )
        assert.equal(("peer_failed\t2\t2\t1\t4\n"):rep(3), run.stdout)
      end)
    end

    it_on(3, "fails a sendrecv through either half, while the other is still waiting", function()
      if dist.rank() == 0 then
        raises.failure("peer_exited", { 2 }, dist.sendrecv, dist.ones(1), 1, dist.ones(1), 2)
        dist.store:set("through", true)
      elseif dist.rank() == 1 then
        dist.store:get "through"
      end
    end)

    it_on(4, "is named to all whose sendrecv is given up for it, down a chain", function()
      local rank, t, u = dist.rank(), dist.ones(1), dist.ones(1)
      if rank == 1 or rank == 2 then
        dist.store:get("through" .. rank - 1)
      end
      if rank < 2 then
        local from = rank == 0 and 3 or 0
        local failure = raises.failure("peer_exited", { 3 }, dist.sendrecv, t, rank + 1, u, from)
        assert.equal(rank == 1, failure:find "was given up by rank 0" ~= nil, failure.message)
      elseif rank == 2 then
        assert.equal(
          "recv(1 x f32, from 1) in group world was given up by rank 1, where the other half of a "
            .. "sendrecv needs rank 3, which has already finished",
          raises.failure("peer_exited", { 3 }, dist.recv, t, 1).message
        )
      end
      dist.store:set("through" .. rank, true)
      if rank < 3 then
        dist.store:get "through2"
      end
    end)

    it("is seen at once even if it has forked", function()
      local code = "local ffi = require 'ffi' ffi.cdef 'int fork(void); int pause(void);' "
        .. "if dist.rank() == 1 then if ffi.C.fork() == 0 then ffi.C.pause() end os.exit(4) end dist.barrier()"
      helper.expect(run_code(2, code, "--timeout", "0"), 4, "rank 1 exited with status 4")
    end)

    it_on(2, "from a group is reported to those who wait in it", function()
      local group = dist.new_group { 0, 1 }
      group:barrier()
      if dist.rank() == 1 then
        group:free()
      else
        assert.truthy(
          raises.failure("peer_exited", { 1 }, group.barrier, group):find "has freed the group"
        )
      end
      dist.barrier()
    end)

    it_on(2, "is not what the collection of a group looks like", function()
      local held = setmetatable({}, { __mode = "v" })
      local group = dist.new_group { 0, 1 }
      group:barrier()
      if dist.rank() == 1 then
        held[1], group = group, nil
        collectgarbage()
        assert.is_nil(held[1])
      end
      dist.barrier()
      if group then
        raises.failure("timeout", { 1 }, group.barrier, group, { timeout = 0.05 })
      end
      dist.barrier()
    end)

    it("is the cause, and not a rank that cleans up after it", function()
      local code = [[
      local group = dist.new_group { 0, 1 }
      if not group then return end
      group:barrier()
      if dist.rank() == 0 then group:barrier() end
      local _, failure = pcall(dist.recv, dist.ones(1), 2)
      group:free()
      pcall(dist.recv, dist.ones(1), 0) -- until rank 0 has failed
      error(failure)]]
      helper.expect(
        run_code(3, code, "--keep-going"),
        1,
        "job failed: recv(1 x f32, from 2) in group world needs rank 2"
      )
    end)
  end)

  describe(layout.name .. ", a timeout", function()
    it_on(2, "names the late ranks, which then get the same error", function()
      dist.barrier()
      if dist.rank() == 1 then
        dist.store:get "gave up"
      end
      local failure = raises.failure(
        "timeout",
        { 1 },
        dist.barrier,
        { timeout = dist.rank() == 0 and "300ms" or 60 }
      )
      assert.equal(
        "barrier(), call 2 of group world, timed out after 300 ms waiting for rank 1",
        failure.message
      )
      dist.store:set("gave up", true)
      dist.world():reset()
      dist.barrier()
    end)

    it("comes from --timeout by default", function()
      local run = run_code(2, "dist.sleep(dist.rank() * 100) dist.barrier()", "--timeout", "0.1")
      helper.expect(run, 1, "timed out after 100 ms waiting for rank 1")
    end)

    it_on(2, "of a send fails its late receive, and not the next", function()
      if dist.rank() == 0 then
        raises.failure("timeout", { 1 }, dist.send, dist.full(1e4, 1), 1, { timeout = 0.05 })
        dist.store:set("gave up", true)
        dist.send(dist.full(1e4, 2), 1)
      else
        dist.store:get "gave up"
        raises.failure("timeout", { 1 }, dist.recv, dist.empty(1e4), 0)
        assert.equal(2, dist.recv(dist.empty(1e4), 0):min())
      end
    end)
  end)

  describe(layout.name .. ", a deadlock", function()
    it("of sends, or across groups, names the ranks in the cycle", function()
      on_ranks(3, function()
        local me = dist.rank()
        raises.failure("deadlock", { 0, 1, 2 }, dist.send, dist.ones(1), (me + 1) % 3)
        dist.world():reset()
        local pair = me < 2 and dist.new_group { 0, 1 }
        raises.failure("deadlock", { 0, 1 }, dist.world().barrier, me == 0 and pair or dist.world())
      end, { timeout = 0 })
    end)

    it("is proven while its ranks test their links, and so before a short timeout", function()
      local code = "dist.barrier() dist.recv(dist.ones(1), 1 - dist.rank(), { timeout = 2.5 })"
      helper.expect(run_code(2, code), 1, "deadlock: ranks 0-1 wait for each other")
    end)

    it("is found in a singleton", function()
      helper.expect(
        helper.run_code(nil, "dist.recv(dist.ones(1), 0)"),
        1,
        "deadlock: rank 0 waits for itself"
      )
    end)

    it_on(3, "is not claimed while a rank is only slow or stopped", function()
      local uv = require "luv"
      local pids, pair = dist.all_gather_object(uv.os_getpid()), dist.new_group { 0, 1 }
      -- Ranks 0 and 1 wait for each other, but rank 0 has work that would free rank 1 if it ran.
      if dist.rank() == 0 then
        pair:all_reduce(dist.ones(1e6), { async = true })
        dist.recv(dist.ones(1), 1)
      elseif dist.rank() == 1 then
        dist.store:get "stopped"
        pair:all_reduce(dist.ones(1e6))
        dist.send(dist.ones(1), 0)
      else
        dist.sleep(0.2)
        uv.kill(pids[1], "sigstop")
        dist.store:set("stopped", true)
        dist.sleep(1)
        uv.kill(pids[1], "sigcont")
      end
    end)
  end)

  it_on(4, layout.name .. ", a rank that stops in two exchanges causes no deadlock", function()
    local uv, rank, async = require "luv", dist.rank(), { async = true }
    local pid = dist.broadcast_object(uv.os_getpid())
    local first, second = dist.world(), dist.split(0, ({ 0, 1, 3, 2 })[rank + 1])
    second:barrier()
    if rank == 1 then
      dist.sleep(0.1) -- By then rank 0 has taken the first step of both exchanges.
      uv.kill(pid, "sigstop")
      dist.store:set("stopped", true)
    elseif rank > 1 then
      dist.store:get "stopped"
    end
    -- Rank 2 is stuck in the first group and rank 3 in the second, and each awaits the other group.
    local works = { first:barrier(async), second:barrier(async) }
    works[3], works[4] = first:barrier(async), second:barrier(async)
    if rank == 1 then
      dist.sleep(1)
      uv.kill(pid, "sigcont")
    end
    works[rank == 2 and 4 or 3]:wait()
  end)

  it_on(
    3,
    layout.name .. ", a call that a guard has held up has its whole timeout afterwards",
    function()
      local alone, t = dist.new_group { dist.rank() }, dist.ones(2e6)
      dist.barrier()
      dist.init { timeout = 0.5 }
      if dist.rank() == 2 then
        alone:run_on_rank0(dist.sleep, 0.7)
      end
      dist.all_reduce(t)
    end
  )

  describe(layout.name .. ", reset", function()
    it_on(2, "cancels pending work", function()
      local t = dist.ones(1)
      local work = dist.recv(t, 1 - dist.rank(), { async = true })
      dist.world():reset()
      raises.failure("interrupted", { dist.rank() }, work.wait, work)
      t:free()
      assert.equal(
        1 - dist.rank(),
        dist
          .sendrecv(dist.tensor(dist.rank()), 1 - dist.rank(), dist.ones {}, 1 - dist.rank())
          :item()
      )
    end)

    it_on(2, "lets go of failed work that nobody waits for", function()
      local t = dist.ones(1 + dist.rank())
      dist.all_reduce(t, { async = true })
      raises.failure("mismatch", { 0, 1 }, dist.barrier)
      dist.world():reset()
      t:free()
    end)

    it_on(2, "by some members fails the others' call in place of hanging it", function()
      dist.barrier()
      if dist.rank() == 1 then
        raises.failure("mismatch", { 0 }, dist.barrier)
      end
      dist.world():reset()
    end)
  end)

  describe(layout.name .. ", a send", function()
    for _, count in ipairs { 1, 1e5 } do
      it(
        "of " .. count .. " elements succeeds at both ends or at neither, when timeouts race",
        function()
          local outcomes = on_ranks(2, function()
            return require("stress_races").sends {
              seed = 1,
              rounds = count == 1 and 400 or 100,
              count = count,
            }
          end)
          assert.equal(outcomes[1], outcomes[2])
          assert.truthy(outcomes[1]:find "y" and outcomes[1]:find "n", outcomes[1])
        end
      )
    end

    it_on(2, "fails once for each poll of its receiver, and those take no memory", function()
      local uv = require "luv"
      local POLLS, t = 2000, dist.ones(1)
      local before = uv.resident_set_memory()
      for _ = 1, dist.rank() == 1 and POLLS or 0 do
        assert.is_false((pcall(dist.recv, t, 0, { timeout = 1e-6 })))
        collectgarbage "step"
      end
      dist.barrier()
      if not os.getenv "ASAN_OPTIONS" then
        assert.is_true(
          uv.resident_set_memory() - before < POLLS * 2048,
          "each poll has kept a page"
        )
      end
      for _ = 1, dist.rank() == 0 and POLLS or 0 do
        raises.failure("timeout", { 0 }, dist.send, t, 1)
      end
      assert.equal(
        7,
        (dist.rank() == 0 and dist.send or dist.recv)(t:fill(7 - dist.rank()), 1 - dist.rank()):item()
      )
    end)
  end)

  describe(layout.name .. ", a chain of waits", function()
    it("is followed to its end", function()
      local code = [[local rank = dist.rank() dist.barrier()
      if rank == 4 then dist.sleep(100) elseif rank < 2 then dist.new_group({ 0, 1, 2 }):barrier()
      else dist.recv(dist.ones(1), rank + 1, { timeout = 100 }) end]]
      helper.expect(run_code(5, code, "--timeout=2"), 1, "waiting for rank 2, held up by rank 4\n")
    end)

    it("ends at a rank that is stopped inside a guard", function()
      local code = [[local uv = require "luv" dist.barrier { timeout = 100 }
      dist.run_on_rank0(function() uv.kill(uv.os_getpid(), "sigstop") end)]]
      helper.expect(run_code(2, code, "--timeout=0.3"), 1, "waiting for rank 0\n")
    end)

    it_on(3, "has no timeout while the awaited rank runs a guard", function()
      dist.barrier()
      dist.init { timeout = 1 }
      dist.run_on_rank0(dist.sleep, 2.5)
    end)
  end)
end
