-- dist.start, hooks, spares and elastic jobs.
local dist = require "distrun"
local helper = require "support.helper"
local nodes = require "support.nodes"

local PRELUDE = ([[
  local function sh(script, role)
    role = role or {}
    role.name, role.command = role.name or "a", { "sh", "-c", script }
    return role
  end
  local function on_hosts(spec) spec.ssh, spec.iface = %q, "lo" return spec end
]]):format(nodes.ssh)

local function run(code, ...)
  return helper.run_script(PRELUDE .. code, { ... })
end

-- Runs a command line with a policy whose file has this text.
local function with_policy(text, arguments, site)
  local job
  helper.in_folder(function(folder)
    local env = { DISTRUN_POLICY = site and helper.write(folder .. "/site.lua", site) }
    local flags =
      { "--policy", helper.write(folder .. "/policy.lua", text), "--report=report.json" }
    job = helper.run(helper.join(flags, arguments), { cwd = folder, env = env })
    job.report = dist.json.decode(helper.read(folder .. "/report.json") or "{}")
  end)
  return job
end

local FAILS_ONCE =
  { "--max-restarts=2", "exec", "sh", "-c", "echo ran $X; [ $TORCHELASTIC_RESTART_COUNT = 1 ]" }

describe("dist.start", function()
  it("runs jobs together, while the script sleeps or runs a program", function()
    local job = run [[
      local first = dist.start { sh "until [ -e b ]; do sleep 0.01; done; touch a" }
      local second = dist.start { max_restarts = 1, sh "[ $TORCHELASTIC_RESTART_COUNT = 1 ] && touch b" }
      assert(not first:done())
      dist.run { "sh", "-c", "until [ -e a ]; do sleep 0.01; done" }
      repeat dist.sleep(0.01) until first:done()
      print(first:wait().ok, second:wait().restarts)]]
    assert.equal("true\t1\n", helper.expect(job, 0).stdout)
  end)

  it("gives a job that can be watched, signalled, restarted and stopped", function()
    local job = run [[
      local lines = {}
      local job = dist.start { max_restarts = 1, check = false,
        sh("trap 'echo warned' USR1; echo ready; while :; do sleep 0.02; done", { nprocs = 2 }),
        on = { output = function(_, event) lines[#lines + 1] = event.stream == "stdout" and event.line or nil end } }
      local function await(count) repeat dist.sleep(0.01) until #lines >= count end
      await(2)
      assert(select(2, pcall(job.wait, job, { timeout = 0.01 })).kind == "timeout")
      assert(job:status().ranks[2].last_output == "ready")
      job:signal "USR1" await(4)
      job:restart "again" await(6)
      job:stop "enough"
      local outcome = job:wait()
      assert(job:status() == nil)
      io.stderr:write(outcome.cause.kind, " ", outcome.cause.message, " ", outcome.attempts[1].cause.message, " ", lines[4])]]
    helper.expect(job, 0, "restart 1 of 1, since again", "stopped enough again warned")
  end)

  it("raises a failure in wait", function()
    helper.expect(
      run [[local job = dist.start { sh "exit 3" } dist.sleep(0.1) job:wait()]],
      3,
      "rank 0 exited with status 3"
    )
  end)

  it("leaves nothing when the script ends, or is interrupted while it computes", function()
    local code = PRELUDE
      .. [[for _ = 1, 2 do dist.start { sh "trap 'echo saved; exit' INT; echo ready; sleep 100" } end]]
    helper.expect(helper.start_code(nil, code):finish(5), 0)
    local job = helper.start_code(nil, code .. " print 'busy' io.flush() while true do end")
    job:expect("ready", 2):expect("busy"):signal("sigint"):finish()
    assert.same({ 130, 2 }, { job.code, helper.count(job.stdout, "saved") })
  end)

  it("names a host that cannot be reached", function()
    local job =
      run [[print(dist.launch(on_hosts { hosts = "a,unreachable", check = false, sh("true", { nprocs = 2 }) }).cause.hosts[1])]]
    assert.equal("unreachable\n", job.stdout)
  end)
end)

describe("a policy", function()
  it("sees each step, after the site's, and can set variables", function()
    local hooks = [[
      local function say(name, answer) return function(_, event)
        print("%s " .. name, event.attempt or event.line or event.outcome.restarts) io.flush() return answer end end
      return { start = say "start", failure = say("failure", { env = { X = "%s" } }), finish = say "finish" }]]
    local job = with_policy(hooks:format("own", "own"), FAILS_ONCE, hooks:format("site", "site"))
    assert.equal(
      "site start\t0|own start\t0|ran|site failure\t0|own failure\t0|site start\t1|own start\t1|ran own|site finish\t1|own finish\t1|",
      (helper.expect(job, 0).stdout:gsub("\n", "|"))
    )
    local attempts = job.report.attempts
    assert.same(
      { 2, "exit", { dist.hostname() } },
      { #attempts, attempts[1].cause.kind, attempts[2].hosts }
    )
    assert.is_true(
      attempts[1].started <= attempts[1].ended and attempts[1].ended <= attempts[2].started
    )
  end)

  it("that stops the job in its start hook keeps the ranks from starting", function()
    local job = with_policy("return { start = function(job) job:stop 'not today' end }", FAILS_ONCE)
    assert.equal("", helper.expect(job, 1, "job stopped: not today").stdout)
  end)

  it("can decline a restart, and cannot exceed --max-restarts", function()
    assert.equal(
      "ran\n",
      with_policy("return { failure = function() return { action = 'stop' } end }", FAILS_ONCE).stdout
    )
    local job = with_policy(
      "return { failure = function() return { action = 'restart' } end }",
      { "--max-restarts=1", "exec", "nowhere" }
    )
    assert.same({ 127, 1 }, { job.code, job.report.restarts })
  end)

  it("gets the lines of all hosts, notices and ticks", function()
    local job = with_policy(
      [[local seen = {}
      return { output = function(_, e) seen.output = table.concat({ e.rank, e.role, e.host, e.stream, e.line }, " ") end,
        notice = function(_, e) seen.notice = e.kind .. " " .. e.hosts[1] end,
        tick = function(job) if seen.notice then job:stop(seen.output .. ", " .. seen.notice) end end }]],
      nodes.on(
        "a,b",
        "--notice=0.1",
        "--tick-interval=0.05",
        "--show=0",
        "-e",
        "if dist.rank() == 1 then io.stderr:write 'loss nan\\n' dist.sleep(100) end dist.barrier()"
      )
    )
    helper.expect(job, 1, "job stopped: 1 main b stderr loss nan, wait b")
  end)

  for text, refusal in pairs {
    ["return {"] = "unexpected symbol",
    ["error 'no'"] = "policy.lua:1: no",
    ["return { failed = print }"] = "unknown hook 'failed'",
  } do
    it("is refused before anything starts: " .. text, function()
      assert.equal("", helper.expect(with_policy(text, FAILS_ONCE), 2, refusal).stdout)
    end)
  end

  for body, complaint in pairs {
    ["error 'oops'"] = "oops",
    ["return { action = 'retry' }"] = "unknown action 'retry'",
    ["return 'stop'"] = "must be a table",
    ["while true do pcall(function() while true do end end) end"] = "computed for 5 s",
    ["require('distrun').sleep(1000)"] = "has not returned within",
  } do
    it("that does " .. body .. " is reported, and the default follows", function()
      local timeout = body:find "sleep" and "--timeout=0.5" or "--timeout=60"
      local job = with_policy(
        ("return { failure = function() %s end }"):format(body),
        helper.join({ timeout }, FAILS_ONCE)
      )
      helper.expect(job, 0, "the hook failure has failed", complaint)
    end)
  end

  it("that is slow does not hold the ranks up", function()
    local job = with_policy(
      [[return { output = function() while not require("luv").fs_stat "done" do os.execute "sleep 0.01" end end }]],
      { "exec", "sh", "-c", "yes $(printf %0999d 1) | head -20000; touch done" }
    )
    assert.equal(20000, helper.count(helper.expect(job, 0).stdout, "\n"))
  end)

  it("does not make distrun miss a signal that comes while it writes", function()
    local code = PRELUDE
      .. [[
      local output, uv = require "distrun.job.owner_output", require "luv"
      function output.write() uv.kill(uv.os_getpid(), "sigterm") require("distrun.native").sleep(0.01) end
      dist.launch { max_restarts = 1, sh "false", on = { failure = function() return { delay = "1h" } end } }]]
    helper.expect(helper.run_code(nil, code), 143)
  end)

  it("that delays a restart does not outlast a signal", function()
    local code = PRELUDE
      .. [[dist.launch { max_restarts = 1, sh "false", on = { failure = function() return { delay = "1h" } end } }]]
    local job = helper.start_code(nil, code):expect("restart 1", 1, "stderr")
    helper.expect(job:signal("sigterm"):finish(), 143)
  end)
end)

describe("hosts", function()
  local LOSES_RANK_1 =
    "[ $RANK$TORCHELASTIC_RESTART_COUNT = 10 ] && kill -9 $PPID; [ $TORCHELASTIC_RESTART_COUNT = 1 ]"

  local function hosts_of(job)
    local listed = {}
    for i, attempt in ipairs(job.report.attempts) do
      listed[i] = table.concat(attempt.hosts)
    end
    return table.concat(listed, " ")
  end

  it("that are lost or unreachable give their places to spares", function()
    local job = with_policy(
      "return {}",
      nodes.on(
        "a,b,c",
        "--spares=unreachable,d,e",
        "--max-restarts=1",
        "exec",
        "sh",
        "-c",
        LOSES_RANK_1 .. " || exec sleep 100"
      )
    )
    assert.equal("abc adc", hosts_of(helper.expect(job, 0, "d takes the place of unreachable")))
  end)

  it("that die between the plan and the start are lost like any other", function()
    local job = run [[
      local ssh = io.open("ssh", "w")
      ssh:write("echo $$ >$1.pid; exec ", on_hosts({}).ssh, ' "$@"') ssh:close()
      local function kill_b(_, event)
        if event.attempt == 0 then os.execute "kill -KILL -$(cat b.pid)" end
      end
      local outcome = dist.launch { hosts = "a,b", spares = "c", ssh = "sh ssh", iface = "lo", max_restarts = 1,
        sh("[ $TORCHELASTIC_RESTART_COUNT = 1 ] || exec sleep 100", { nprocs = 2 }), on = { start = kill_b } }
      print(outcome.attempts[1].cause.hosts[1], table.concat(outcome.attempts[2].hosts))]]
    assert.equal("b\tac\n", helper.expect(job, 0).stdout)
  end)

  it("that are all there start quietly, unless they are fewer than --min-nodes", function()
    assert.equal(
      "",
      helper.expect(helper.run(nodes.on("a,b", "--min-nodes=1", "exec", "true")), 0).stderr
    )
    helper.expect(helper.run(nodes.on("a,b", "--min-nodes=3", "exec", "true")), 2, "only 2 hosts")
  end)

  it("can be excluded, down to --min-nodes", function()
    local policy = "return { start = function(_, e) return { exclude = e.hosts[1] } end }"
    local job =
      with_policy(policy, nodes.on("a,b,c", "--min-nodes=1", "--max-restarts=5", "exec", "false"))
    assert.equal(
      "bc c",
      hosts_of(helper.expect(job, 1, "cannot restart: the job cannot do without c"))
    )
  end)
end)

describe("distruns on each node", function()
  local PROGRAM = { "exec", "sh", "-c", "echo size $WORLD_SIZE; exec sleep 100" }

  local function meeting(count)
    local flags =
      { "--nnodes", count, "--max-restarts=5", "--rdzv-endpoint=127.0.0.1:" .. dist.free_port() }
    return function(is_host)
      return helper.start(helper.join(flags, { "--rdzv-conf=is_host=" .. is_host }, PROGRAM))
    end
  end

  it("wait as spares if they come late, and end with the job", function()
    local start = meeting "2"
    local first, second = start(1), start(0):expect "size 2"
    local spare = start(0):expect("waits for a restart", 1, "stderr")
    local unused = start(0):expect("waits for a restart", 1, "stderr")
    second:signal("sigkill"):finish(5)
    spare:expect "size 2"
    for _, job in ipairs { first:signal "sigterm", spare, unused } do
      helper.expect(job:finish(), 143)
    end
  end)

  it("shrink and grow with MIN:MAX", function()
    local start = meeting "1:2"
    local first, second = start(1), start(0):expect "size 2"
    second:signal("sigterm"):finish()
    first:expect "size 1"
    local third = start(0):expect "size 2"
    helper.expect(first:signal("sigterm"):finish(), 143, "restart 2 of 5, since a node has arrived")
    helper.expect(third:finish(), 143)
  end)
end)

it("a kill for lack of memory is confirmed from the control group", function()
  helper.need_namespaces()
  local script = [[mount -t tmpfs none /sys/fs/cgroup && mkdir /sys/fs/cgroup/memory
    export COUNT='printf "x\noom_kill %d\n" $0 | tee /sys/fs/cgroup/memory.events >/sys/fs/cgroup/memory/memory.oom_control'
    sh -c "$COUNT" 4
    for count in 4 5; do "$0" exec sh -c "$COUNT"'; kill -9 $$' $count; done]]
  local job = helper.shell([[unshare -Urm sh -c "$SCRIPT" "$0"]], { env = { SCRIPT = script } })
  assert.matches(
    "which distrun did not send.*because its control group ran out of memory",
    job.stderr
  )
end)

it("a policy that asks for a restart is told of --max-restarts", function()
  local policy = 'return { failure = function() return { action = "restart" } end }'
  helper.expect(with_policy(policy, { "exec", "false" }), 1, "which needs --max-restarts")
end)

it("an elastic job waits for more nodes as long as last_call_timeout says", function()
  local meeting = { "--nnodes=1:2", "--rdzv-endpoint=127.0.0.1:" .. dist.free_port() }
  local function run_alone(seconds)
    local conf = "--rdzv-conf=last_call_timeout=" .. seconds
    return helper.run(helper.join(meeting, { conf, "--time-limit=4", "exec", "true" }))
  end
  helper.expect(run_alone(0), 0)
  helper.expect(run_alone "soon", 2, "must be a number of seconds")
end)
