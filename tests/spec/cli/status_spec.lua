-- distrun ps and distrun status.
local dist = require "distrun"
local helper = require "support.helper"

local function json(...)
  return dist.json.decode(helper.expect(helper.run { ... }, 0).stdout)
end

local function listed(pid)
  for _, job in ipairs(json("ps", "--json")) do
    if job.pid == pid then
      return job
    end
  end
end

describe("a running job", function()
  local job, pid

  before_each(function()
    job = helper
      .start_code(
        4,
        [[
      local go
      dist.on_signal("USR1", function() go = true end)
      dist.barrier() print "up"
      if dist.rank() == 3 then return end
      while dist.rank() == 2 and not go do end
      dist.new_group { 0, 1, 2 }:barrier()]]
      )
      :expect("up", 4)
    pid = tostring(job.pid)
    job:wait_for(function()
      local ranks = json("status", pid, "--json").ranks
      return #ranks[1].waiting_for == 1
        and #ranks[2].waiting_for == 1
        and ranks[4].state == "finished"
    end, "the ranks to settle")
  end)

  after_each(function() -- being looked at has not harmed it
    assert.equal("", helper.expect(job:signal("sigusr1"):finish(), 0).stderr)
    assert.is_nil(listed(job.pid))
  end)

  it("is listed by ps", function()
    local entry = listed(job.pid)
    assert.same({ 4, 0, "-e" }, { entry.world_size, entry.restarts, entry.command })
    assert.matches(
      ("\n%s +%d +4 +0 +0:00:%%d%%d  %%-e\n"):format(entry.job:sub(1, 8), pid),
      helper.run({ "ps" }).stdout
    )
  end)

  it("shows where each rank is, by its id or its pid or among all", function()
    for _, name in ipairs { listed(job.pid).job:sub(1, 8), pid, false } do
      local text = helper.run({ "status", name or nil }).stdout
      assert.matches(
        "ranks 0%-1 have waited [^\n]* for rank 2\n  ranks 0%-1  barrier%(%)  %(command line%):6\n",
        text
      )
      assert.matches(
        "rank 2 +running  %(command line%):5 .*in main chunk\n  rank 3 +finished\n",
        text
      )
    end
  end)

  it("gives that as JSON", function()
    local ranks = json("status", "--json", pid).ranks
    assert.same(
      { "waiting", "barrier()", "(command line):6", { 2 } },
      { ranks[1].state, ranks[1].last_call, ranks[1].location, ranks[1].waiting_for }
    )
    assert.same({ "running", "(command line):5" }, { ranks[3].state, ranks[3].location })
  end)

  it("shows a stopped rank, and leaves it stopped", function()
    local uv, stopped = require "luv", json("status", "--json", pid).ranks[3].pid
    uv.kill(stopped, "sigstop")
    job:wait_for(function()
      return helper
        .run({ "status", pid }).stdout
        :find "rank 2 +stopped by a signal after barrier%(%)  %(command line%):3"
    end, "the stop to show")
    assert.matches("%) T ", helper.read("/proc/" .. stopped .. "/stat"))
    uv.kill(stopped, "sigcont")
  end)

  it("outlives visitors that leave early or talk nonsense", function()
    local name = require("distrun.job.supervisor_setup").socket_name(listed(job.pid).job, 0)
    local messages = {
      query_status = { is_final = true, is_brief = false },
      kill = { is_grace_over = false },
      stop = { signal = 9 },
      signal = { number = 9, rank = 1 },
      attach = { rank = 9 },
    }
    for kind, fields in pairs(messages) do
      local link = assert(require("distrun.native").connect_link(name))
      link:send(kind, fields)
      link:write "no frame starts like this"
      link:close()
    end
    assert.equal(4, #json("status", "--json", pid).ranks)
  end)
end)

describe("status", function()
  it("says when there is no such job", function()
    helper.expect(helper.run { "status", "nothing" }, 1, "no running job is called 'nothing'")
    helper.expect(helper.run { "status", "a", "b" }, 2, "status takes one job")
  end)

  it("shows the ranks of a spawn, and of a program", function()
    local spawning = helper.start_code(
      nil,
      "dist.spawn(function() print 'up' dist.sleep(100) end, { nprocs = 2 })",
      "--time-limit=1h"
    )
    local program = helper.start { "-n", "2", "exec", "sh", "-c", "echo up; sleep 100" }
    for _, job in ipairs { spawning, program } do
      local ranks = json("status", "--json", tostring(job:expect("up", 2).pid)).ranks
      assert.same({ 2, "running" }, { #ranks, ranks[2].state })
      job:signal("sigterm"):finish()
    end
  end)
end)
