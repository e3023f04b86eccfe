-- Jobs whose other nodes distrun starts itself.
local dist = require "distrun"
local helper = require "support.helper"
local nodes = require "support.nodes"
local uv = require "luv"

local FOUR = "a:2,b:2"

-- Starts four ranks that wait for ever, and gives the pids of each one and of its supervisor.
local function start_idle(...)
  local code = [[dist.barrier()
    print(dist.rank(), require("luv").os_getpid(), require("luv").os_getppid()) io.stdout:flush()
    if dist.rank() == 3 then dist.sleep(1000) end
    dist.barrier()]]
  local job = helper.start(helper.join(nodes.on(FOUR, ...), { "-e", code })):expect("\n", 4)
  local pid, supervisor = job.stdout:match "%f[%d]3\t(%d+)\t(%d+)"
  return job, tonumber(pid), tonumber(supervisor)
end

describe("a job on several hosts", function()
  it("tells each rank its place", function()
    local run = nodes.run_code(
      "a:2,b:1",
      [[print(dist.rank(), dist.local_rank(), dist.local_world_size(), dist.node_rank(),
        dist.node_count(), os.getenv "GROUP_RANK", dist.backend(), dist.node():all_reduce(1),
        dist.all_reduce(dist.rank()))]]
    )
    assert.same({
      "0\t0\t2\t0\t2\t0\tgloo\t2\t3",
      "1\t1\t2\t0\t2\t0\tgloo\t2\t3",
      "2\t0\t1\t1\t2\t1\tgloo\t1\t3",
    }, helper.sorted_lines(helper.expect(run, 0).stdout))
  end)

  it("passes arguments and variables on unchanged", function()
    local text = "a b 'c' \"d\" $HOME $(id) `id` (e) \\ ;\nf"
    local code = "io.write(arg[1] == os.getenv 'V' and arg[1] == os.getenv 'NCCL_X' and arg[1])"
    local arguments = nodes.on("a", "--env", "V=" .. text, "-e", code, text)
    assert.equal(text, helper.expect(helper.run(arguments, { env = { NCCL_X = text } }), 0).stdout)
  end)

  it("shares the store, objects, guards and sends", function()
    local run = nodes.run_code(
      FOUR,
      [[local rank = dist.rank()
      dist.store:add("n", 1) dist.barrier()
      assert(dist.store:get "n" == 4)
      assert(#dist.broadcast_object(rank == 3 and ("x"):rep(3e6), { root = 3 }) == 3e6)
      local into = dist.empty(1e5)
      dist.sendrecv(dist.full(1e5, rank), (rank + 1) % 4, into, (rank + 3) % 4)
      assert(into:max() == (rank + 3) % 4)
      local _, problem = pcall(dist.run_on_rank0, error, "no data")
      assert(rank == 0 or problem.kind == "guard")]]
    )
    helper.expect(run, 0)
  end)

  for name, case in pairs {
    ["a mismatch"] = { "dist.all_reduce(dist.ones(409600 - (r == 3 and 2 or 0)))", 1, "mismatch" },
    ["an error"] = { "assert(r ~= 3) dist.barrier()", 1, "error" },
    ["an exit"] = { "if r == 3 then os.exit(7) end dist.barrier()", 7, "exit" },
    ["an early end"] = { "if r ~= 3 then dist.barrier() end", 1, "peer_exited" },
    ["a timeout"] = {
      "dist.sleep(r == 3 and 99 or 0) dist.barrier { timeout = 0.3 }",
      1,
      "timeout",
    },
    ["a deadlock"] = { "if r % 3 == 0 then dist.recv_object(3 - r) end", 1, "deadlock", { 0, 3 } },
  } do
    it("reports " .. name .. " on another node", function()
      local options = nodes.on(FOUR, "--report", "report.json")
      local run = helper.run_script("local r = dist.rank() " .. case[1], options)
      helper.expect(run, case[2], "job.lua:1")
      assert.same({ case[3], case[4] or { 3 } }, { run.report.cause.kind, run.report.cause.ranks })
      assert.equal("b", run.report.ranks[4].host)
      assert.equal(1, helper.count(run.stderr, "job failed"))
    end)
  end

  it("ends when a rank is killed inside a transfer", function()
    local code = [[local t = dist.zeros(2 ^ 22)
      for i = 1, 1e9 do
        dist.all_reduce(t)
        if i == 2 and dist.rank() == 2 then print(require("luv").os_getpid()) io.stdout:flush() end
      end]]
    local job = helper.start(nodes.on(FOUR, "-e", code)):expect "\n"
    uv.kill(tonumber(job.stdout), "sigkill")
    helper.expect(job:finish(), 137, "job failed: rank 2 was killed by SIGKILL")
  end)

  it("lets the survivors shrink and go on", function()
    local run = nodes.run_code(
      FOUR,
      [[local t = dist.ones(1e5)
      dist.all_reduce(t)
      assert(not pcall(dist.all_reduce, t))
      local survivors, lost = dist.shrink()
      print(survivors:all_reduce(t:fill(1)):get(1), lost[1])]],
      "--keep-going",
      "--inject=rank=2,call=2,action=kill"
    )
    assert.equal(("3\t2\n"):rep(3), helper.expect(run, 137).stdout)
  end)

  it("restarts all nodes, with a store that is new", function()
    local run = nodes.run_code(
      FOUR,
      [[dist.store:add("n", 1)
      dist.all_reduce(dist.ones(1e5))
      assert(dist.restart_count() == 1 or dist.rank() ~= 3)
      dist.barrier()
      print(dist.restart_count(), dist.store:get "n")]],
      "--max-restarts=1"
    )
    assert.equal(("1\t4\n"):rep(4), helper.expect(run, 0).stdout)
  end)

  it("shows all ranks in status", function()
    local job = start_idle()
    job:wait_for(function()
      local text = helper.run({ "status", tostring(job.pid) }).stdout
      return text:find "ranks 0%-2 +barrier" and text:find "rank 3 +blocked in sleep"
    end, "the status")
    helper.expect(job:signal("sigint"):finish(), 130)
  end)

  it("names a node that falls silent", function()
    local job, _, supervisor = start_idle("--heartbeat=500ms", "--grace=100ms")
    uv.kill(supervisor, "sigstop")
    job:expect("has been silent for 500 ms", 1, "stderr")
    uv.kill(supervisor, "sigcont")
    helper.expect(job:finish(5), 1, "node 1 (b), with ranks 2-3")
  end)

  it("makes its calls while every supervisor is stopped", function()
    local code = [[local uv, t = require "luv", dist.ones(1)
      local function talk()
        dist.sendrecv(t, (dist.rank() + 1) % 3, dist.ones(1), (dist.rank() - 1) % 3)
        dist.run_on_rank0(os.time)
        return dist.all_reduce(1) + #dist.all_gather_object(1) + dist.all_reduce(dist.ones(1e5)):max()
      end
      talk()
      uv.kill(uv.os_getppid(), "sigstop")
      local sum = talk() + talk()
      dist.barrier()
      uv.kill(uv.os_getppid(), "sigcont")
      print(sum)]]
    assert.equal("18\n18\n18\n", helper.expect(nodes.run_code("a,b,c", code), 0).stdout)
  end)

  it("blames only a rank that is stopped inside a transfer", function()
    local code = [[local t = dist.ones(2 ^ 22) dist.all_reduce(t) package.path = "tests/?.lua"
      if dist.rank() == 3 then require("stress_races").signal_after(0.1, "STOP") end
      while true do dist.all_reduce(t, { op = "max", timeout = 3 }) end]]
    local run = nodes.run_code("a:2,b:2,c:2", code)
    assert.matches(
      "^distrun: job failed: [^\n]* waiting for rank 3\n",
      helper.expect(run, 1).stderr
    )
  end)

  it("sends between all pairs of ranks in little control memory", function()
    local code = [[local rank, size = dist.rank(), dist.world_size()
      for step = 1, size - 1 do dist.sendrecv(dist.ones(1), (rank + step) % size, dist.ones(1), (rank - step) % size) end]]
    local command =
      [[ulimit -f 16384; exec "$0" --ssh "$SSH" --iface lo --hosts a:12,b:12 -e "$CODE"]]
    helper.expect(helper.shell(command, { env = { SSH = nodes.ssh, CODE = code } }), 0)
  end)

  for _, kind in ipairs { "gates", "logs" } do
    it("has a hub that blames the right one of 512 simulated ranks with " .. kind, function()
      local arguments = { helper.binary, "64", "0.1", kind, "faulty" }
      local run = helper.run(arguments, { program = helper.build .. "/simulated_nodes" })
      assert.equal(2, helper.count(helper.expect(run, 0).stdout, "\n"))
    end)
  end

  it("names a node whose supervisor is killed", function()
    local job, _, supervisor = start_idle()
    uv.kill(supervisor, "sigkill")
    helper.expect(job:finish(5), 1, "node 1 (b), with ranks 2-3", "has gone")
  end)

  it("leaves nothing when distrun is killed", function()
    helper.expect(start_idle():signal("sigkill"):finish(5), 137)
  end)

  it("names a host that cannot be reached, or that lacks distrun", function()
    local run = helper.start(nodes.on("a,unreachable", "-e", "")):finish(5)
    helper.expect(run, 1, "No route to host", "cannot start distrun on unreachable")
    run = nodes.run_code("a", "", "--remote-distrun=/no/such")
    helper.expect(run, 1, "cannot start distrun on a", "--remote-distrun")
  end)

  it("replaces an old report if it cannot start", function()
    helper.in_folder(function(folder)
      local path = helper.write(folder .. "/report", '{"ok":true}')
      helper.expect(nodes.run_code("unreachable", "", "--report", path), 1)
      assert.matches("cannot start", dist.json.decode(helper.read(path)).cause.message)
    end)
  end)

  it("recovers in the REPL from calls that only some ranks make", function()
    local input = (":on 1 dist.barrier()\n"):rep(4) .. "dist.all_reduce(1)\n"
    assert.equal("[0-1] 2\n", helper.run(nodes.on("a,b", "repl"), { input = input }).stdout)
  end)

  it("refuses another version", function()
    local run = helper.run { "--agent=0.0.1" }
    helper.expect(run, 2, "has distrun " .. dist.version .. ", but the job needs 0.0.1")
  end)

  it("lists the interfaces if the named one is unknown", function()
    local run = helper.run { "--hosts=a", "--ssh", nodes.ssh, "--iface=nope", "-e", "" }
    helper.expect(run, 1, "cannot start distrun on a", "no interface 'nope'", "lo (127.0.0.1)")
  end)

  it("refuses shm, and mpi without PMI", function()
    helper.expect(nodes.run_code(FOUR, "", "--backend=shm"), 2, "shm stays on one node")
    assert.equal(2, nodes.run_code(FOUR, "", "--backend=mpi", "--pmi=none").code)
  end)

  it("writes one trace", function()
    helper.in_folder(function(folder)
      helper.expect(nodes.run_code(FOUR, "dist.barrier()", "--trace", folder .. "/trace"), 0)
      local barriers = 0
      for _, event in ipairs(dist.json.decode(helper.read(folder .. "/trace")).traceEvents) do
        barriers = barriers + (event.name == "barrier" and 1 or 0)
      end
      assert.equal(4, barriers)
    end)
  end)

  it("comes from spawn and from launch", function()
    local options = { hosts = "a:1,b:2", ssh = nodes.ssh, iface = "lo" }
    local code = ([[local options = dist.json.decode %q
      print(unpack(dist.spawn(function() return dist.node_rank() end, options)))
      options[1] = { name = "server", hosts = "b", run = dist.node_rank }
      options[2] = { name = "worker", nproc_per_node = 1, run = dist.world_size }
      options[3] = { name = "program", hosts = "c", command = { "printenv", "WORLD_SIZE" } }
      print(unpack(dist.launch(options).results))]]):format(dist.json.encode(options))
    assert.equal("0\t1\t1\n1\n0\t3\t3\n", helper.expect(helper.run_code(nil, code), 0).stdout)
  end)

  it("runs a suite, a benchmark and the REPL", function()
    local suite = helper.expect(helper.run(nodes.on(FOUR, "test", "-C", "examples")), 0)
    assert.matches("3 successes / 0 failures", suite.stdout)
    local bench = helper.run(nodes.on(FOUR, "bench", "-b", "1M", "-e", "1M", "--iters", "2"))
    assert.matches("gloo.*\n +1048576 ", helper.expect(bench, 0).stdout)
    local input =
      "x = dist.all_reduce(dist.node_rank())\n:on 3 dist.barrier()\nx, dist.all_reduce(1)\n"
    local repl = helper.run(nodes.on(FOUR, "repl"), { input = input })
    assert.matches("%[0%-3%] 2, 4\n$", helper.expect(repl, 1).stdout)
  end)
end)
