-- Unmodified PyTorch programs: each fault is named with its rank and line, and nothing else fails.
local dist = require "distrun"
local helper = require "support.helper"
local hosts = require "support.hosts"

local FOLDER = helper.root .. "/tests/interop/pytorch"
local OLD_PYTHON = hosts.tools .. "/torch_old/bin/python"
local TRAINERS_PYTHON = hosts.tools .. "/trainers/bin/python"
local ONE_NODE, TWO_NODES = { "-n", "3" }, { "--hosts=node1,node2:2" }
local EVERY_RANK = { 0, 1, 2 }

-- The kind of each fault of faults.py, and a text of its report. The culprit is rank 1 by default.
-- Those with `has_no_line` leave none, or end on a line that depends on timing or on the version.
local FAULTS = {
  skipped_call = { "mismatch", "ranks 0,2  all_reduce(1 x f32, sum)" },
  skipped_like_call = { "mismatch", "rank 1     barrier()" },
  count = { "mismatch", "rank 1     all_reduce(1000 x f32, sum)" },
  majority_comes_late = { "mismatch", "ranks 0,2  broadcast(1024 x f32, root 0)" },
  dtype = { "mismatch", "rank 1     all_reduce(8 x i32, sum)" },
  op = { "mismatch", "rank 1     all_reduce(8 x f32, max)" },
  root = { "mismatch", "rank 1     broadcast(8 x f32, root 1)" },
  in_subgroup = { "mismatch", "call 1 of group 1" },
  objects = { "mismatch", "ranks 0,2  all_gather(1 x i64)" },
  functional = { "mismatch", "rank 1     all_reduce(3 x f32, sum)" },
  compiled = { "mismatch", "rank 1     all_reduce(3 x f32, sum)  faults.py:", has_no_line = true },
  dtensor = { "mismatch", "rank 1     all_gather(4 x f64)" },
  fsdp = { "mismatch", "rank 1     all_gather(30 x f32)", needs_new_torch = true },
  no_metric = { "mismatch", "rank 1     all_reduce(72 x f32, sum)" },
  fewer_batches_then_barrier = { "mismatch", "ranks 0,2  all_reduce(72 x f32, sum)" },
  call_in_finally = {
    "mismatch",
    "while handling ValueError: the real cause",
    needs_new_torch = true,
  },
  crossed_groups = { "deadlock", "all_reduce(8 x f32, sum) in group 2", ranks = EVERY_RANK },
  crossed_waits = { "deadlock", "rank 2  barrier()", ranks = { 0, 1 } },
  all_receive = { "deadlock", "rank 1  recv(8 x f32, from 2)", ranks = EVERY_RANK },
  all_send = { "deadlock", "rank 1  send(8 x f32, to 2)", ranks = EVERY_RANK },
  lone_new_group = { "deadlock", "new_group() in group 1", ranks = { 0, 1 } },
  fewer_batches = { "peer_exited", "needs rank 1, which has already finished" },
  exit_before_init = { "peer_exited", "init_process_group() in group world", has_no_line = true },
  hang = { "timeout", "in __getitem__", option = "--timeout=4" },
  worker_hangs = { "timeout", "in a child process:", option = "--timeout=4" },
  holds_gil = { "timeout", "in holds_gil", option = "--timeout=4" },
  stopped = { "timeout", "stopped by a signal", option = "--timeout=4" },
  held_up_in_turn = { "timeout", "recv(1 x f32, from 1)", option = "--timeout=4" },
  hang_before_init = { "timeout", "init_process_group()", option = "--timeout=4" },
  polled = { "timeout", "waiting for rank 1", option = "--timeout=4" },
  any_sender = { "timeout", "waiting for rank 1", option = "--timeout=4" },
  monitored = { "timeout", "timed out waiting for rank 1" },
  library_timeout = { "timeout", "timed out waiting for rank 1" },
  -- The variable makes Python write a line for each import, so that a slow start is no stall.
  stall = {
    "stall",
    "no rank has made a call",
    option = "--stall-timeout=5 --env=PYTHONPROFILEIMPORTTIME=1",
  },
  bad_shape = { "exit", "RuntimeError: mat1 and mat2 shapes cannot be multiplied" },
  gives_up = { "exit", "SystemExit: the loss is NaN" },
  slow_cleanup = { "exit", "ValueError: the real cause" },
  worker_raises = { "exit", "OSError: a corrupt shard" },
  worker_killed = { "exit", "DataLoader worker", has_no_line = true },
  slow_exit = { "error", "did not exit: ValueError: the real cause", option = "--grace=1" },
  killed = { "signal", "rank 1 was killed by SIGKILL" },
  crash = { "signal", "rank 1 was killed by SIGSEGV\n" },
  aborts = { "signal", "rank 1 was killed by SIGABRT\n" },
  stale_error = { "signal", "rank 1 was killed by SIGSEGV\n" },
}

