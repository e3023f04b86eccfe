-- distrun test, with_comms and the skips.
local doubles = require "support.doubles"
local helper = require "support.helper"

local PRELUDE = 'local T = require "distrun.test" '

-- Runs spec/a_spec.lua, beside any further files. The run also gets its TAP results: `statuses`, like
-- "ok fail skip", and `tests`, with the text of each.
local function run(spec, arguments, options)
  local job
  options = options or {}
  helper.in_folder(function(folder)
    require("luv").fs_mkdir(folder .. "/spec", 448)
    helper.write(folder .. "/spec/a_spec.lua", PRELUDE .. spec)
    for name, text in pairs(options.files or {}) do
      helper.write(folder .. "/" .. name, text)
    end
    job = helper.run(
      { "test", options.output or "--output=TAP", unpack(arguments or {}) },
      { cwd = folder, env = options.env }
    )
  end)
  local statuses = {}
  job.tests = {}
  for line in job.stdout:gmatch "[^\n]+" do
    local status = line:find "^not ok" and "fail"
      or line:find "^ok %d+ %- # SKIP" and "skip"
      or line:match "^ok"
    statuses[#statuses + 1] = status
    job.tests[#statuses] = (job.tests[#statuses] or "") .. line:gsub("^# ", "") .. "\n"
  end
  job.statuses = table.concat(statuses, " ")
  return job
end

local function has(text, ...)
  for _, part in ipairs { ... } do
    assert.matches(part, text, 1, true)
  end
end

for mode, arguments in pairs { ["on fresh ranks"] = {}, ["on one world"] = { "-n", "3" } } do
  -- The body is on line 2, between two tests that pass.
  local function between(options, body)
    local passes =
      "it('passes', T.with_comms({ world_size = 3 }, function() assert.equal(3, dist.all_reduce(1)) end))"
    local spec =
      "%s it('odd', T.with_comms({ world_size = 3, %s }, function() local rank = dist.rank()\n%s\nend)) %s"
    return run(spec:format(passes, options, body, passes), arguments)
  end

  describe(mode .. ", a test #unsanitized", function()
    for name, case in pairs {
      ["an assertion on one rank"] = {
        "assert.same({ 1 }, { rank == 2 and 5 or 1 }) dist.barrier()",
        "spec/a_spec.lua:2: on rank 2 of 3: Expected",
        "[1] = 5",
        "ranks 0-1  barrier()  spec/a_spec.lua:2",
      },
      ["an assertion while the others sleep"] = {
        "assert.is_true(rank ~= 0) dist.sleep(1000)",
        "on rank 0 of 3",
      },
      ["an assertion after the others have passed"] = {
        "dist.barrier() if rank == 1 then dist.sleep(0.4) assert.equal(1, 2) end",
        "on rank 1 of 3",
      },
      ["an error"] = { "if rank == 1 then error { code = 7 } end", "on rank 1 of 3", "7" },
      ["a crash"] = {
        "if rank == 0 then require('ffi').cast('int *', 8)[0] = 1 end dist.barrier()",
        "rank 0 was killed by SIGSEGV",
      },
      ["an early exit"] = { "if rank == 0 then os.exit(0) end dist.barrier()", "needs rank 0" },
      ["a mismatch"] = {
        "dist.all_reduce(dist.ones(rank == 1 and 2 or 1))",
        "ranks disagree",
        "rank 1     all_reduce(2 x f32, sum)  spec/a_spec.lua:2",
      },
      ["a deadlock"] = { "dist.recv(dist.ones(1), (rank + 1) % 3)", "deadlock: ranks 0-2" },
      ["a mismatch in work that nobody waits for"] = {
        "dist.all_reduce(dist.ones(rank + 1), { async = true })",
        "ranks disagree",
      },
      ["a failure long after another rank's skip"] = {
        "if rank == 0 then T.skip() elseif rank == 1 then dist.recv(dist.ones(1), 0) end dist.sleep(0.6) assert.is_nil(1)",
        "on rank 2 of 3",
      },
      ["its finally"] = { "finally(function() assert(rank ~= 1, 'in finally') end)", "in finally" },
    } do
      it("fails alone on " .. name, function()
        local job = helper.expect(between("", case[1]), 1)
        assert.equal("ok fail ok", job.statuses, job.stdout)
        has(job.tests[2], unpack(case, 2))
        assert.not_matches("%[distrun%]", job.stdout)
      end)
    end

    it("fails at its timeout, with each rank's place", function()
      local job = between("timeout = 1", "while rank == 1 do end\ndist.barrier()")
      assert.equal("ok fail ok", job.statuses)
      has(
        job.tests[2],
        "timed out after 1 s",
        "ranks 0,2  barrier()  spec/a_spec.lua:3",
        "rank 1     running  spec/a_spec.lua:2"
      )
    end)

    for body, reason in pairs {
      ["pending 'not yet'"] = "not yet",
      ["if rank == 1 then T.skip 'mine' end dist.barrier()"] = "spec/a_spec.lua:2: mine",
      ["dist.run_on_rank0(function() T.known_issue 'slow' end)"] = "known issue: slow",
      ["T.requires_devices(2, 'cuda')"] = "needs 2 cuda devices, and has 0",
      ["T.requires_distributed() T.requires_world_size(4)"] = "needs a world of at least 4 ranks, and has 3",
      ["T.requires_backend 'shm' T.requires_backend 'nccl'"] = "needs backend nccl: device cuda",
      ["T.skip_on_unsupported({ 'x', 'no (fp8)' }, 'old card', function() error 'no (fp8) here' end)"] = "old card",
    } do
      it("is skipped by " .. body, function()
        local job = helper.expect(between("", body), 0)
        assert.equal("ok skip ok", job.statuses, job.stdout)
        has(job.tests[2], reason)
      end)
    end

    it("is not skipped for an error without a marker", function()
      local job =
        between("", "T.skip_on_unsupported('fp8', 'old card', function() error 'a bug' end)")
      assert.equal("ok fail ok", job.statuses)
    end)

    local KILL = "faults = { { rank = 1, call = 2, action = 'kill' } }, "
    for options, status in pairs {
      [KILL .. "expect = { kind = 'signal', ranks = { 1 } }"] = "ok",
      [KILL .. "expect = { kind = 'peer_failed', ranks = { 1 } }"] = "ok",
      [KILL .. "expect = { kind = 'peer_failed', ranks = { 2 } }"] = "fail",
      [KILL .. "expect = 'mismatch'"] = "fail",
      ["expect = 'mismatch'"] = "fail",
      ["timeout = 1, faults = 'rank=2,action=hang', expect = { kind = 'timeout', ranks = { 2 } }"] = "ok",
      ["faults = 'rank=2,action=corrupt', expect = { kind = 'error', ranks = { 2 } }"] = "ok",
      ["faults = { 'rank=0,call=1,action=corrupt', 'rank=1,call=2,action=kill' }, expect = 'signal'"] = "fail",
    } do
      it(("is %s with %s"):format(status, options), function()
        local job = between(options, "assert.equal(3, dist.all_reduce(1)) dist.barrier()")
        assert.equal("ok " .. status .. " ok", job.statuses, job.stdout)
      end)
    end

    it("is not excused by expect from another failure", function()
      local job = between(
        KILL .. "expect = 'peer_failed'",
        "assert.is_true(rank ~= 0) dist.barrier() dist.barrier()"
      )
      assert.equal("ok fail ok", job.statuses)
      has(job.tests[2], "on rank 0 of 3: Expected")
    end)

    it("fails if its ranks exit before its end", function()
      assert.equal("ok fail ok", between("", "os.exit(0)").statuses)
    end)

    it("only warns of async work that nobody matches", function()
      local job = between("", "if rank == 0 then dist.barrier { async = true } end")
      assert.equal("ok ok ok", helper.expect(job, 0, "never waited for").statuses)
    end)

    it("leaves the next one a healthy world after catching a failure", function()
      assert.equal(
        "ok ok ok",
        between("", "assert.has_error(function() dist.all_reduce(dist.ones(rank + 1)) end)").statuses
      )
    end)

    it("is seeded alike on every rank", function()
      local body =
        "local r = dist.rand(1):item() assert.equal(%d, dist.initial_seed()) assert.equal(r, dist.all_reduce(r, { op = 'max' }))"
      assert.equal("ok ok ok", between("", body:format(0)).statuses)
      assert.equal("ok ok ok", between("seed = 7", body:format(7)).statuses)
    end)
  end)

  describe(mode .. ", the suite #unsanitized", function()
    it("has what before_each set, the spec's own assertions, and modules beside it", function()
      local job = run(
        [[
        assert:register("assertion", "even", function(_, given) return given[1] % 2 == 0 end, "even.yes", "even.no")
        require("say"):set("even.yes", "Expected %s to be even")
        local scale, three = nil, require "three"
        before_each(function() scale, offset = 2, 1 end)
        it("a", T.with_comms(function()
          local counted = spy.new(function() end) counted()
          assert.spy(counted).was_called(1)
          assert.is_even(scale * three.value + offset + 1)
        end))
        it("b", T.with_comms(function() assert.is_even(offset) end))]],
        arguments,
        { files = { ["spec/three.lua"] = "return { value = 3 }" } }
      )
      assert.equal("ok fail", job.statuses, job.stdout)
      has(job.tests[2], "Expected (number) 1 to be even")
    end)

    it("follows filters, tags, .busted and --no-keep-going", function()
      local spec =
        "for _, name in ipairs { 'a #slow', 'b', 'c' } do it(name, T.with_comms(function() assert(name ~= 'b') end)) end"
      local function statuses(flag, files)
        return run(spec, { flag, unpack(arguments) }, { files = files }).statuses
      end
      assert.same(
        { "ok", "fail", "ok fail" },
        { statuses "--tags=slow", statuses "--filter=b", statuses "--no-keep-going" }
      )
      assert.equal(
        "fail ok",
        statuses(
          "-k",
          { [".busted"] = "return { default = { ['exclude-tags'] = 'slow', lua = 'false' } }" }
        )
      )
      assert.equal("ok ok", run(spec, { "--tags=slow", "--repeat=2", unpack(arguments) }).statuses)
      assert.equal(1, helper.count(statuses "--shuffle", "fail"))
    end)

    it("writes JUnit, in which messages stay text", function()
      local spec =
        [[it("a<b", T.with_comms(function() assert(dist.rank() == 0, "</failure>\1\255") end)) it("c", function() end)]]
      local xml = require("pl.xml").parse(
        helper.expect(run(spec, arguments, { output = "--output=junit" }), 1).stdout,
        false,
        true
      )
      assert.same({ "2", "1" }, { xml.attr.tests, xml.attr.failures })
      has(xml:get_elements_with_name("failure")[1]:get_text(), "</failure>??")
    end)

    it("names a syntax error or a missing path, and runs the rest", function()
      local job = run(
        "it('a', function() end)",
        { "spec", "nowhere", unpack(arguments) },
        { files = { ["spec/b_spec.lua"] = "it(" } }
      )
      assert.equal("fail fail ok", helper.expect(job, 1).statuses)
      has(
        job.stdout,
        "Cannot find file or directory: nowhere",
        "spec/b_spec.lua:1: unexpected symbol"
      )
    end)

    it("goes on after a setup that fails", function()
      local job = run(
        [[describe("x", function() setup(function() assert(dist.rank() ~= 0, "no data") end) it("a", function() end) end)
        it("b", function() end)]],
        arguments
      )
      assert.equal("fail ok", helper.expect(job, 1).statuses)
    end)

    it("runs once and is reported as failed, also past an os.exit", function()
      helper.in_folder(function(folder)
        local options = {
          "--max-restarts=2",
          "--report=" .. folder .. "/r.json",
          "--trace=" .. folder .. "/t.json",
          unpack(arguments),
        }
        local job = run(
          "it('a', T.with_comms(function() dist.all_reduce(1) end)) it('b', function() os.exit(0) end) it('c', function() end)",
          options
        )
        assert.equal("ok fail ok", helper.expect(job, 1).statuses)
        assert.matches('"exit_code": 1,\n  "ok": false', helper.read(folder .. "/r.json"))
        assert.matches('"all_reduce".*%]}\n$', helper.read(folder .. "/t.json"))
      end)
    end)

    it("refuses an unknown option with 2", function()
      helper.expect(run("", { "--fliter=x", unpack(arguments) }), 2, "fliter")
    end)
  end)
end

describe("on fresh ranks", function()
  it("each combination is a test by name, which filters see", function()
    local spec =
      "it('m', T.with_comms({ world_size = { 1, 3 }, backend = { 'shm', 'nccl' } }, function() print(dist.world_size(), dist.device()) end))"
    local job = run(spec, {}, { env = doubles.env(2) })
    assert.equal("ok ok ok skip", job.statuses)
    has(
      job.stdout,
      "ok 2 - m [world_size=1, backend=nccl]\n# [0] 1\tcuda:0",
      "[world_size=3, backend=nccl] needs 3 cuda devices, and has 2"
    )
    assert.equal("ok skip", run(spec, { "--filter=world_size=3" }).statuses)
    has(run(spec, { "--list" }).stdout, "\nm [world_size=3, backend=shm]")
  end)

  it("the device is the accelerator when there are enough", function()
    local spec =
      "it('m', T.with_comms({ world_size = { 2, 3 } }, function() assert.equal(dist.world_size() == 2, dist.device() ~= 'cpu') end))"
    assert.equal("ok ok", run(spec, {}, { env = doubles.env(2) }).statuses)
    assert.equal("fail fail", run(spec, {}, { env = doubles.env(2, "cuInit=803") }).statuses)
  end)

  it("a test has its own processes, variables and restarts", function()
    local job = run [[local runner = require("luv").os_getpid()
      it("a", T.with_comms({ world_size = 1, env = { X = "y" }, max_restarts = 1, faults = "rank=0,action=kill" }, function()
        dist.barrier()
        assert.same({ true, "y", 1 }, { require("luv").os_getpid() ~= runner, os.getenv "X", dist.restart_count() })
      end))]]
    assert.equal("ok", job.statuses, job.stdout)
  end)

  it("survivors that crash, hang or disagree fail a test that expects a death", function()
    local spec =
      [[for _, after in ipairs { "", "require('ffi').cast('int *', 8)[0] = 1", "dist.sleep(100)", "dist.shrink():all_reduce(dist.ones(dist.rank()))" } do
      it("a", T.with_comms({ world_size = 3, keep_going = true, timeout = 2, faults = "rank=1,action=kill", expect = { kind = "signal", ranks = { 1 } } },
        function() pcall(dist.barrier) loadstring("local dist = ... " .. after)(dist) end))
      end]]
    assert.equal("ok fail fail fail", run(spec).statuses)
  end)

  it("an upvalue that cannot travel is named", function()
    local job =
      run "local worker = coroutine.create(print)\nit('a', T.with_comms(function() return worker end))"
    has(
      helper.expect(job, 1).stdout,
      "spec/a_spec.lua:2: with_comms: the upvalue 'worker' is a coroutine"
    )
  end)

  for options, complaint in pairs {
    ["worldsize = 2"] = "did you mean 'world_size'?",
    ["world_size = {}"] = "the list world_size is empty",
    ["world_size = 0"] = "world_size must be a whole number",
    ["backend = 'ncl'"] = "backend must be one of",
    ["expect = { kind = 'mismach' }"] = "did you mean 'mismatch'?",
    ["faults = { { rank = 5, action = 'kill' } }"] = "the last rank is 1",
  } do
    it(options .. " is refused", function()
      has(
        helper.expect(run(("it('a', T.with_comms({ %s }, function() end))"):format(options)), 1).stdout,
        complaint
      )
    end)
  end

  it("two suites run at once, and Ctrl-C ends one without a trace", function()
    local command = { "test", "-C", "examples" }
    local first, second = helper.start(command), helper.start(command)
    assert.same({ 0, 0 }, { first:finish().code, second:finish().code })
    helper.in_folder(function(folder)
      local spec = helper.write(
        folder .. "/a_spec.lua",
        PRELUDE .. "it('a', T.with_comms(function() print 'up' dist.sleep(100) end))"
      )
      for _, count in ipairs { "--device=cpu", "-n2" } do
        helper.expect(
          helper
            .start({ "test", count, spec }, { cwd = folder })
            :expect("up", 2)
            :signal("sigint")
            :finish(),
          130
        )
      end
    end)
  end)
end)

describe("on one world", function()
  it("plain tests run on every rank, in the same processes, and other sizes skip", function()
    local job = run(
      [[local pid
      it("a", function() pid = require("luv").os_getpid() assert.equal(3, dist.all_reduce(1)) end)
      it("b", T.with_comms({ world_size = { 2, 3 } }, function() end))
      it("c", function() assert.equal(pid, require("luv").os_getpid()) end)]],
      { "-n", "3" }
    )
    assert.equal("ok skip ok ok", helper.expect(job, 0).statuses)
    has(job.tests[2], "needs a world of 2 ranks, and has 3")
  end)

  it("ranks that declare different tests are told so", function()
    local job = run(
      "it('rank ' .. dist.rank(), function() end)",
      { "-n", "2" },
      { files = { ["spec/b_spec.lua"] = "it('b', function() end)" } }
    )
    assert.equal("fail ok", helper.expect(job, 1).statuses)
    has(job.tests[1], "rank 0 starts 'rank 0', but rank 1 starts 'rank 1'")
  end)
end)

describe("in a plain job", function()
  for call, status in pairs {
    ["requires_devices(2)"] = 75,
    ["requires_world_size(3)"] = 75,
    ["requires_backend 'nccl'"] = 76,
    ["known_issue 'flaky link'"] = 77,
  } do
    it(call .. " ends it with " .. status, function()
      local code = ("if dist.rank() == 0 then require('distrun.test').%s end dist.barrier()"):format(
        call
      )
      for _, job in ipairs {
        helper.run_code(nil, code),
        helper.run_code(2, code, "--max-restarts=2"),
        helper.run_code(nil, ("dist.spawn(function() %s end, { nprocs = 2 })"):format(code)),
      } do
        assert.matches("^distrun: skipped: [^\n]+\n$", helper.expect(job, status).stderr)
      end
    end)
  end

  it("a skip hides no failure", function()
    local code =
      "if dist.rank() == 0 then require('distrun.test').skip() end dist.sleep(0.5) error 'real'"
    helper.expect(helper.run_code(2, code), 1, "rank 1 raised an error", "rank 0  skipped")
  end)
end)

it("with_comms skips mpi outside its launcher", function()
  helper.in_folder(function(folder)
    local spec = 'it("x", require("distrun.test").with_comms({ backend = "mpi" }, function() end))'
    local suite = helper.run { "test", helper.write(folder .. "/a_spec.lua", spec) }
    assert.matches("0 failed, 1 skipped", helper.expect(suite, 0).stdout)
  end)
end)
