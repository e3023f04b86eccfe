-- One job of the stress test: the conformance suite's random calls, which check their own data, with
-- a fault. Its argument is the scenario that tests/stress.lua has drawn, as JSON.
local dist = require "distrun"
local ffi = require "ffi"
local signals = require("distrun.native").signals

ffi.cdef [[
  struct alarm { void *value; int signal, notify, rest[12]; };
  int timer_create(int clock, struct alarm *alarm, void **timer);
  int timer_settime(void *timer, int flags, const long times[4], void *before);
]]

local scenario = dist.json.decode(arg[1])
local rank, size = dist.rank(), dist.world_size()
local is_victim = rank == scenario.victim

-- The kernel sends it, so it lands anywhere, also in the middle of a collective. CONT comes again each
-- second, since a late STOP may follow its CONT.
local function signal_after(seconds, name)
  local CLOCK_MONOTONIC, timer = 1, ffi.new "void *[1]"
  local alarm = ffi.new("struct alarm", { signal = signals[name] })
  assert(ffi.C.timer_create(CLOCK_MONOTONIC, alarm, timer) == 0)
  assert(
    ffi.C.timer_settime(
      timer[0],
      0,
      ffi.new("long[4]", name == "CONT" and 1 or 0, 0, 0, seconds * 1e9 + 1),
      nil
    ) == 0
  )
end

local function differ(usual, odd)
  return is_victim and odd or usual
end

-- What every rank does at the scenario's step.
local TOGETHER = {
  call = function()
    dist[differ("all_reduce", "broadcast")](dist.ones(8))
  end,
  count = function()
    dist.all_gather(dist.ones(differ(5000, 5001)))
  end,
  dtype = function()
    dist.all_reduce(dist.ones(8, { dtype = differ("f32", "i32") }))
  end,
  op = function()
    dist.reduce_scatter(dist.ones(size), { op = differ("sum", "max") })
  end,
  root = function()
    dist.broadcast(dist.ones(8), { root = differ(0, 1) })
  end,
  splits = function()
    local counts = {}
    for i = 1, size do
      counts[i] = differ(1, 2)
    end
    dist.all_gather(dist.ones(counts[1]), { counts = counts })
  end,
  deadlock = function() -- each in the cycle waits for the next, in a group of their own
    local cycle = scenario.culprits
    local group = dist.new_group(cycle)
    if group then
      group:recv(dist.ones(1), (group:rank() + 1) % #cycle)
    end
    dist.barrier()
  end,
}

-- What the victim does there.
local ALONE = {
  kill = function()
    signal_after(scenario.seconds, "KILL")
  end,
  stop = function()
    signal_after(scenario.seconds, "STOP")
  end,
  crash = function()
    ffi.cast("int *", 8)[0] = 1
  end,
  error = function()
    error "the fault"
  end,
  leave = function()
    os.exit(0)
  end,
  exit = function()
    os.exit(7)
  end,
  spin = function()
    repeat
    until false
  end,
  -- These are healthy.
  none = function() end,
  delay = function()
    dist.sleep(scenario.pause)
  end,
  pause = function()
    signal_after(scenario.seconds + scenario.pause, "CONT")
    signal_after(scenario.seconds, "STOP")
  end,
}

dist.barrier()
dist.init { timeout = scenario.timeout }
require "conformance.random" {
  seed = scenario.seed,
  steps = scenario.steps,
  bits = 15,
  before_step = function(step)
    local fault = TOGETHER[scenario.fault] or is_victim and ALONE[scenario.fault]
    if fault and step == scenario.step then
      fault()
      assert(not TOGETHER[scenario.fault], "the faulty call has succeeded")
    end
  end,
}
if is_victim and scenario.seconds then -- its signal may be yet to come
  dist.sleep(2 * scenario.seconds)
end
dist.barrier()
