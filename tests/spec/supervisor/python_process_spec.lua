-- What distrun sees of Python ranks without PyTorch, and that their programs do not notice it.
local dist = require "distrun"
local helper = require "support.helper"
local nodes = require "support.nodes"

local PYTHON = "/usr/bin/python3"
local PRELUDE = "import atexit, ctypes, logging, os, signal, subprocess, sys, threading, time; "
  .. 'RANK = int(os.environ["RANK"])\n'

-- Runs `text` as job.py from its second line on. Options: arguments, command, files and env.
local function run(text, options)
  options = options or {}
  local job
  helper.in_folder(function(folder)
    helper.write(folder .. "/job.py", PRELUDE .. text)
    for name, content in pairs(options.files or {}) do
      helper.write(folder .. "/" .. name, content)
    end
    local arguments = helper.join(
      options.arguments or { "-n", "1" },
      { "--report=report.json", "exec" },
      options.command or { PYTHON, "job.py" }
    )
    job = helper.run(arguments, { cwd = folder, env = options.env, patience = 5 })
    job.report = dist.json.decode(helper.read(folder .. "/report.json"))
    job.text = job.stderr:match "distrun: job .*" or ""
  end)
  return job
end

describe("the cause of a Python rank", function()
  local HANDLED = 'try: raise OSError("handled")\nexcept OSError: logging.exception("again")\n'

  for name, case in pairs {
    ["an exception"] = { "raise KeyError('é')", "KeyError", "'é'" },
    ["an exception that goes to the program's hook"] = {
      "sys.excepthook = lambda *_: None; 1 / 0",
      "ZeroDivisionError",
      "division by zero",
    },
    ["an exit with a text"] = { "sys.exit('no data')", "SystemExit", "no data" },
  } do
    it("is " .. name, function()
      local report = run(HANDLED .. case[1]).report
      assert.same({ type = case[2], message = case[3] }, report.cause.exception)
      assert.same({ "exit", { dist.hostname() } }, { report.cause.kind, report.cause.hosts })
      assert.equal("job.py:4", report.ranks[1].location)
    end)
  end

  for name, code in pairs {
    ["a crash"] = "ctypes.string_at(0)",
    ["SIGKILL"] = "os.kill(os.getpid(), 9)",
    ["an exit at once"] = "os._exit(3)",
    ["a caught exit"] = "try: sys.exit('handled')\nexcept SystemExit: pass\nos._exit(3)",
    ["a thread's exception"] = "t = threading.Thread(target=sys.exit, args=['handled']); t.start(); t.join(); os._exit(3)",
    ["a child's exception"] = "subprocess.run([sys.executable, '-c', 'raise OSError(\"handled\")']); os._exit(3)",
  } do
    it("is no handled exception after " .. name, function()
      local job = run(HANDLED .. code)
      assert.equal(dist.json.null, job.report.cause.exception)
      assert.not_matches("handled", job.text)
    end)
  end

  it("has the stack of a crash, also if the program has enabled faulthandler itself", function()
    for _, start in ipairs { "", "import faulthandler; faulthandler.enable()" } do
      local job =
        run(start .. "\ndef load(): ctypes.string_at(0)\nload()", { arguments = { "-n", "2" } })
      assert.matches("SIGSEGV\n.*job.py:3: in load\n.*job.py:4: in <module>", job.text)
    end
  end)

  it("is the rank that raised first, even if it exits last", function()
    local text = [[
if RANK == 1:
    atexit.register(lambda: (os.mkdir("raised"), time.sleep(1000)))
    raise ValueError("a bad shard")
while not os.path.exists("raised"): time.sleep(0.01)
raise OSError("a later error")]]
    local cause = run(text, { arguments = { "-n", "2" } }).report.cause
    assert.same({ { 1 }, "a bad shard" }, { cause.ranks, cause.exception.message })
  end)

  it("is that of the last step of a shell script", function()
    local script = ("%s -c 'raise OSError'; %s job.py; exit $?"):format(PYTHON, PYTHON)
    local job = run("raise ValueError", { command = { "sh", "-c", script } })
    assert.equal("ValueError", job.report.cause.exception.type)
  end)

  it("comes from the error file of a rank that is not observed", function()
    local text = [[
import json
json.dump({"message": {"message": "OSError: full"}}, open(os.environ["TORCHELASTIC_ERROR_FILE"], "w"))
sys.exit(1)]]
    local job = run(text, { arguments = { "-n", "1", "--observe=off" } })
    assert.same({ type = "OSError", message = "full" }, job.report.cause.exception)
  end)

  it("says why it knows less of a rank that has kept the module out", function()
    local job = run("raise ValueError", { command = { PYTHON, "-I", "job.py" } })
    assert.matches("rank 0 did not load distrun's Python module", job.text)
  end)
end)

