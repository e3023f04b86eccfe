-- distrun top, on a real pseudo-terminal.
local helper = require "support.helper"
local nodes = require "support.nodes"
local terminal = require "support.terminal"
local top_view = require "distrun.report.top_view"

describe("top", function()
  it("shows the ranks by host, follows a restart, and ends with the job", function()
    local code = [[print "ready" io.flush()
      while dist.restart_count() == 0 do dist.barrier() dist.sleep(0.01) end
      dist.sleep(dist.rank() == 2 and 100 or 0) dist.barrier()]]
    local job = helper.start(nodes.on("a:2,b", "--max-restarts=1", "-e", code)):expect("ready", 3)
    terminal({ "top", job.pid }, function(screen)
      screen:shows(
        "3 ranks, restarts: 0.*\n%S+ +1 +%a+ +[1-9]%d+ +%d+%% +[%d.]+ MiB  barrier",
        true
      )
      local status =
        require("distrun").json.decode(helper.run({ "status", "--json", tostring(job.pid) }).stdout)
      require("luv").kill(status.ranks[1].pid, "sigkill")
      screen:shows("restarts: 1.* 0 +waiting .* 2 +awaited ", true)
      job:signal("sigterm"):finish()
      screen:shows("The job has ended.", true):ends_with(0)
    end)
  end)

  it("quits at q, and leaves the job alone", function()
    local job = helper.start({ "exec", "sh", "-c", "echo ready; exec sleep 100" }):expect "ready"
    terminal({ "top", job.pid }, function(screen)
      screen:shows("running", true):type("q"):ends_with(0)
    end)
    helper.expect(job:signal("sigterm"):finish(), 143)
  end)

  it("needs a terminal", function()
    helper.expect(helper.run { "top" }, 2, "top needs a terminal")
  end)

  it("folds 1,024 ranks into one screen, and sets the unusual ones apart", function()
    local function view(per_host)
      local statuses = {}
      for rank = 0, 1023 do
        local host = "n" .. math.floor(rank / per_host)
        statuses[rank + 1] =
          { rank = rank, host = host, state = "waiting", call = "\27barrier()", rss = 2 ^ 30 }
      end
      statuses[501].state, statuses[8].straggler_percent = "running", 30
      local lines = top_view.format("job", statuses, {}, { 500 }, { rows = 24, columns = 80 })
      return table.concat(lines, "\n", 3):gsub("\27%[1?m", ""):gsub(" +", " ")
    end
    assert.equal(
      "128 hosts 1022 ranks waiting 0 0% 1.0 GiB ?barrier()\n"
        .. "n0 7 straggler 0 0% 1.0 GiB ?barrier()\n"
        .. "n62 500 awaited 0 0% 1.0 GiB ?barrier()",
      (view(8))
    )
    assert.matches("\nn15 960%-1023 waiting", (view(64)))
  end)
end)
