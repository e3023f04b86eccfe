-- What a failed job says about each rank, as text and as JSON.
local dist = require "distrun"
local doubles = require "support.doubles"
local helper = require "support.helper"

local FFI = 'local ffi = require "ffi" ffi.cdef "unsigned sleep(unsigned); int raise(int);" '

local function run(text, ...)
  return helper.run_script(text, { "--report=report.json", ... })
end

for backend, env in pairs { shm = {}, nccl = doubles.env(3) } do
  describe("on " .. backend .. ", the report", function()
    -- Rank 2 runs the first on line 2, and the others the second on line 3.
    for name, case in pairs {
      call = { "dist.broadcast(t)", "dist.all_reduce(t)" },
      count = { "dist.all_reduce(dist.ones(7))", "dist.all_reduce(t)" },
      dtype = { "dist.all_reduce(t:to 'i32')", "dist.all_reduce(t)" },
      op = { "dist.all_reduce(t, { op = 'max' })", "dist.all_reduce(t)" },
      root = { "dist.broadcast(t, { root = 1 })", "dist.broadcast(t)" },
      splits = {
        "dist.all_gather(t, { counts = { 1, 1, 6 } })",
        "dist.all_gather(t, { counts = { 6, 6, 6 } })",
      },
      ["early exit"] = { "os.exit(0)", "dist.all_reduce(t)", "peer_exited" },
      ["exit status"] = { "os.exit(5)", "dist.all_reduce(t)", "exit", 5 },
      crash = { "require('ffi').cast('int *', 8)[0] = 1", "dist.all_reduce(t)", "signal", 139 },
      deadlock = { "dist.recv(t, 0)", "dist.all_reduce(t)", "deadlock", 1, { 0, 2 } },
    } do
      it("has the right ranks and lines after a wrong " .. name, function()
        local odd, usual, kind, status, culprits = unpack(case)
        local text =
          "local t = dist.all_reduce(dist.ones(6))\nif dist.rank() == 2 then %s\nelse %s end"
        local job =
          helper.run_script(text:format(odd, usual), { "-n", "3", "--report=report.json" }, env)
        helper.expect(job, status or 1)
        assert.same(
          { kind or "mismatch", culprits or { 2 } },
          { job.report.cause.kind, job.report.cause.ranks }
        )
        assert.matches(
          "\n  ranks 0%-1  [^\n]*  job.lua:3\n  rank 2 [^\n]*  job.lua:2   on ",
          job.stderr
        )
        assert.equal(1, helper.count(doubles.stderr_of(job), "distrun: "))
        for rank, line in ipairs { 3, 3, 2 } do
          assert.equal("job.lua:" .. line, job.report.ranks[rank].location)
        end
      end)
    end
  end)
end

describe("the report shows the traceback of a rank that is", function()
  for name, case in pairs {
    ["in a compiled loop"] = { "local x = 0 while true do x = x + 1 end", "running" },
    ["in an empty loop"] = { "while true do end", "running" },
    ["in a loop of collectives"] = {
      "local g = dist.new_group { 1 } while true do g:barrier() end",
      "[^\n]*",
    },
    ["in dist.sleep"] = { "dist.sleep(100)", "blocked in sleep%(%)" },
    ["asleep in C"] = { "ffi.C.sleep(100)", "blocked in sleep%(%)" },
    ["waiting for a program"] = { "os.execute 'sleep 100'", "blocked in execute%(%)" },
    ["waiting for the store"] = {
      "dist.store:get('never', { timeout = 100 })",
      "blocked in get%(%)",
    },
    ["stopped"] = { "ffi.C.raise(19)", "stopped by a signal in raise%(%)" },
  } do
    it(name, function()
      local text = FFI
        .. "dist.barrier()\nlocal function work()\n%s print 'went on'\nend\n"
        .. "if dist.rank() == 1 then dist.store:set('late', true) work() end\n"
        .. "dist.store:get 'late' dist.barrier { timeout = 0.2 }"
      local job = helper.expect(run(text:format(case[1]), "-n", "2"), 1, "waiting for rank 1\n")
      local traceback =
        "stack traceback:\n +job.lua:3: in function 'work'\n +job.lua:5: in main chunk"
      assert.matches(
        "rank 1  " .. case[2] .. "  job.lua:3   on [^\n]*\n +" .. traceback,
        job.stderr
      )
      assert.matches(traceback, job.report.ranks[2].traceback)
      assert.equal("", job.stdout)
    end)
  end
end)

