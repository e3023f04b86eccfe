local dist = require "distrun"
local helper = require "support.helper"
local uv = require "luv"

local function kill_self(signal)
  return ("require('luv').kill(require('luv').os_getpid(), %q)"):format(signal)
end

describe("the exit status", function()
  it("is the failing rank's own, in 200 of 200 runs #unsanitized", function()
    local loop = 'for i in $(seq 200); do $0 -n 3 -e "$CODE" 2>/dev/null; echo $?; done'
    local env = { CODE = "if dist.rank() == 1 then os.exit(3) end dist.barrier()" }
    assert.equal(("3\n"):rep(200), helper.shell(loop, { env = env }).stdout)
  end)

  it("is 128 + the signal for a crash", function()
    local run = helper.run_code(
      3,
      "if dist.rank() == 2 then " .. kill_self "sigsegv" .. " end dist.barrier()"
    )
    helper.expect(run, 139, "job failed: rank 2 was killed by SIGSEGV")
  end)

  it("is 1 for a Lua error, whatever value is raised", function()
    for code, text in pairs {
      ["error 'boom'"] = "1: boom",
      ["error { why = 7 }"] = '{"why":7}',
      ["error()"] = "nil",
    } do
      helper.expect(helper.run_code(nil, code), 1, text)
      helper.expect(helper.run_code(2, code), 1, text)
    end
    helper.expect(
      helper.run_code(2, "local function f() return 1 + f() end f()"),
      1,
      "stack overflow"
    )
  end)

  it(
    "is 0 when a rank finishes early and another works for longer than the grace period",
    function()
      local run = helper.run_code(
        2,
        "if dist.rank() == 0 then dist.sleep(0.6) print 'done' end",
        "--grace",
        "100ms"
      )
      assert.equal("done\n", helper.expect(run, 0).stdout)
    end
  )

  it("still shows a death under --keep-going", function()
    local run = helper.run_code(
      2,
      "if dist.rank() == 1 then os.exit(5) end dist.sleep(0.5) print 'done'",
      "--keep-going"
    )
    assert.equal("done\n", helper.expect(run, 5).stdout)
  end)
end)

describe("the report", function()
  it("tells an error that every rank raises once", function()
    for _, code in ipairs { "dist.broadcast(dist.ones(1), { root = 9 })", "dist.zeros(2 ^ 42)" } do
      local run = helper.expect(helper.run_code(4, code), 1, "raised an error: (command line):1: ")
      assert.equal(
        1,
        helper.count(run.stderr, "root must be") + helper.count(run.stderr, "out of memory")
      )
    end
  end)

  it("leads with the rank that failed first, and its traceback", function()
    local run = helper.run_code(
      4,
      "local function load_data()\n error 'boom'\nend\nif dist.rank() == 2 then load_data() end\ndist.barrier()"
    )
    assert.matches(
      "^distrun: job failed: rank 2 raised an error: %(command line%):2: boom\n  stack traceback:",
      run.stderr
    )
    helper.expect(run, 1, "in function 'load_data'", "ranks 0-1,3  barrier()  (command line):5")
    assert.not_matches("[distrun]", run.stderr, 1, true)
  end)

  it("shows each side of a mismatch with its line", function()
    local run = helper.run_code(
      4,
      "local t = dist.ones(1024)\nif dist.rank() < 3 then dist.all_reduce(t)\nelse dist.broadcast(t) end"
    )
    assert.equal(
      "distrun: job failed: ranks disagree on call 1 of group world\n"
        .. "  ranks 0-2  all_reduce(1024 x f32, sum)  (command line):2\n"
        .. "  rank 3     broadcast(1024 x f32, root 0)  (command line):3   on "
        .. dist.hostname()
        .. ", pid N\n",
      (run.stderr:gsub("pid %d+", "pid N"))
    )
  end)

  it("names a rank that left with status 0, and the line that needed it", function()
    local run =
      helper.run_code(3, "if dist.rank() == 1 then return end\ndist.barrier()", "--timeout", "0")
    helper.expect(
      run,
      1,
      "needs rank 1, which has already finished",
      "ranks 0,2  barrier()  (command line):2"
    )
  end)

  it("puts a guard's own error before those that it causes", function()
    local run = helper.run_code(
      3,
      "local _, e = pcall(dist.run_on_rank0, function() error 'no data' end)\nif "
        .. "dist.rank() == 0 then dist.sleep(0.02) end error(e, 0)",
      "--keep-going"
    )
    helper.expect(
      run,
      1,
      "job failed: rank 0 raised an error: (command line):1: no data",
      "ranks 1-2  waited for the guard"
    )
  end)

  it("suggests checking memory after a SIGKILL from outside", function()
    local job = helper.start_code(
      3,
      "if dist.rank() == 1 then print(require('luv').os_getpid()) dist.sleep(100) end dist.barrier()"
    )
    uv.kill(tonumber(job:expect("%d+\n").stdout), "sigkill")
    helper.expect(job:finish(), 137, "job failed: rank 1 was killed by SIGKILL", "memory")
  end)
end)

