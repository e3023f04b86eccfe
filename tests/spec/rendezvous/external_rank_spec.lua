-- Ranks that know their place from variables, or that join by hand.
local dist = require "distrun"
local helper = require "support.helper"

-- Starts the ranks of a world of `size`, all of them unless `count` is less.
local function start_all(size, arguments, count)
  local port, jobs = dist.free_port(), {}
  for rank = 0, (count or size) - 1 do
    local env = { RANK = rank, WORLD_SIZE = size, MASTER_ADDR = "127.0.0.1", MASTER_PORT = port }
    jobs[rank + 1] = helper.start(arguments, { env = env })
  end
  return jobs
end

describe("with RANK and WORLD_SIZE", function()
  it("processes form one world", function()
    local code = "print(dist.rank(), dist.all_reduce(1), dist.launcher(), dist.backend())"
    for i, job in ipairs(start_all(3, { "-e", code })) do
      assert.equal(i - 1 .. "\t3\tenv\tshm\n", helper.expect(job:finish(), 0).stdout)
    end
  end)

  it("a failure gives one report, and every process its status", function()
    local jobs = start_all(3, { "-e", "dist.all_reduce(dist.ones(dist.rank() == 1 and 2 or 3))" })
    local said = ""
    for _, job in ipairs(jobs) do
      said = said .. helper.expect(job:finish(), 1).stderr
    end
    assert.equal(1, helper.count(said, "job failed: ranks disagree"), said)
  end)

  it("a rank that is busy elsewhere gets that status too", function()
    for _, job in
      ipairs(start_all(2, { "-e", "dist.barrier() dist.sleep(dist.rank() * 99) os.exit(7)" }))
    do
      helper.expect(job:finish(5), 7)
    end
  end)

  it("a dry run says the process's place", function()
    assert.matches(
      "^rank 0 of 2 under env",
      start_all(2, { "--dry-run", "-e", "" }, 1)[1]:finish().stdout
    )
  end)

  it("-n gets a warning", function()
    helper.expect(start_all(2, { "-n2", "-e", "" }, 1)[1]:finish(), 0, "starts a job of its own")
  end)

  it("a rank that is killed is named", function()
    local code =
      "dist.barrier() if dist.rank() == 1 then require('luv').kill(require('luv').os_getpid(), 9) end"
    local jobs = start_all(2, { "-e", code .. " dist.barrier()" })
    assert.matches("job failed: rank 1 ", jobs[1]:finish().stderr)
    assert.are_not.equal(0, jobs[1].code)
    helper.expect(jobs[2]:finish(), 137)
  end)

  it("a rank that never comes is named", function()
    for _, job in ipairs(start_all(3, { "--timeout=2", "-e", "dist.barrier()" }, 2)) do
      helper.expect(job:finish(5), 1, "rank 2 to join")
    end
  end)

  it("a script that needs nobody does not wait for the timeout", function()
    local job = start_all(2, { "-e", "print(dist.rank(), dist.world_size())" }, 1)[1]
    assert.equal("0\t2\n", helper.expect(job:finish(), 0).stdout)
  end)

  it("a distrun inside a rank is a new job", function()
    local code = ("io.write(dist.run({ %q, '-e', 'print(dist.world_size())' }).stdout)"):format(
      helper.binary
    )
    for _, job in ipairs(start_all(2, { "-e", code })) do
      assert.equal("1\n", helper.expect(job:finish(), 0).stdout)
    end
  end)

  it("a suite runs on that world", function()
    local jobs = start_all(4, { "test", "-C", "examples" })
    assert.matches("4 successes / 0 failures", helper.expect(jobs[1]:finish(), 0).stdout)
    for i = 2, 4 do
      helper.expect(jobs[i]:finish(), 0)
    end
  end)
end)

describe("an sbatch shell", function()
  it("is one process", function()
    local env = { SLURM_JOB_ID = 5, SLURM_NTASKS = 4, SLURM_PROCID = 0, SLURM_STEP_ID = -5 }
    local run = helper.run({ "-e", "print(dist.world_size(), dist.launcher())" }, { env = env })
    assert.equal("1\tnil\n", helper.expect(run, 0).stdout)
  end)
end)

