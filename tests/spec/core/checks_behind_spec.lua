-- `--checks behind` on Gloo: calls enter the library at once, and every failure is still named.
local dist = require "distrun"
local helper = require "support.helper"
local nodes = require "support.nodes"

local BEHIND = { "--checks", "behind", "--backend", "gloo" }

-- The first call of each kind connects, so only the later ones are unchecked.
local START = [[
  local rank, t = dist.rank(), dist.ones(50000)
  dist.all_reduce(t)
  dist.broadcast(t)
]]

local function run(layout, count, code, ...)
  return layout.run_code(count, START .. code, unpack(helper.join(BEHIND, { ... })))
end

local function without_places(report)
  return (report:gsub("pid %d+", "pid"))
end

for _, layout in ipairs(nodes.LAYOUTS) do
  describe("--checks behind, " .. layout.name, function()
    it("does not hold a call for the members that it does not need", function()
      local code = [[
        if rank == 3 then dist.store:get "done" end -- Rank 2 gets the data from rank 0.
        dist.broadcast(t:fill(rank + 5))
        if rank == 2 then dist.store:set("done", true) end
        assert(t:sum() == 5 * 50000)
      ]]
      helper.expect(run(layout, 4, code), 0)
    end)

    it("reports a mismatch as checks before do, and nothing can catch it", function()
      local call = "dist.all_reduce(dist.ones(rank == 1 and %d or %d))"
      for _, counts in ipairs { { 90000, 50000 }, { 1, 50000 }, { 1, 2 } } do
        local code = call:format(unpack(counts))
        local before = layout.run_code(3, START .. code, "--backend", "gloo")
        local behind =
          run(layout, 3, ("print(pcall(function() %s end))"):format(code), "--keep-going")
        helper.expect(behind, 1, "ranks disagree on call 3 of group world")
        assert.equal(without_places(before.stderr), without_places(behind.stderr))
        assert.equal("", behind.stdout)
      end
    end)

    it("saves nothing after a mismatch, even on a rank whose call has succeeded", function()
      helper.in_folder(function(folder)
        local code = [[
          dist.save("%s/good" .. rank, { t = t })
          dist.barrier()
          if rank == 3 then
            dist.store:get "done"
            t = dist.ones(60000)
          end
          dist.broadcast(t)
          dist.store:set("done", true)
          dist.save("%s/bad", { t = t })
        ]]
        helper.expect(run(layout, 4, code:format(folder, folder)), 1, "disagree on call 4")
        assert.equal("good0\ngood1\ngood2\ngood3\n", helper.shell("ls " .. folder).stdout)
      end)
    end)

    it("names a late rank, and goes on after a reset", function()
      local code = [[
        if rank == 1 then dist.store:get "timed out" end
        local ok, err = pcall(dist.all_reduce, t, { timeout = 0.2 })
        dist.store:set("timed out", true)
        assert(not ok and err.kind == "timeout" and #err.ranks == 1 and err.ranks[1] == 1, err)
        dist.reset()
        for _ = 1, 2 do assert(dist.all_reduce(t:fill(1)):sum() == 3 * 50000) end
      ]]
      helper.expect(run(layout, 3, code), 0)
    end)

    it("says who is awaited by a script that is inside the library, and times out", function()
      local code =
        "if rank == 1 then dist.store:get('never', { timeout = 0 }) end dist.all_reduce(t)"
      local job = run(layout, 2, code, "--timeout=1", "--notice=200ms")
      helper.expect(job, 1, "call 3 of group world, timed out after 1 s waiting for rank 1")
      assert.matches("has waited %d+ ms for rank 1\n +rank 0 +all_reduce[^\n]*:4\n", job.stderr)
    end)

    it("runs a signal's handler while a call waits in the library", function()
      local code = [[
        dist.on_signal("USR1", function() dist.store:set("handled", true) end)
        local pid = dist.broadcast_object(require("luv").os_getpid())
        if rank == 1 then
          dist.sleep(0.05)
          require("luv").kill(pid, "sigusr1")
          dist.store:get "handled"
        end
        dist.all_reduce(t)
      ]]
      helper.expect(run(layout, 2, code, "--timeout=10"), 0)
    end)

    it("names a rank that has left, and lets the survivors shrink", function()
      local code = [[
        if rank == 2 then os.exit(0) end
        local ok, err = pcall(dist.all_reduce, t)
        assert(not ok and err.kind == "peer_exited" and err.ranks[1] == 2, err)
        assert(dist.shrink():all_reduce(t:fill(1)):sum() == 2 * 50000)
      ]]
      helper.expect(run(layout, 3, code), 0)
    end)

    it("blames the rank that has left, and not those that have finished their part", function()
      local job = run(layout, 4, "if rank < 3 then dist.broadcast(t) end")
      helper.expect(job, 1, "needs rank 3, which has already finished")
    end)

    it(
      "names the rank that a save has waited for, but not in a handler or after async work",
      function()
        helper.in_folder(function(folder)
          local code = [[
          local function save(name) dist.save("%s/" .. name, { t = t }) end
          if rank == 3 then dist.store:get "saved" end
          dist.broadcast(t, { async = true }):wait()
          if rank == 0 then save "async" dist.store:set("saved", true) end
          if rank == 3 then dist.sleep(60) end
          dist.broadcast(t)
          if rank == 0 then
            dist.on_signal("USR1", function() save "handler" end)
            require("luv").kill(require("luv").os_getpid(), "sigusr1")
            dist.init { timeout = 0.2 }
            save "never"
          end
          dist.sleep(60)
        ]]
          local job = run(layout, 4, code:format(folder))
          helper.expect(job, 1, "call 4 of group world, timed out waiting for rank 3")
          assert.equal("async\nhandler\n", helper.shell("ls " .. folder).stdout)
        end)
      end
    )

    it("proves a deadlock that passes through a library", function()
      local code = "if rank == 1 then dist.recv(t, 0) else dist.all_reduce(t) end"
      helper.expect(run(layout, 2, code), 1, "deadlock")
    end)
  end)
end

describe("--checks behind", function()
  it("is an option of spawn, whose error has the mismatch", function()
    local ok, err = pcall(dist.spawn, function()
      pcall(dist.all_reduce, dist.ones(dist.rank() + 1))
    end, { nprocs = 2, backend = "gloo", checks = "behind" })
    assert.same({ false, "mismatch", { 0, 1 } }, { ok, err.kind, err.ranks })
  end)

  it("leaves a group that uses no library as it is", function()
    local code = "print(select(2, pcall(dist.all_reduce, dist.ones(dist.rank() + 1))).kind)"
    local job = helper.expect(helper.run_code(2, code, "--checks", "behind"), 0)
    assert.equal("mismatch\nmismatch\n", job.stdout)
  end)

  it("logs more calls than the log holds", function()
    local code = "for _ = 1, 20000 do dist.barrier() end dist.all_reduce(rank, { op = 'max' })"
    local job = run(nodes.LAYOUTS[1], 2, code .. "dist.all_gather(dist.ones(rank + 1))")
    helper.expect(job, 1, "disagree on call 20004 ")
  end)
end)