describe("the report", function()
  it("gives the last call of a rank that was killed, with its line", function()
    local text = FFI
      .. "dist.barrier()\ndist.all_reduce(1)\nif dist.rank() == 1 then ffi.C.raise(9) end dist.barrier()"
    helper.expect(
      run(text, "-n", "2"),
      137,
      "killed by SIGKILL after all_reduce(1 x f64, sum)  job.lua:2"
    )
  end)

  it("falls back on the last call of a compiled loop without line checks", function()
    local text =
      "dist.barrier()\nif dist.rank() == 0 then dist.sleep(0.1) error 'mine' end\nwhile true do end"
    local job = helper.run_script(text, { "-n", "2" }, { DISTRUN_LINE_CHECKS = 0 })
    helper.expect(job, 1, "rank 1  running after barrier()  job.lua:1\n")
  end)

  it("folds busy ranks with their traceback", function()
    local text = "dist.barrier() if dist.rank() == 0 then error 'mine' end\nwhile true do end"
    local job = helper.expect(run(text, "-n", "4"), 1, "  ranks 1-3  running  job.lua:2\n")
    assert.equal(1, helper.count(job.stderr, "job.lua:2: in main chunk"))
  end)

  it("blames the rank at the end of a chain of waits", function()
    local text = [[local rank, t = dist.rank(), dist.ones(1) dist.barrier()
      if rank == 2 then dist.sleep(100) end
      dist.recv(t, rank + 1, { timeout = rank == 0 and 0.5 or 100 })]]
    local job = helper.expect(run(text, "-n", "3"), 1, "waiting for rank 1, held up by rank 2\n")
    assert.same({ 2 }, job.report.cause.ranks)
  end)

  it("follows that chain through a rank that has just timed out itself", function()
    local text = [[local rank, t = dist.rank(), dist.ones(1) dist.barrier()
      if rank == 0 then dist.recv(t, 1, { timeout = 2 }) end
      if rank == 1 then pcall(dist.recv, t, 2, { timeout = 1.8 }) end
      dist.sleep(100)]]
    local job = helper.expect(run(text, "-n", "3"), 1, "waiting for rank 1, held up by rank 2\n")
    assert.same({ 2 }, job.report.cause.ranks)
  end)

  it("blames a rank that got over its own timeout long ago", function()
    local text = [[local rank, t = dist.rank(), dist.ones(1) dist.barrier()
      if rank == 0 then dist.recv(t, 1, { timeout = 2 }) end
      if rank == 1 then pcall(dist.recv, t, 2, { timeout = 0.1 }) end
      dist.sleep(100)]]
    local job = helper.expect(run(text, "-n", "3"), 1, "waiting for rank 1\n")
    assert.same({ 1 }, job.report.cause.ranks)
  end)

  it("blames the end of a chain whose waits all time out together", function()
    local text = [[local rank = dist.rank() dist.barrier()
      if rank == 15 then dist.sleep(100) end
      dist.recv(dist.ones(1), rank + 1, { timeout = 0.5 })]]
    assert.same({ 15 }, helper.expect(run(text, "-n", "16"), 1).report.cause.ranks)
  end)

  for kind, case in pairs {
    peer_exited = { "os.exit(0)", { 2 }, "sendrecv needs rank 2, which has already finished" },
    mismatch = { "pcall(dist.send, dist.ones(2), 0)", { 0, 2 }, "disagree on the other half" },
  } do
    it("has the " .. kind .. " for which a peer gave up a sendrecv", function()
      local text = [[local rank, t = dist.rank(), dist.ones(1) dist.barrier()
        if rank == 0 then
          pcall(dist.sendrecv, t, 1, dist.ones(1), 2)
          dist.store:set("through", true)
        end
        if rank == 1 then dist.store:get "through" dist.recv(t, 0) end
        if rank == 2 then %s end
        dist.sleep(100)]]
      local job = run(text:format(case[1]), "-n", "3")
      local cause = helper.expect(job, 1, "was given up by rank 0", case[3]).report.cause
      assert.same({ kind, case[2] }, { cause.kind, cause.ranks })
    end)
  end

  it("comes under --keep-going once only late ranks are left", function()
    local text = "if dist.rank() == 1 then dist.sleep(1000) end dist.barrier()"
    helper.expect(run(text, "-n", "3", "--keep-going", "--timeout=200ms"), 1, "timed out", "rank 1")
  end)

  it("leaves a script's own hook and profiler working", function()
    local text = [[
      local profile, lines = require "jit.profile", 0
      profile.start("", function() end) profile.stop()
      local function hook() lines = lines + 1 end
      debug.sethook(hook, "l")
      local uv = require "luv"
      if dist.rank() == 0 then dist.run { "sleep", "0.4" } end
      dist.barrier()
      assert(debug.gethook() == hook)]]
    helper.expect(run(text, "-n", "2", "--notice=1ms"), 0, "still waiting")
  end)
end)