describe("init", function()
  for _, scheme in ipairs { "env", "tcp", "file" } do
    it("joins at " .. scheme .. ":// and again after destroy", function()
      helper.in_folder(function(folder)
        local port, jobs = dist.free_port(), {}
        local places = { env = "", tcp = "localhost:" .. port, file = folder .. "/meet" }
        local code = [[for _ = 1, 2 do
            dist.init { init_method = arg[1], rank = tonumber(arg[2]), world_size = 2 }
            print(dist.all_reduce(dist.rank() + 1))
            dist.destroy()
          end
          print(dist.world_size())]]
        for rank = 1, 0, -1 do
          jobs[rank] = helper.start(
            { "-e", code, scheme .. "://" .. places[scheme], tostring(rank) },
            { env = { MASTER_ADDR = "127.0.0.1", MASTER_PORT = port } }
          )
        end
        for rank = 0, 1 do
          assert.equal("3\n3\n1\n", helper.expect(jobs[rank]:finish(5), 0).stdout)
        end
        assert.is_nil(helper.read(folder .. "/meet"))
      end)
    end)
  end

  it("leaves a file of the user's as it is", function()
    helper.in_folder(function(folder)
      local path = helper.write(folder .. "/notes", "mine")
      local code = "dist.init { init_method = 'file://' .. arg[1], rank = 0, world_size = 2 }"
      helper.expect(helper.run { "-e", code, path }, 1, "holds something else")
      assert.equal("mine", helper.read(path))
    end)
  end)
end)

describe("a process of another launcher", function()
  -- Each has a variable of its own. `wrapper` comes before distrun.
  local function start_tasks(wrapper, arguments)
    local port, jobs = dist.free_port(), {}
    for rank = 0, 1 do
      local env =
        { RANK = rank, WORLD_SIZE = 2, MASTER_ADDR = "127.0.0.1", MASTER_PORT = port, OWN = rank }
      local words = helper.join({ "--" }, wrapper, { helper.binary }, arguments)
      jobs[rank] = helper.start(words, { env = env, program = "env", input = "input " .. rank })
    end
    return jobs
  end

  it("is the parent of its program, in each attempt", function()
    local program =
      "echo $RANK $OWN $PPID $(cat); setsid sleep 100 & [ $TORCHELASTIC_RESTART_COUNT = 1 ]"
    local jobs = start_tasks(
      {},
      { "--max-restarts=1", "--keep-going", "--stdin=all", "exec", "sh", "-c", program }
    )
    helper.expect(jobs[1]:finish(5), 0)
    assert.same({
      ("0 0 %d"):format(jobs[0].pid),
      ("0 0 %d input 0"):format(jobs[0].pid),
      ("1 1 %d"):format(jobs[1].pid),
      ("1 1 %d input 1"):format(jobs[1].pid),
    }, helper.sorted_lines(helper.expect(jobs[0]:finish(5), 0).stdout))
  end)

  it("passes a warning to its own rank, and gives all ranks their grace", function()
    local program = [[trap 'echo warned $RANK' USR1; trap 'sleep 0.2; echo saved; exit' TERM
      echo ready; while :; do sleep 0.05; done]]
    local jobs = start_tasks({}, { "exec", "sh", "-c", program })
    jobs[0]:expect("ready", 2)
    jobs[1]:signal "sigusr1"
    jobs[0]:expect "warned 1"
    jobs[1]:signal "sigterm"
    helper.expect(jobs[0]:finish(5), 143, "distrun received SIGTERM")
    helper.expect(jobs[1]:finish(5), 143)
    assert.same(
      { "ready", "ready", "saved", "saved", "warned 1" },
      helper.sorted_lines(jobs[0].stdout)
    )
  end)

  it("takes its rank along when it is killed", function()
    local jobs = start_tasks(
      {},
      { "--max-restarts=1", "exec", "sh", "-c", "echo ready; sleep 100; true" }
    )
    jobs[0]:expect("ready", 2)
    jobs[1]:signal("sigkill"):finish(5)
    helper.expect(
      jobs[0]:finish(5),
      1,
      "rank 1 was killed by SIGKILL",
      "cannot start rank 1: its launcher's"
    )
  end)

  it("shares memory with the others from a user namespace of its own", function()
    helper.need_namespaces()
    local code = "print(dist.backend(), dist.all_reduce(dist.ones(2 ^ 20)):min())"
    for _, job in pairs(start_tasks({ "unshare", "-Urm" }, { "-e", code })) do
      assert.equal("shm\t2\n", helper.expect(job:finish(5), 0).stdout)
    end
  end)

  it("has its Python observed there too", function()
    helper.need_namespaces()
    local code = "import os, time\n1 / (1 - int(os.environ['RANK']))\ntime.sleep(100)"
    local jobs = start_tasks({ "unshare", "-Urm" }, { "exec", "python3", "-c", code })
    helper.expect(jobs[0]:finish(5), 1, "rank 1 exited with status 1: ZeroDivisionError")
    helper.expect(jobs[1]:finish(5), 1)
  end)
end)

it("distrun can be the launcher of distrun's ranks", function()
  local job = helper.run { "-n2", "exec", helper.binary, "-e", "print(dist.all_reduce(1))" }
  assert.equal("2\n2\n", helper.expect(job, 0).stdout)
end)
