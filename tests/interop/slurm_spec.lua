-- Slurm as sites configure it: four GPUs on each node as resources, and requests for each task.
local dist = require "distrun"
local doubles = require "support.doubles"
local helper = require "support.helper"
local hosts = require "support.hosts"

-- Both print the rank, its host, the GPU that it would use, and its CPUs.
local PROGRAM = [[exec bash -c 'IFS=, read -a gpus <<<$CUDA_VISIBLE_DEVICES
  echo $RANK $(uname -n) ${gpus[$LOCAL_RANK]:-none} $(grep Cpus_allowed_list /proc/self/status | cut -f2)']]
local SCRIPT = [[-e 'local gpus = os.getenv("CUDA_VISIBLE_DEVICES"):gsub(",", "")
  local index = dist.device():match "%d+" + 1
  local cpus = io.open("/proc/self/status"):read("*a"):match "Cpus_allowed_list:%s*(%S+)"
  print(("%d %s %s %s"):format(dist.rank(), dist.hostname(), gpus:sub(index, index), cpus))']]

local function environment()
  local env = doubles.env(
    4,
    nil,
    { PATH = helper.build .. "/compat:" .. helper.build .. ":" .. os.getenv "PATH" }
  )
  env.LC_ALL = "C"
  return env
end

-- Submits a script, and gives the job's id and a function that reads its output.
local function submit(flags, script)
  local output = "/run/hosts/slurm-%j.out"
  local words = helper.join(
    { "sbatch", "--parsable", "--open-mode=append", "--output", output },
    helper.words(flags)
  )
  local id = hosts
    .must(words, { input = "#!/bin/bash\n" .. script .. "\necho status $?", env = environment() })
    :match "%d+"
  return id, function()
    return helper.read(output:gsub("%%j", id)) or ""
  end
end

local function await(read, pattern, count)
  local function has_come()
    return helper.count(read(), pattern) >= (count or 1)
  end
  assert.is_true(pcall(helper.wait_until, has_come, pattern, 60), read())
  return read()
end

local function expect_own_resources(output, ranks)
  local seen, found = {}, 0
  for host, gpu, cpu in ("\n" .. output):gmatch "%f[^\n]%d+ (node%d) (%d) (%d+)%f[\r\n]" do
    assert.is_nil(seen[host .. " gpu " .. gpu] or seen[host .. " cpu " .. cpu], output)
    seen[host .. " gpu " .. gpu], seen[host .. " cpu " .. cpu], found = true, true, found + 1
  end
  assert.equal(ranks, found, output)
end

after_each(function()
  hosts.expect_nothing_left()
end)

local EACH_NODE = "distrun --nproc-per-node 2 --bind core "
local EACH_TASK = "srun --cpu-bind=map_cpu:0,1 distrun "
local FIRST_NODE = "$(scontrol show hostnames | head -1)"

describe("each rank gets its own GPU and core", function()
  -- stylua: ignore
  for _, case in ipairs {
    { "-N2 --gres=gpu:2 --exclusive", EACH_NODE },
    { "-N2 --ntasks-per-node=4 --gpus-per-task=1", EACH_NODE },
    { "-N2 --ntasks-per-node=2 --gpus-per-node=2 --cpus-per-task=2", "SRUN_CPUS_PER_TASK=1 " .. EACH_NODE },
    { "-N2 -n6 --gpus-per-task=1", EACH_NODE },
    { "-N2 --gpus=8 --ntasks-per-gpu=1", EACH_NODE },
    { "-N1 -n4 --gpus-per-task=1 : -N1 -n4 --gres=gpu:2", EACH_NODE },
    { "-N2 --ntasks-per-node=1 --gpus-per-node=2 --exclusive", "srun " .. EACH_NODE },
    { "-N2 --ntasks-per-node=2 --gpus-per-node=2 --exclusive", EACH_TASK },
    { "-N2 --ntasks-per-node=2 --gpus-per-task=1 --exclusive", EACH_TASK, "--virtual-local-rank " },
    { "-N2 --ntasks-per-node=2 --gpus-per-task=1 --exclusive",
      EACH_TASK:gsub("distrun", "unshare -Urm distrun") .. "", "--virtual-local-rank " },
    { "-N2 --ntasks-per-node=1 --gpus-per-node=2 --exclusive", is_for_programs = true,
      "srun torchrun --nnodes 2 --nproc-per-node 2 --bind core --rdzv-backend c10d --rdzv-endpoint " .. FIRST_NODE },
  } do
    it(("from sbatch %s, with %s"):format(case[1], case[2]), function()
      local script = case[2] .. (case[3] or "") .. PROGRAM
      if case.is_for_programs then
        script = case[2] .. PROGRAM:gsub("^exec", " --no-python")
      end
      expect_own_resources(await(select(2, submit(case[1], script)), "status"), 4)
      if not case.is_for_programs then
        expect_own_resources(await(select(2, submit(case[1], case[2] .. SCRIPT)), "status"), 4)
      end
    end)
  end

  for _, flags in ipairs {
    "-N2 -n8 --gpus-per-task=1",
    "-N1 -n4 --gres=gpu:2 : -N1 -n4 --gpus-per-task=1",
  } do
    it("from salloc " .. flags, function()
      local words = helper.join(
        helper.words("salloc --quiet " .. flags),
        { "bash", "-c", EACH_NODE .. PROGRAM }
      )
      expect_own_resources(hosts.must(words, { env = environment() }), 4)
    end)
  end

  for flags, ranks in pairs { ["-N1 -n4 --gres=gpu:2"] = 2, ["-N2 -n8 --gres=gpu:2"] = 4 } do
    it("in the shell of srun --pty " .. flags, function()
      local env = environment()
      env.SHELL, env.JOB =
        "/bin/sh", "distrun -e 'print(dist.world_size() .. \" alone\")'; " .. EACH_NODE .. PROGRAM
      local shell = ([[srun --cpu-bind=none %s --pty bash -c '[ -t 0 ] && eval "$JOB"; true']]):format(
        flags
      )
      -- The input must stay open. At its end `script` types a key, whose echo would join a rank's line.
      local in_terminal = [[rm -f keys; mkfifo keys; exec script -qec "$0" /dev/null <>keys]]
      local output = hosts
        .must({ "sh", "-c", in_terminal, shell }, { env = env, cwd = "/run/hosts" })
        :gsub("%[%d%] ", "")
      assert.matches("1 alone", output)
      expect_own_resources(output, ranks)
    end)
  end
end)

describe("Slurm's warning signal", function()
  local COUNTER = [[exec python3 -c 'import os, signal, time
signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"warned\n"))
os.write(1, b"ready\n")
while True: time.sleep(0.01)']]

  -- stylua: ignore
  for _, case in ipairs {
    { "srun -n4 distrun " }, { "srun -n2 distrun --nproc-per-node 2 " }, { "distrun --nproc-per-node 2 " },
    { "exec distrun --nproc-per-node 2 ", "--batch" }, { "exec distrun --nproc-per-node 2 ", "--full" },
  } do
    it(("reaches each rank of %s once, with scancel %s"):format(case[1], case[2] or "alone"), function()
      local id, read = submit("-N2 --ntasks-per-node=2", case[1] .. COUNTER)
      finally(function()
        hosts.must { "scancel", id }
      end)
      await(read, "ready", 4)
      hosts.must { "scancel", "--signal=USR1", id, case[2] }
      await(read, "warned", 4)
      dist.sleep(1) -- No event says that a second copy will not come. distrun holds one for 0.2 s.
      assert.equal(4, helper.count(read(), "warned"), read())
    end)
  end
end)

it("a requeued job saves, and keeps the logs of its first run", function()
  local program = [[exec sh -c 'trap "echo saved; exit" TERM; echo run ${SLURM_RESTART_COUNT:-0}
    [ -n "$SLURM_RESTART_COUNT" ] || while :; do sleep 0.05; done']]
  local id, read =
    submit("-N2 --requeue", "distrun --nproc-per-node 1 --log-dir /run/hosts/requeue " .. program)
  await(read, "run 0", 2)
  hosts.must { "scontrol", "requeue", id }
  helper.wait_until(function()
    return hosts.must { "squeue", "--noheader", "--format=%T", "--job", id } == "PENDING\n"
  end, "Slurm to clean up")
  -- Slurm would now hold the job for two minutes. It must not start at once either, since Slurm
  -- kills a job that starts within the second in which its earlier credential was revoked.
  hosts.must { "scontrol", "update", "jobid=" .. id, "starttime=now+1" }
  await(read, "run 1", 2)
  await(read, "run 1\nstatus 0")
  local logs = hosts.must(
    { "sh", "-c", "grep -h '^[rs]' earlier/*/main/*/rank-1.log main/*/rank-1.log" },
    { cwd = "/run/hosts/requeue" }
  )
  assert.equal("run 0\nsaved\nrun 1\n", logs)
end)

for _, start in ipairs { "distrun --nproc-per-node 1 ", "srun distrun --nnodes 2 ", "srun distrun " } do
  it(("Slurm's SIGTERM reaches each rank of %s once, and ends the job"):format(start), function()
    local program = [[--max-restarts 1 exec python3 -c 'import os, signal, time
signals = []
signal.signal(signal.SIGTERM, lambda *_: signals.append(os.write(1, b"saving\n")))
os.write(1, b"ready\n")
while not signals: time.sleep(0.01)
time.sleep(1)']]
    local id, read = submit("-N2", start .. program)
    await(read, "ready", 2)
    hosts.must { "scancel", "--signal=TERM", id }
    local output = await(read, "status %d")
    assert.same(
      { 2, 2 },
      { helper.count(output, "ready\n"), helper.count(output, "saving\n") },
      output
    )
  end)
end

describe("in an allocation, a node that is", function()
  local PROGRAM_OF_TWO_ATTEMPTS = [[ --max-restarts 1 --nproc-per-node 1 exec sh -c '
    [ $TORCHELASTIC_RESTART_COUNT = 0 ] || exec echo rank $RANK $(uname -n)
    [ $RANK = 0 ] || %s; exec sleep 100']]
  local KILL_NODE = [[kill -KILL $(ps -o ppid= $PPID) $PPID]]
  local POLICY =
    [[echo 'return { failure = function(_, e) return { exclude = e.cause.hosts } end }' >/run/hosts/policy.lua
    distrun --policy /run/hosts/policy.lua ]]

  for title, case in pairs {
    ["lost gives its place to a spare"] = { "distrun --spares node3", KILL_NODE },
    ["excluded gives its place to a spare"] = { POLICY .. "--spares node3", "exit 3" },
    ["lost is left out with --min-nodes"] = {
      "distrun --min-nodes 2",
      "[ $RANK = 2 ] || " .. KILL_NODE,
    },
  } do
    it(title, function()
      local script = case[1] .. PROGRAM_OF_TWO_ATTEMPTS:format(case[2])
      local output = await(select(2, submit("-N3", script)), "\nstatus %d")
      assert.equal(2, helper.count(output, "rank %d node"), output)
      for _, line in ipairs { "rank 0 node1", "rank 1 node3", "status 0" } do
        assert.matches(line, output)
      end
    end)
  end
end)
