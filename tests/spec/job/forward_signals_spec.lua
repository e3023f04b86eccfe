-- Pre-emption: what a signal to distrun leaves the ranks time to do.
local dist = require "distrun"
local helper = require "support.helper"
local nodes = require "support.nodes"

local STUBBORN = { "exec", "sh", "-c", "trap '' TERM; echo ready; exec sleep 100" }

describe("SIGTERM", function()
  it("is followed by SIGKILL, which the report tells from an end in time", function()
    helper.in_folder(function(folder)
      local program = "[ $RANK = 0 ] || trap '' TERM; echo ready; exec sleep 100"
      local job = helper.start(
        nodes.on("a,b:2", "--grace=0.2", "--report", folder .. "/r", "exec", "sh", "-c", program)
      )
      job:expect("ready", 3):signal("sigterm"):finish()
      helper.expect(
        job,
        143,
        "note: ranks 1-2 were killed after the grace period of 200 ms; see --grace"
      )
      local ranks = dist.json.decode(helper.read(folder .. "/r")).ranks
      assert.same({ false, true }, { ranks[1].killed_after_grace, ranks[2].killed_after_grace })
    end)
  end)

  it("gives programs 30 s, and Lua ranks 10 s", function()
    local plans = require "support.plans"
    local program = { arguments = { "true" }, title = "true", is_command = true }
    assert.equal(30, plans.make({ options = {}, program = program }).grace)
    assert.equal(10, plans.make({ options = {} }).grace)
  end)

  it("leaves as long as torchrun's flag or variable says", function()
    for flag, env in pairs {
      ["--shutdown-timeout=0.1"] = {},
      ["--no-tag"] = { TORCH_ELASTIC_SHUTDOWN_TIMEOUT = "0.1" },
    } do
      local job = helper.start(helper.join({ flag }, STUBBORN), { env = env })
      helper.expect(job:expect("ready"):signal("sigterm"):finish(), 143, "grace period of 100 ms")
    end
  end)

  it("leaves a launch its own grace, though the script has a supervisor with less", function()
    local code = [[dist.launch { grace = 60, { name = "a", command = { "sh", "-c",
      "trap 'sleep 1.5; echo saved; exit' TERM; echo ready; sleep 100 & wait" } } }]]
    local job = helper.start_code(nil, code, "--grace=0", "--time-limit=100")
    assert.matches("saved", job:expect("ready"):signal("sigterm"):finish().stdout)
  end)

  for name, wrapper in pairs {
    ["Python rank"] = {},
    ["Python rank behind a shell"] = { "sh", "-c", '"$@"; true', "-" },
  } do
    it("spares the helpers of a " .. name .. " until it has saved", function()
      local code = [[
import signal, subprocess, time
worker = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
def save(*_):
    time.sleep(0.3)
    print(worker.communicate(b"saved")[0].decode())
    exit()
signal.signal(signal.SIGTERM, save)
print("ready", flush=True)
while True: time.sleep(0.05)]]
      local job = helper.start(helper.join({ "-n2", "exec" }, wrapper, { "python3", "-c", code }))
      assert.equal(
        2,
        helper.count(job:expect("ready", 2):signal("sigterm"):finish().stdout, "saved")
      )
    end)
  end

  describe("to a node other than the first", function()
    local PROGRAM =
      { "exec", "sh", "-c", "echo ready; [ $TORCHELASTIC_RESTART_COUNT = 1 ] || exec sleep 100" }

    it("is named", function()
      local start = nodes.meeting(2)
      local first, second = start(0, PROGRAM), start(1, PROGRAM)
      second:expect("ready"):signal "sigterm"
      helper.expect(first:finish(), 143, "job stopped: distrun received SIGTERM on node 1 (")
      helper.expect(second:finish(), 143)
    end)

    it("is the loss of that node, if the job may restart", function()
      local start = nodes.meeting(2)
      local first, second =
        start(0, helper.join({ "--max-restarts=1" }, PROGRAM)), start(1, PROGRAM)
      helper.expect(second:expect("ready"):signal("sigterm"):finish(), 143, "has left the job")
      helper.expect(start(1, PROGRAM):finish(), 0)
      helper.expect(first:finish(), 0, "restart 1 of 1, since distrun received SIGTERM on node 1")
    end)
  end)
end)

describe("a program", function()
  it("is ended by a signal that --signals-to-handle names", function()
    local program = "trap 'echo warned' USR1; echo ready; sleep 100 & wait; exec sleep 100"
    local job =
      helper.start { "--signals-to-handle=SIGUSR1", "--grace=0.5", "exec", "sh", "-c", program }
    helper.expect(job:expect("ready"):signal("sigusr1"):finish(), 138, "distrun received SIGUSR1")
    assert.matches("warned", job.stdout)
  end)

  it("is ended in good order by any such signal", function()
    local job = helper.start(helper.join({ "--signals-to-handle=SIGALRM" }, STUBBORN))
    helper.expect(job:expect("ready"):signal("sigalrm"):finish(), 142, "distrun received SIGALRM")
  end)

  it("is still started after a warning that comes while the nodes meet", function()
    local start, arguments = nodes.meeting(2), { "--notice=0.05", "exec", "true" }
    local first = start(0, arguments):expect("still waiting", 1, "stderr"):signal "sigusr1"
    helper.expect(start(1, arguments):finish(), 0)
    helper.expect(first:finish(), 0)
  end)

  it("is restarted after status 75", function()
    local program = "[ $TORCHELASTIC_RESTART_COUNT = 1 ] || exit 75"
    helper.expect(
      helper.run { "--max-restarts=1", "exec", "sh", "-c", program },
      0,
      "restart 1 of 1"
    )
  end)
end)
