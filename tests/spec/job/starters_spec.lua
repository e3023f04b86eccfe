-- --standby, with a small package in the place of PyTorch. tests/interop has the real one.
local helper = require "support.helper"
local nodes = require "support.nodes"

-- The last module leaves a file once a process has loaded it.
local TORCH = "import os\nTHREADS = os.environ.get('THREADS')\n"
local LATE = [[import os
open("%s/loaded-%s-%d" % (os.environ["FOLDER"], os.environ["RANK"], os.getpid()), "w").close()]]

-- An attempt fails once the standbys of all ranks have loaded everything.
local PROGRAM = [[import glob, os, sys, time
was_ready = "torch.late" in sys.modules
os.environ["THREADS"] = "7"
import torch, torch.late
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
print(attempt, was_ready, torch.THREADS, os.environ.get("X"), "DISTRUN_STANDBY" in os.environ, flush=True)
if attempt < int(os.environ["TORCHELASTIC_MAX_RESTARTS"]):
    while len(glob.glob(os.environ["FOLDER"] + "/loaded-*")) < (attempt + 2) * int(os.environ["WORLD_SIZE"]):
        time.sleep(0.01)
    print("standing by", file=sys.stderr, flush=True)
    time.sleep(float(os.environ.get("LINGER", 0)))
    sys.exit(3)
]]

local function with_torch(body)
  helper.in_folder(function(folder)
    helper.expect(helper.shell("mkdir -p lib/torch", { cwd = folder }), 0)
    helper.write(folder .. "/lib/torch/__init__.py", TORCH)
    helper.write(folder .. "/lib/torch/late.py", LATE)
    body(function(flags, program, input)
      helper.write(folder .. "/train.py", program or PROGRAM)
      local usual =
        { "--standby", "-x", "FOLDER=" .. folder, "-x", "PYTHONPATH=" .. folder .. "/lib" }
      return helper.start(helper.join(usual, flags), { cwd = folder, input = input })
    end, folder)
  end)
end

for place, flags in pairs { ["one node"] = { "-n2" }, ["several nodes"] = nodes.on "a,b" } do
  it(
    "each restart on " .. place .. " finds its modules loaded, with the program's variables",
    function()
      with_torch(function(start)
        local job = start(helper.join(flags, { "--max-restarts=2", "--show=1", "train.py" }))
        assert.equal(
          "0 False 7 None False\n1 True 7 None False\n2 True 7 None False\n",
          helper.expect(job:finish(), 0).stdout
        )
      end)
    end
  )
end

it("a standby gets the input, reads the script anew, and is observed", function()
  with_torch(function(start)
    local edit =
      [[open("train.py", "w").write("import sys; raise KeyError(input(), 'torch' in sys.modules)"); ]]
    local program = PROGRAM:gsub("sys.exit", edit .. "%0")
    local job = start({ "-n1", "--max-restarts=1", "train.py" }, program, "typed\n")
    helper.expect(job:finish(), 1, "status 1: KeyError: ('typed', True)")
  end)
end)

it(
  "a standby imports with the script's path, and without the variables that it has removed",
  function()
    with_torch(function(start, folder)
      helper.shell(
        "cp -r lib own && echo 'THREADS = \"own\", THREADS' >>own/torch/__init__.py",
        { cwd = folder }
      )
      local program = PROGRAM:gsub(
        'os.environ%["THREADS"%] = "7"',
        'del os.environ["THREADS"]; sys.path.insert(0, "own")'
      )
      local job = start({ "-n1", "--max-restarts=1", "-x", "THREADS=3", "train.py" }, program)
      assert.matches("1 True ('own', None)", helper.expect(job:finish(), 0).stdout, 1, true)
    end)
  end
)

it("an attempt whose variables differ starts afresh", function()
  with_torch(function(start, folder)
    helper.write(
      folder .. "/policy.lua",
      "return { failure = function() return { env = { X = 'x' } } end }"
    )
    local job = start { "-n1", "--max-restarts=1", "--policy=policy.lua", "train.py" }
    assert.equal("0 False 7 None False\n1 False 7 x False\n", helper.expect(job:finish(), 0).stdout)
  end)
end)

it("an attempt whose standby has died starts afresh", function()
  with_torch(function(start)
    local kill =
      [[os.kill(*{int(name.split("-")[-1]) for name in glob.glob("loaded-*")} - {os.getpid()}, 9); ]]
    local job =
      start({ "-n1", "--max-restarts=1", "train.py" }, (PROGRAM:gsub("sys.exit", kill .. "%0")))
    assert.matches("\n1 False", helper.expect(job:finish(), 0).stdout)
  end)
end)

it("a Python that ignores our module never runs the program early", function()
  with_torch(function(start)
    local code =
      "import time; open('runs', 'a').write('x'); time.sleep(1.5); print(open('runs').read())"
    local job = start { "-n1", "--max-restarts=1", "exec", "python3", "-I", "-c", code }
    assert.equal("x\n", helper.expect(job:finish(), 0).stdout)
  end)
end)

it("what a rank has left behind is gone before the next attempt", function()
  with_torch(function(start)
    local program = [[import os, socket, sys, time
server = socket.create_server(("127.0.0.1", int(os.environ["MASTER_PORT"])))
if os.fork() == 0:
    os.setsid(), time.sleep(100)
sys.exit(os.environ["TORCHELASTIC_RESTART_COUNT"] != "5")]]
    local port = "--master-port=" .. require("distrun").free_port()
    helper.expect(start({ "-n1", port, "--max-restarts=5", "train.py" }, program):finish(), 0)
  end)
end)

for _, signal in ipairs { "sigint", "sigkill" } do
  it(signal .. " leaves no standby", function()
    with_torch(function(start)
      local job = start { "-n2", "--max-restarts=1", "-x", "LINGER=100", "train.py" }
      job:expect("standing by", 2, "stderr"):signal(signal):finish(signal == "sigkill" and 5 or 0)
      assert.equal(signal == "sigint" and 130 or 137, job.code)
    end)
  end)
end

for line, refusal in pairs {
  ["exec python3"] = "needs --max-restarts",
  ["--max-restarts=1 exec bash run.sh"] = "no wrapper",
  ["--max-restarts=1 -n2 -e x=1"] = "needs a Python script",
  ["--max-restarts=1 --observe=off exec python3"] = "--observe off",
} do
  it("--standby is refused with " .. line, function()
    helper.expect(helper.run(helper.words("--standby " .. line)), 2, refusal)
  end)
end