describe("--report", function()
  it("describes a job that succeeds", function()
    local report = helper.expect(run("dist.barrier()", "-n", "2"), 0).report
    assert.same(
      { 1, true, 0, 0, dist.json.null },
      { report.version, report.ok, report.exit_code, report.restarts, report.cause }
    )
    local last = report.ranks[2]
    assert.same(
      { 1, dist.hostname(), 0, "barrier()", "job.lua:1" },
      { last.rank, last.host, last.exit_code, last.last_call, last.location }
    )
    assert.is_true(last.pid > 0 and last.signal == dist.json.null)
  end)

  it("keeps any error's text as text", function()
    local report = helper.expect(run([[error('"é\255\0\n\\', 0)]], "-n", "1"), 1).report
    assert.same({ "error", '"é?\0\n\\' }, { report.cause.kind, report.cause.message })
    assert.matches("job.lua:1: in main chunk", report.cause.traceback)
  end)

  it("keeps the script's frames when many of distrun's lie above and below them", function()
    local job = helper.run_script(
      'local function start() dist.spawn(print, { hosts = "unreachable,a" }) end start()',
      { "--ssh=" .. helper.root .. "/tests/doubles/ssh", "--iface=lo" }
    )
    assert.matches("job.lua:1: in function 'start'\n +job.lua:1: in main chunk", job.stderr)
  end)

  it("describes a singleton, which still runs by itself", function()
    local job = run "assert(not dist.launcher() and not os.getenv 'RANK') error 'boom'"
    assert.matches("^distrun: job.lua:1: boom\n", helper.expect(job, 1).stderr)
    assert.same({ false, 1 }, { job.report.ok, #job.report.ranks })
  end)

  it("has the ranks of a singleton's spawn", function()
    local job = run "dist.spawn(function() assert(dist.rank() ~= 2) end, { nprocs = 3 })"
    assert.equal(1, helper.count(helper.expect(job, 1, "job failed: rank 2").stderr, "distrun: "))
    assert.same({ { 2 }, 3 }, { job.report.cause.ranks, #job.report.ranks })
  end)

  it("describes programs", function()
    local run_program =
      helper.shell [["$0" --report /dev/stdout -n 2 exec sh -c 'exit $((RANK * 4))' | cat; exit $PIPESTATUS]]
    local report = dist.json.decode(helper.expect(run_program, 4).stdout)
    assert.same({ "exit", { 1 } }, { report.cause.kind, report.cause.ranks })
  end)

  it("starts nothing if it cannot be written, and fails a job whose disk fills", function()
    local job = helper.run_code(2, "print 'ran'", "--report=/no/such/report.json")
    assert.equal("", helper.expect(job, 2, "cannot write /no/such/report.json").stdout)
    helper.expect(
      helper.run_code(2, "", "--report=/dev/full"),
      1,
      "cannot write /dev/full: No space"
    )
  end)
end)

describe("the notice", function()
  it("says who is awaited and where, and the job goes on", function()
    local code = [[
      local go
      dist.on_signal("USR1", function() go = true end)
      dist.barrier()
      while dist.rank() == 2 and not go do end
      dist.barrier()]]
    local job = helper.start_code(3, code, "--notice=200ms")
    job:expect(
      "ranks 0%-1 have waited [^\n]* for rank 2\n[^\n]*:5\n  rank 2 +running  %(command line%):4",
      1,
      "stderr"
    )
    helper.expect(job:signal("sigusr1"):finish(), 0)
  end)

  it("tells of a stopped rank that nobody waits for", function()
    local job = helper.start { "-n", "1", "--notice=100ms", "exec", "sh", "-c", "kill -STOP $$" }
    helper.expect(job:expect("rank 0 is stopped", 1, "stderr"):signal("sigterm"):finish(), 143)
  end)

  it("does not cut a sleep in C short", function()
    local text = FFI
      .. "dist.barrier() assert(dist.rank() == 0 or ffi.C.sleep(2) == 0) dist.barrier()"
    helper.expect(
      run(text, "-n", "2", "--notice=300ms"),
      0,
      "rank 1  asleep after barrier()  job.lua:1"
    )
  end)
end)
