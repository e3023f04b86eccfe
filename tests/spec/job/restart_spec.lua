-- Restarts and the time limit.
local dist = require "distrun"
local helper = require "support.helper"

local function run(text, ...)
  return helper.run_script(text, { "--report=report.json", ... })
end

describe("--max-restarts", function()
  local FAILS_TWICE = [[
    assert(dist.store:add("ranks", 1) <= dist.world_size())
    dist.barrier()
    assert(dist.restart_count() == 2 or dist.rank() < dist.world_size() - 1, "not yet")
    dist.barrier()
    print(dist.restart_count(), os.getenv "TORCHELASTIC_RESTART_COUNT", os.getenv "TORCHELASTIC_MAX_RESTARTS")]]

  it("starts all ranks afresh until they succeed", function()
    local job = helper.expect(
      run(FAILS_TWICE, "-n", "3", "--max-restarts=5"),
      0,
      "restart 2 of 5, since rank 2 raised"
    )
    assert.same(
      { ("2\t2\t5\n"):rep(3), 2, true },
      { job.stdout, job.report.restarts, job.report.ok }
    )
    assert.not_matches("job failed", job.stderr)
  end)

  it("ends with one report when they are used up", function()
    local job = helper.expect(
      run(FAILS_TWICE, "-n", "2", "--max-restarts=1"),
      1,
      "job failed after 1 restart: rank 1"
    )
    assert.equal(1, helper.count(job.stderr, "job failed"))
  end)

  it("restarts a singleton", function()
    assert.equal("2\tnil\tnil\n", helper.expect(run(FAILS_TWICE, "--max-restarts=2"), 0).stdout)
  end)

  it("restarts a singleton's spawn, and not the script as well", function()
    local job = run(
      "print 'script' dist.spawn(function() print(dist.restart_count()) dist.barrier() error 'no' end, { nprocs = 2 })",
      "--max-restarts=1"
    )
    assert.same(
      { "script\n0\n0\n1\n1\n", 1 },
      { helper.expect(job, 1).stdout, job.report.restarts }
    )
  end)

  it("is an option of spawn", function()
    local job = run [[print(dist.spawn(function()
        return assert(dist.restart_count() == 1) and "done"
      end, { nprocs = 1, max_restarts = 1 })[1])]]
    assert.equal("done\n", helper.expect(job, 0).stdout)
  end)

  it("restarts programs, with a log for each attempt", function()
    helper.in_folder(function(folder)
      local program = "echo $TORCHELASTIC_RESTART_COUNT; test $TORCHELASTIC_RESTART_COUNT = 1"
      helper.expect(
        helper.run { "--max-restarts=3", "--log-dir", folder, "exec", "sh", "-c", program },
        0
      )
      for attempt = 0, 1 do
        assert.equal(
          attempt .. "\n",
          helper.read(("%s/main/attempt-%d/rank-0.log"):format(folder, attempt))
        )
      end
    end)
  end)

  it("does not restart after a skip, a time limit, Ctrl-C or a missing program", function()
    assert.equal(
      0,
      helper.expect(run("os.exit(77)", "-n", "2", "--max-restarts=3"), 77).report.restarts
    )
    local limited = run("dist.sleep(100)", "-n", "2", "--max-restarts=3", "--time-limit=200ms")
    assert.equal(0, helper.expect(limited, 124).report.restarts)
    local job =
      helper.start_code(2, "print 'up' dist.sleep(100)", "--max-restarts=3"):expect("up", 2)
    assert.not_matches("restart", helper.expect(job:signal("sigint"):finish(), 130).stderr)
    assert.not_matches(
      "restart",
      helper.expect(helper.run { "--max-restarts=3", "exec", "/no/such" }, 127).stderr
    )
  end)
end)