describe("--stall-timeout", function()
  for name, code in pairs {
    ["computes"] = "sum(1 for _ in iter(int, 1))",
    ["is blocked in C"] = "ctypes.CDLL(None).pause()",
    ["holds the GIL"] = "ctypes.PyDLL(None).sleep(1000)",
  } do
    it("sets a rank apart that " .. name .. ", on another node", function()
      local text = ("def work(): %s\nif RANK == 2: work()\ntime.sleep(1000)"):format(code)
      local job = run(text, { arguments = nodes.on("a:2,b", "--stall-timeout=1500ms") })
      assert.same({ "stall", { 2 } }, { job.report.cause.kind, job.report.cause.ranks }, job.text)
      assert.matches("ranks 0%-1 +running  job.py:4\n.*job.py:2: in work", job.text)
    end)
  end

  it("ends any silent program, and blames none of equal ranks", function()
    local options =
      { arguments = { "-n", "2", "--stall-timeout=200ms" }, command = { "sleep", "1000" } }
    local cause = run("", options).report.cause
    assert.same({ "stall", {} }, { cause.kind, cause.ranks })
  end)

  it("ends Lua ranks that make no call, and shows where they are", function()
    local job = helper.run_code(2, "dist.barrier() dist.sleep(1000)", "--stall-timeout=300ms")
    helper.expect(job, 1, "no rank has made a call", "blocked in sleep()")
  end)

  it("lets a job run for longer while it makes calls or writes", function()
    for _, step in ipairs { "dist.barrier()", "print(i)" } do
      local code = ("for i = 1, 60 do %s dist.sleep(0.025) end"):format(step)
      helper.expect(helper.run_code(2, code, "--stall-timeout=1s"), 0)
    end
  end)
end)

describe("an observed program", function()
  local function prints(expected, text, options)
    local job = helper.expect(run(text, options), 0)
    assert.same({ expected, "" }, { job.stdout, job.stderr })
  end

  it("has its own sitecustomize, path and threads", function()
    local text =
      "import sitecustomize; print(sitecustomize.MARK, threading.active_count(), sys.path)"
    local options = { files = { ["sitecustomize.py"] = "MARK = 7" }, env = { PYTHONPATH = "." } }
    local observed = run(text, options).stdout
    options.arguments = { "-n", "1", "--observe=off" }
    local function without_folder(output)
      return (output:gsub("distrun%-test%-%w+", ""))
    end
    assert.matches("^7 1 ", observed)
    assert.equal(without_folder(run(text, options).stdout), without_folder(observed))
  end)

  it("gets its signals on its own threads", function()
    prints(
      "handled\nwaited\n",
      [[
signal.signal(signal.SIGUSR1, lambda *_: print("handled"))
os.kill(os.getpid(), signal.SIGUSR1)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
os.kill(os.getpid(), signal.SIGUSR2)
signal.sigwait([signal.SIGUSR2])
print("waited")]]
    )
  end)

  it("can fork, close all descriptors, and start workers in every way", function()
    prints(
      "3\n[1] [1] [1]\n",
      [[
import multiprocessing
if __name__ == "__main__":
    if os.fork() == 0:
        os.closerange(3, 1000)
        sys.exit(3)
    print(os.waitstatus_to_exitcode(os.wait()[1]))
    results = []
    for way in ("fork", "spawn", "forkserver"):
        with multiprocessing.get_context(way).Pool(2) as pool:
            results.append(pool.map(abs, [-1]))
    print(*results)]]
    )
  end)
end)

it("status shows a Python rank's stack, its use of the machine and its last output", function()
  local code = "import time\nprint('step 7', flush=True)\ndef load(): time.sleep(1000)\nload()"
  local job = helper.start({ "-n", "2", "exec", PYTHON, "-c", code }):expect("step 7", 2)
  local rank
  job:wait_for(function()
    rank = dist.json.decode(helper.run({ "status", tostring(job.pid), "--json" }).stdout).ranks[1]
    return rank.location == "<string>:3"
  end, "the sleep")
  job:signal("sigterm"):finish()
  assert.same({ 0, "step 7" }, { rank.calls, rank.last_output })
  assert.is_true(rank.rss > 2 ^ 20 and rank.cpu_percent >= 0 and rank.silent_for >= 0)
  assert.matches("in load", rank.traceback)
end)