describe("signals:", function()
  local SLEEPERS = "print 'ready' dist.sleep(100)"

  for signal, status in pairs { sigint = 130, sigterm = 143, sighup = 129 } do
    it(signal .. " ends a job, and a singleton, with " .. status, function()
      helper.expect(
        helper.start_code(3, SLEEPERS):expect("ready", 3):signal(signal):finish(),
        status,
        "job stopped"
      )
      helper.expect(
        helper.start_code(nil, SLEEPERS):expect("ready"):signal(signal):finish(),
        status
      )
    end)
  end

  it("a second SIGINT kills ranks that ignore the first", function()
    local job = helper.start_code(2, "dist.on_signal('INT', print) " .. SLEEPERS, "--grace", "1h")
    job:expect("ready", 2):signal("sigint"):expect("INT", 2)
    helper.expect(job:signal("sigint"):finish(), 130)
  end)

  it("ranks that ignore SIGTERM are killed after the grace period", function()
    local job = helper.start_code(
      2,
      "dist.on_signal('TERM', print) print 'ready' dist.sleep '1h'",
      "--grace",
      "100ms"
    )
    helper.expect(job:expect("ready", 2):signal("sigterm"):finish(), 143)
  end)

  it("a 3 s TERM handler finishes within a 5 s grace", function()
    local code = "dist.on_signal('TERM', function() dist.sleep(3) print 'saved' os.exit(0) end) "
      .. SLEEPERS
    local job =
      helper.start_code(2, code, "--grace", "5s"):expect("ready", 2):signal("sigterm"):finish()
    assert.equal(2, helper.count(helper.expect(job, 143).stdout, "saved"))
  end)

  it(
    "USR1 reaches each rank once, in a compiled loop, a wait or with no handler, and the job goes on",
    function()
      local job = helper.start_code(
        3,
        [[
      local seen = 0
      if dist.rank() == 0 then
        local function leave_loop() seen = seen + 1 error "out" end
        pcall(function() dist.on_signal("USR1", leave_loop) print "ready" while true do end end)
        dist.store:get "rank 1 has it"
      elseif dist.rank() == 1 then
        dist.on_signal("USR1", function() seen = seen + 1 dist.store:set("rank 1 has it", true) end)
      end
      if dist.rank() > 0 then print "ready" end
      dist.barrier()
      print("seen " .. seen)]]
      )
      job:expect("ready", 3):signal "sigusr1"
      assert.same(
        { "seen 0", "seen 1", "seen 1" },
        helper.sorted_lines(helper.expect(job:finish(), 0).stdout:gsub("ready\n", ""))
      )
    end
  )

  it("a handler may not use collectives, and its error ends the wait", function()
    local code = "dist.on_signal('USR1', function() dist.barrier() end) print 'ready' if "
      .. "dist.rank() == 1 then dist.barrier() else dist.on_signal('USR1') print 'deaf' dist.sleep(100) end"
    local job =
      helper.start_code(2, code):expect("ready", 2):expect("deaf"):signal("sigusr1"):finish()
    helper.expect(
      job,
      1,
      "rank 1 raised an error",
      "collectives cannot be used in a signal handler"
    )
  end)

  it("Ctrl-Z stops the whole job, and its timeouts with it", function()
    local code = "pcall(function() dist.on_signal('CONT', dist.rank() == 0 and error or "
      .. "nil) print 'ready' dist.sleep(dist.rank() == 0 and 100 or 0) end) dist.barrier()"
    local job = helper.start_code(2, code, "--timeout", "1"):expect("ready", 2):signal "sigtstp"
    job:wait_for(function()
      local stopped = 0
      for _, pid in ipairs(job:descendants()) do
        stopped = stopped
          + helper.count(helper.read("/proc/" .. pid .. "/status") or "", "State:%s*T")
      end
      return stopped == 3
    end, "distrun and its ranks to stop")
    dist.sleep(1.2)
    helper.expect(job:signal("sigcont"):finish(), 0)
  end)
end)

describe("nothing is left", function()
  local PARENTS = "os.execute 'sleep 100 & setsid sh -c \"sleep 100 & sleep 100\" &' print 'ready' "

  it("unless a shell leaves it, which these tests notice", function()
    local ok, err =
      pcall(helper.shell, "coproc sh -c 'echo; while :; do :; done'; read -u ${COPROC[0]}")
    assert.is_false(ok)
    assert.matches("left behind\nprocesses: sh %-c echo; while", err)
  end)

  it("2 s after SIGKILL of distrun, wherever it has moved", function()
    local job = helper.start_code(4, PARENTS .. "dist.sleep(100)"):expect("ready", 4)
    assert.is_true(#job:descendants() >= 2 + 4 * 3)
    job:signal("sigkill"):finish(2)
  end)

  it("after a job that succeeds or fails", function()
    helper.expect(helper.run_code(2, PARENTS), 0)
    helper.expect(helper.run_code(2, PARENTS .. "error 'boom'"), 1)
  end)

  it("of the ranks when the supervisor itself is killed", function()
    local job = helper.start_code(
      2,
      "dist.barrier() dist.only_on_rank(print)(require('luv').os_getppid()) dist.sleep(100)"
    )
    uv.kill(tonumber(job:expect("%d+\n").stdout), "sigkill")
    helper.expect(job:finish(2), 1, "the supervisor died")
  end)
end)

it("SIGTERM ends a job whose supervisor has been stopped", function()
  local job = helper.start_code(1, "print(require('luv').os_getppid()) dist.sleep(999)"):expect "\n"
  require("luv").kill(tonumber(job.stdout), "sigstop")
  helper.expect(job:signal("sigterm"):finish(), 143)
end)