describe("--time-limit", function()
  local BODY = "dist.barrier()\nwhile dist.rank() == 0 do end\ndist.barrier()"
  local ROWS = "job stopped: it reached its time limit of 1 s\n  rank 0 +running  job.lua:2\n"

  it("says where every rank is, and exits with 124", function()
    local job =
      helper.expect(run(BODY, "-n", "3", "--time-limit=1"), 124, "ranks 1-2  barrier()  job.lua:3")
    assert.matches(ROWS, job.stderr)
    assert.equal("time_limit", job.report.cause.kind)
  end)

  it("holds for a singleton", function()
    assert.matches(ROWS, helper.expect(run(BODY, "--time-limit=1"), 124).stderr)
  end)

  it("shows the ranks of a singleton's spawn, and no pcall escapes it", function()
    local text = "pcall(dist.spawn, function() " .. BODY .. " end, { nprocs = 2 }) dist.sleep(100)"
    local job = helper.expect(run(text, "--time-limit=1"), 124, "rank 1  barrier()  job.lua:3")
    assert.matches(ROWS, job.stderr)
    assert.equal(1, helper.count(job.stderr, "distrun: "))
  end)

  it("is an error of spawn", function()
    local _, failure =
      pcall(dist.spawn, dist.sleep, { args = { 100 }, nprocs = 1, time_limit = 0.2 })
    assert.same({ "time_limit", 124 }, { failure.kind, failure.exit_code })
  end)

  it("is the cause under --keep-going, even after a death", function()
    local job = run(
      "assert(dist.rank() == 0, 'first') dist.sleep(100)",
      "-n",
      "2",
      "--keep-going",
      "--time-limit=1"
    )
    helper.expect(job, 124, "time limit", "rank 1  raised an error: job.lua:1: first")
  end)

  it("spans the restarts", function()
    helper.expect(
      run("dist.sleep(0.2) error 'again'", "-n", "1", "--max-restarts=1000", "--time-limit=1"),
      124
    )
  end)

  it("lets handlers of SIGTERM run, and ends programs", function()
    local text = "dist.on_signal('TERM', function() print 'saved' os.exit(0) end) dist.sleep(100)"
    assert.equal("saved\n", helper.expect(run(text, "-n", "1", "--time-limit=1"), 124).stdout)
    helper.expect(helper.run { "-n", "2", "--time-limit=100ms", "exec", "sleep", "100" }, 124)
  end)

  it("does not touch a job that ends in time", function()
    assert.equal("", helper.expect(run("dist.barrier()", "-n", "2", "--time-limit=1h"), 0).stderr)
  end)
end)

describe("a singleton with a supervisor", function()
  local SPAWNS =
    "print 'script' for _ = 1, 2 do dist.spawn(function() print(dist.rank()) end, { nprocs = 2, show = 1 }) end"

  it("has its output logged, beside that of all its spawns", function()
    helper.in_folder(function(folder)
      local logs = folder .. "/main/attempt-0/"
      helper.expect(helper.run_code(nil, "print 'alone'", "--log-dir", folder), 0)
      assert.equal("alone\n", helper.read(logs .. "rank-0.log"))
      helper.expect(helper.run_code(nil, SPAWNS, "--log-dir", folder), 0)
      assert.same(
        { "script\n1\n1\n", "0\n0\n" },
        { helper.read(logs .. "script.log"), helper.read(logs .. "rank-0.log") }
      )
    end)
  end)

  it("gives one report on Ctrl-C, of its spawn", function()
    local code = "dist.spawn(function() print 'up'\nwhile true do end end, { nprocs = 2 })"
    local job =
      helper.start_code(nil, code, "--time-limit=1h"):expect("up", 2):signal("sigint"):finish()
    assert.equal(
      1,
      helper.count(
        helper.expect(job, 130, "received SIGINT", "ranks 0-1  running").stderr,
        "distrun: "
      )
    )
  end)

  it("takes its spawn along on Ctrl-Z, and on SIGKILL", function()
    local code =
      "dist.spawn(function() print(require('luv').os_getpid()) dist.sleep(100) end, { nprocs = 2 })"
    local job = helper.start_code(nil, code, "--time-limit=1h"):expect("%d+\n", 2):signal "sigtstp"
    job:wait_for(function()
      return helper.read("/proc/" .. job.stdout:match "%d+" .. "/stat"):find "%) T "
    end, "the rank to stop")
    job:signal("sigkill"):finish(2)
  end)
end)
