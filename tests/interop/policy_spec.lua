-- Real DDP training through faults of ranks and hosts. DISTRUN_TEST_FAULTS sets how many.
local dist = require "distrun"
local helper = require "support.helper"
local hosts = require "support.hosts"

local FAULTS = tonumber(os.getenv "DISTRUN_TEST_FAULTS") or 6
-- The job needs more spares than there are simulated hosts. So each name is the first host that is free.
local SSH = [[for node in node1 node2 node3; do
  flock --nonblock --conflict-exit-code 99 /run/hosts/$node.lock ssh $node "$2"
  status=$?
  [ $status = 99 ] || exit $status
done
exit 255]]

local function signal_node(name, node)
  local script = [[for pid in $(ip netns pids $1); do
    case $(cat /proc/$pid/comm) in sshd | slurmd) ;; *) kill -$0 $pid ;; esac
  done]]
  dist.run { "sh", "-c", script, name, node }
end

-- Each gets a rank's host and pid, and may give a function that repairs the host.
local KINDS = {
  function(_, pid)
    hosts.must { "kill", "-KILL", pid }
  end,
  function(_, pid)
    hosts.must { "kill", "-STOP", pid }
  end,
  function(node)
    signal_node("KILL", node)
  end,
  function(node)
    signal_node("STOP", node)
    return function()
      signal_node("KILL", node)
    end
  end,
  function(node)
    hosts.must { "ip", "link", "set", node, "down" }
    return function()
      hosts.must { "ip", "link", "set", node, "up" }
    end
  end,
  function(node)
    signal_node("TERM", node)
  end,
}

local function train(folder, faults)
  local weights, repair, victim, struck = nil, nil, 0, -1
  local attempt = 0
  local outcome = dist.launch {
    hosts = "a,b",
    spares = "spare[1-99]",
    ssh = "sh " .. helper.write(folder .. "/ssh", SSH),
    max_restarts = faults,
    heartbeat = 2,
    timeout = 6,
    grace = 1,
    show = "0",
    env = { TORCH_CPP_LOG_LEVEL = "ERROR" },
    {
      name = "train",
      nproc_per_node = 1,
      command = {
        hosts.python,
        "-u",
        "tests/interop/resume.py",
        ("%s/%d.pt"):format(folder, faults),
        10 * FAULTS + 10,
        faults,
      },
    },
    on = {
      start = function(_, event)
        attempt, victim = event.attempt, math.random(0, 1)
      end,
      output = function(_, event)
        weights = event.line:match "^weights .*" or weights
        local node, pid = event.line:match "^trains (%S+) (%d+)"
        if node and event.rank == victim and attempt < faults and struck < attempt then
          struck = attempt
          repair = KINDS[attempt < #KINDS and attempt + 1 or math.random(#KINDS)](node, pid)
        end
      end,
      failure = function()
        repair = repair and repair()
      end,
    },
  }
  return assert(weights), outcome
end

it(
  "training survives faults by taking spares, and ends with the weights of a run without any",
  function()
    helper.in_folder(function(folder)
      math.randomseed(1)
      local weights, outcome = train(folder, FAULTS)
      assert.equal(FAULTS, outcome.restarts)
      assert.matches("spare", table.concat(outcome.attempts[FAULTS + 1].hosts))
      for attempt = 1, FAULTS do -- Only the host of the fault is ever replaced.
        local before, after = outcome.attempts[attempt].hosts, outcome.attempts[attempt + 1].hosts
        assert.is_true(before[1] == after[1] or before[2] == after[2], attempt)
      end
      assert.equal(train(folder, 0), weights)
    end)
    hosts.expect_nothing_left()
  end
)

it("elastic training shrinks, and grows again", function()
  helper.in_folder(function(folder)
    local function start(node)
      local flags = "--nnodes=1:2 --max-restarts=2 --rdzv-backend=c10d --rdzv-endpoint=node1:29411"
      local program = { "-u", "tests/interop/resume.py", folder .. "/state.pt", 30, 2 }
      return hosts.start(
        helper.join(
          { "on-host", node, helper.binary, "--report", ("%s/%s.json"):format(folder, node) },
          helper.words(flags),
          { "exec", hosts.python },
          program
        )
      )
    end
    local first, second = start "node1", start("node2"):expect "trains"
    second:signal("sigkill"):finish(5)
    first:expect("trains", 2)
    local third = start "node3"
    local weights = helper.expect(first:finish(), 0).stdout:match "weights [^\n]*"
    assert.equal(assert(weights), helper.expect(third:finish(), 0).stdout:match "weights [^\n]*")
    local used = {}
    for i, attempt in ipairs(dist.json.decode(helper.read(folder .. "/node1.json")).attempts) do
      used[i] = table.concat(attempt.hosts, " ")
    end
    assert.same({ "node1 node2", "node1", "node1 node3" }, used)
  end)
end)