-- Each job takes seconds to import PyTorch. So the usual run has every fault in one setting, and one of
-- each kind with the other version and layout. DISTRUN_TEST_ALL_SETTINGS runs every fault in all four.
local SETTINGS = {
  { "the latest PyTorch on one node", hosts.python, ONE_NODE },
  { "PyTorch 2.4 on two nodes", OLD_PYTHON, TWO_NODES },
}
local SAMPLE =
  "count dtensor crossed_groups fewer_batches worker_hangs stall slow_cleanup slow_exit crash"
if os.getenv "DISTRUN_TEST_ALL_SETTINGS" then
  SETTINGS[3] = { "the latest PyTorch on two nodes", hosts.python, TWO_NODES }
  SETTINGS[4] = { "PyTorch 2.4 on one node", OLD_PYTHON, ONE_NODE }
else
  SETTINGS[2].faults = {}
  for name in SAMPLE:gmatch "%S+" do
    SETTINGS[2].faults[name] = assert(FAULTS[name])
  end
end

local function find_marked_line(fault)
  local number = 0
  for line in io.lines(FOLDER .. "/faults.py") do
    number = number + 1
    if (line:match "%S  #( .*)" or ""):gsub("$", " "):find(" " .. fault .. " ", 1, true) then
      return "faults.py:" .. number
    end
  end
  error("no line is marked with " .. fault)
end

-- Runs a command line in which FOLDER stands for a fresh folder, and reads the files it leaves there.
local function run(python, ...)
  local words, job = helper.join(...), nil
  helper.in_folder(function(folder)
    for i, word in ipairs(words) do
      words[i] = word:gsub("FOLDER", folder)
    end
    job = hosts.run(words, { cwd = FOLDER, env = { PYTHON_EXEC = python } })
    for _, name in ipairs { "report", "trace" } do
      local text = helper.read(("%s/%s.json"):format(folder, name))
      job[name] = text and dist.json.decode(text)
    end
  end)
  return job
end

local DISTRUN = { helper.binary, "--report=FOLDER/report.json" }

local function expect_fault(job, name)
  local fault, report = FAULTS[name], job.report
  assert.same(
    { fault[1], fault.ranks or { 1 } },
    { report.cause.kind, report.cause.ranks },
    (job.stderr:gsub("[^\n]*import time:[^\n]*\n", ""))
  )
  local text = job.stderr:match "distrun: job .*"
  assert.matches(fault[2], text, 1, true)
  if not fault.has_no_line then
    assert.equal(find_marked_line(name), report.ranks[2].location, text)
    assert.matches(find_marked_line(name), text, 1, true)
  end
  assert.is_true(job.code ~= 0 and not text:find "this one is handled", text)
end

after_each(function()
  hosts.expect_nothing_left()
end)

