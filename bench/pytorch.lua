-- The parts of scripts/compare about PyTorch ranks: what observing them costs, how soon it tells, and
-- how soon they restart.
local dist = require "distrun"
local turns = require "turns"
local uv = require "luv"

local pytorch = {}

local here = arg[0]:match "^(.*)/"
-- How long torchrun gets to end a faulty job, whose start takes a few seconds of that.
local TORCHRUN_SECONDS = 30
local HANG_TIMEOUT, STANDBY_LOAD_SECONDS = 3, 6
-- Those of tests/interop/pytorch/faults.py that print when they begin.
local FAULTS = {
  { "skipped_call", "A rank skips a call" },
  { "count", "Counts differ" },
  { "dtype", "Element types differ" },
  { "fewer_batches_then_barrier", "A DDP rank has fewer batches, and goes on to a barrier" },
  { "fewer_batches", "A DDP rank has fewer batches, and exits" },
  { "crossed_groups", "Deadlock across two groups" },
  { "all_receive", "Every rank receives first" },
  { "killed", "A rank is killed" },
  { "hang", "A data loader hangs, with `--timeout 5`", "--timeout=5" },
}

---@param distrun string
---@param python string
---@param rounds integer
function pytorch.compare_cost(distrun, python, rounds)
  local modes = { "calls", "off" }
  local env = { GLOO_SOCKET_IFNAME = "lo" }
  local running = turns.best_of(rounds, modes, function(mode)
    local job = { distrun, "-n", 2, "--bind=core", "--observe", mode, "exec", python }
    return turns.read_times(turns.run(env, job, { here .. "/torch_observed.py" }), 2)
  end)
  local starting = turns.best_of(20 * rounds, modes, function(mode)
    local job = { distrun, "-n", 1, "--observe", mode, "exec", python, "-c", "pass" }
    return { (select(2, turns.run(env, job))) }
  end)
  print "| Case | `--observe off` | Observed | Added |\n|---|--:|--:|--:|"
  local off, on = running.off, running.calls
  local row = "| A call | %.1f µs | %.1f µs | %.1f µs |"
  print(row:format(off[1] * 1e6, on[1] * 1e6, (on[1] - off[1]) * 1e6))
  row = "| A DDP step | %.1f ms | %.1f ms | %.1f%% |"
  print(row:format(off[2] * 1e3, on[2] * 1e3, (on[2] / off[2] - 1) * 100))
  off, on = starting.off[1] * 1e3, starting.calls[1] * 1e3
  print(
    ("| Start and end of a Python rank | %.1f ms | %.1f ms | %.1f ms |"):format(off, on, on - off)
  )
end

---@param argv any[]
---@return string cell the time from the fault to the launcher's end
local function time_fault(argv)
  -- This sends SIGTERM. After the SIGKILL of our own timeout, torchrun's ranks would stay behind.
  local limited = { "timeout", TORCHRUN_SECONDS, unpack(argv) }
  local result = dist.run(limited, { env = { GLOO_SOCKET_IFNAME = "lo" } })
  local seconds, microseconds = uv.gettimeofday()
  local began = assert(result.stdout:match "the fault begins at%s+([%d.]+)", result.stderr)
  local elapsed = seconds + microseconds / 1e6 - tonumber(began)
  if result.code == 0 then
    return "status 0"
  end
  return (result.code == 124 and "still hung after %.0f s" or "%.1f s"):format(elapsed)
end

---@param distrun string
---@param python string
function pytorch.compare_faults(distrun, python)
  local program = here .. "/../tests/interop/pytorch/faults.py"
  print "| Fault | distrun | torchrun |\n|---|--:|--:|"
  for _, fault in ipairs(FAULTS) do
    local name, title, option = unpack(fault)
    local ours =
      time_fault { distrun, "-n", 3, option or "--timeout=0", "exec", python, program, name }
    local address = { "--master-addr=127.0.0.1", "--master-port=" .. dist.free_port() }
    local theirs = time_fault {
      python,
      "-m",
      "torch.distributed.run",
      address[1],
      address[2],
      "--nproc-per-node=3",
      program,
      name,
    }
    print(("| %s | %s | %s |"):format(title, ours, theirs))
  end
end

---@param distrun string
---@param python string
---@param rounds integer
function pytorch.compare_restarts(distrun, python, rounds)
  local env = { GLOO_SOCKET_IFNAME = "lo", PYTHON_EXEC = python }
  local launchers = {
    { python, "-m", "torch.distributed.run", "--master-addr=127.0.0.1" },
    { distrun, "--timeout=" .. HANG_TIMEOUT },
    { distrun, "--timeout=" .. HANG_TIMEOUT, "--standby" },
  }
  print "| Fault | torchrun | distrun | With `--standby` |\n|---|--:|--:|--:|"
  for _, fault in ipairs { { "kill", "A rank is killed" }, { "hang", "A rank hangs" } } do
    local best = turns.best_of(rounds, launchers, function(launcher)
      local job = { "--nproc-per-node=2", "--max-restarts=1", "--master-port=" .. dist.free_port() }
      -- Under torchrun only PyTorch's own timeout finds a hang.
      local timeout = launcher == launchers[1] and HANG_TIMEOUT or 1800
      local training = launcher == launchers[3] and STANDBY_LOAD_SECONDS or 1
      local program = { here .. "/torch_restart.py", fault[1], timeout, training }
      local times = turns.read_times(turns.run(env, launcher, job, program), 2)
      return { times[2] - times[1] }
    end)
    local row = "| %s | %.2f s | %.2f s | %.2f s |"
    print(row:format(fault[2], best[launchers[1]][1], best[launchers[2]][1], best[launchers[3]][1]))
  end
end

return pytorch