for _, setting in ipairs(SETTINGS) do
  local title, python, layout = unpack(setting)

  describe(title, function()
    for name, fault in pairs(setting.faults or FAULTS) do
      if fault.needs_new_torch and python == OLD_PYTHON then
        pending("names " .. name .. ", which needs a later PyTorch or Python")
      else
        it("names " .. name, function()
          local options = helper.words(fault.option or "")
          expect_fault(run(python, DISTRUN, layout, options, { "faults.py", name }), name)
        end)
      end
    end

    it("ends a world just after a call, and keeps none of its descriptors", function()
      local job = run(python, DISTRUN, { "-n2", "--stall-timeout=30", "teardown.py", "FOLDER" })
      assert.equal("leaked 0\nleaked 0\n", helper.expect(job, 0).stdout)
    end)

    it("lets healthy programs finish, and has seen their calls", function()
      local options = { "--env=STORE_FILE=FOLDER/store", "--notice=500ms", "healthy.py" }
      local job = helper.expect(run(python, DISTRUN, layout, options), 0, "for rank 1")
      assert.equal(3, helper.count(job.stdout, "finished"))
      assert.matches("^barrier", job.report.ranks[1].last_call)
    end)
  end)
end

describe("a PyTorch program", function()
  local TRAIN = { "-n", "2", "../train.py" }

  for _, launcher in ipairs { "srun -N3 --quiet", "srun -N2 -n3 --quiet" } do
    it("has its mismatch and its deadlock named under " .. launcher, function()
      for _, name in ipairs { "count", "all_receive" } do
        local job = run(hosts.python, helper.words(launcher), DISTRUN, { "faults.py", name })
        expect_fault(job, name)
      end
    end)
  end

  it("is observed behind a wrapper in Python", function()
    local wrapper = "import subprocess, sys; subprocess.check_call([sys.executable, *sys.argv[1:]])"
    for _, name in ipairs { "count", "slow_cleanup" } do
      local command = { "exec", hosts.python, "-c", wrapper, "faults.py", name }
      expect_fault(run(nil, DISTRUN, ONE_NODE, command), name)
    end
  end)

  it("has the right cause, or none, in a short run of the stress test", function()
    local stress = { helper.binary, "--timeout=0", "--notice=0", "-n", 2, "tests/stress.lua", 6, 1 }
    local output = hosts.must(helper.join(stress, { hosts.python }))
    assert.equal("6 faulty and 6 healthy jobs, of which 0 ended wrongly\n", output)
  end)

  it("has the faults of the GPU check named on Gloo too", function()
    for fault, kind in pairs { mismatch = "mismatch", hang = "timeout" } do
      local job =
        run(hosts.python, DISTRUN, ONE_NODE, { "--timeout=4", "../../gpu_faults.py", fault })
      assert.same({ kind, { 1 } }, { job.report.cause.kind, job.report.cause.ranks }, job.stderr)
    end
  end)

  it("is observed in a standby too", function()
    local code = [[
import os, sys, time
is_ready = "torch.distributed" in sys.modules
import torch, torch.distributed as dist
dist.init_process_group("gloo")
if not is_ready:  # The starter's other children are the standby, and for rank 0 the store.
    count = 2 + (dist.get_rank() == 0)
    def has_standby_with_torch():
        children = open("/proc/{0}/task/{0}/children".format(os.getppid())).read().split()
        return sum("libtorch" in open(f"/proc/{child}/maps").read() for child in children) == count
    while not has_standby_with_torch():
        time.sleep(0.1)
    dist.barrier(), sys.exit(3)
dist.all_reduce(torch.ones(1 + (dist.get_rank() == 1)))]]
    local flags = { "--standby", "--max-restarts=1", "exec", hosts.python, "-c", code }
    local cause = run(nil, DISTRUN, TWO_NODES, flags).report.cause
    assert.same({ "mismatch", { 1 } }, { cause.kind, cause.ranks })
  end)

  it("does not stall while it only makes groups", function()
    local code = [[
import time, torch.distributed as dist
dist.init_process_group("gloo")
for _ in range(28):
    dist.new_group(), time.sleep(0.25)
dist.destroy_process_group()]]
    local flags = { "-n2", "--stall-timeout=5", "--env=PYTHONPROFILEIMPORTTIME=1" }
    local job = run(nil, DISTRUN, flags, { "exec", hosts.python, "-c", code })
    assert.equal(0, job.code, job.stderr:match "distrun: .*")
  end)

  it("has the host and the exception of its cause", function()
    local cause =
      run(hosts.python, DISTRUN, TWO_NODES, { "faults.py", "slow_cleanup" }).report.cause
    assert.same({ "node2" }, cause.hosts)
    assert.same({ type = "ValueError", message = "the real cause" }, cause.exception)
  end)

  it("has its calls in the trace", function()
    local job = helper.expect(run(hosts.python, DISTRUN, { "--trace=FOLDER/trace.json" }, TRAIN), 0)
    local gradients = { [0] = 0, 0 }
    for _, event in ipairs(job.trace.traceEvents or job.trace) do
      if event.args and event.args.call == "all_reduce(2 x f32, sum)" then
        assert.matches("train.py:%d+$", event.args.location)
        gradients[event.pid] = gradients[event.pid] + 1
      end
    end
    assert.same({ [0] = 40, 40 }, gradients)
  end)

  for action, kind in pairs {
    kill = "signal",
    exit = "peer_exited",
    error = "exit",
    hang = "timeout",
  } do
    it("can be given the fault " .. action, function()
      local options = { "--timeout=4", "--inject=rank=1,call=9,action=" .. action }
      local job = run(hosts.python, DISTRUN, options, TRAIN)
      assert.same({ kind, { 1 } }, { job.report.cause.kind, job.report.cause.ranks }, job.stderr)
    end)
  end

  it("has its straggler named once", function()
    local job = run(hosts.python, DISTRUN, { "--inject=rank=1,action=delay,seconds=250ms" }, TRAIN)
    assert.equal(1, helper.count(helper.expect(job, 0).stderr, "rank 1 is a straggler"))
  end)

  it("shows how far its devices are, from the counters of the flight recorder", function()
    -- Gloo's recorder has the format of NCCL's.
    local code = [[
import torch, torch.distributed as dist
c10d = torch._C._distributed_c10d
c10d._dump_nccl_trace_json = c10d._dump_fr_trace_json
dist.init_process_group("gloo")
dist.barrier()
dist.barrier() if dist.get_rank() == 0 else __import__("time").sleep(1000)]]
    local job = run(nil, DISTRUN, { "-n", "2", "--timeout=4", "exec", hosts.python, "-c", code })
    helper.expect(job, 1, "NCCL has finished 1 of 2 calls of group 0")
  end)

  it("is not harmed by 1,000 requests for its stacks", function()
    helper.in_folder(function(folder)
      local arguments = { "-n", "2", "exec", hosts.python, FOLDER .. "/busy.py", folder .. "/stop" }
      local job = helper.start(arguments):expect("training", 2)
      local with_stack = 0
      for _ = 1, 1000 do
        local ranks =
          dist.json.decode(hosts.must { helper.binary, "status", job.pid, "--json" }).ranks
        with_stack = with_stack + (tostring(ranks[2].traceback):find "busy.py" and 1 or 0)
      end
      helper.write(folder .. "/stop", "")
      assert.not_matches("File ", helper.expect(job:finish(), 0).stderr)
      assert.is_true(with_stack > 900, with_stack)
    end)
  end)
end)

describe("training gives the same losses as under torchrun", function()
  local function results(job)
    local lines = {}
    for line in helper.expect(job, 0).stdout:gmatch "result %d [%d.e-]+" do
      lines[#lines + 1] = line
    end
    table.sort(lines)
    assert.equal(2, #lines, job.stdout)
    return lines
  end

  for _, case in ipairs {
    { "ddp", OLD_PYTHON },
    { "compiled_ddp", hosts.python },
    { "fsdp", hosts.python },
    { "hugging_face", TRAINERS_PYTHON },
    { "lightning", TRAINERS_PYTHON },
  } do
    local name, python = unpack(case)
    it("with " .. name, function()
      local program = { "--nproc-per-node=2", "trainers.py", name, "FOLDER" }
      local torchrun = { python, "-m", "torch.distributed.run", "--master-addr=127.0.0.1" }
      local ours = run(python, DISTRUN, program)
      assert.same(results(run(python, torchrun, program)), results(ours))
      assert.equal("barrier()", ours.report.ranks[2].last_call)
    end)
  end
end)
