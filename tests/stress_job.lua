-- One job of the stress test: the conformance suite's random calls, which check their own data, with
-- a fault. Its argument is the scenario that tests/stress.lua has drawn, as JSON.
local dist = require "distrun"
local ffi = require "ffi"
local races = require "stress_races"

local scenario = dist.json.decode(arg[1])
local rank, size = dist.rank(), dist.world_size()
local is_victim = rank == scenario.victim

local signal_after = races.signal_after

local function differ(usual, odd)
  return is_victim and odd or usual
end

-- With checks behind, a faulty call is too large to ride in the exchange between nodes.
local count = scenario.is_behind and 20000 or 8

-- What every rank does at the scenario's step.
local TOGETHER = {
  call = function()
    dist[differ("all_reduce", "broadcast")](dist.ones(count))
  end,
  count = function()
    dist.all_gather(dist.ones(differ(5000, 5001)))
  end,
  dtype = function()
    dist.all_reduce(dist.ones(count, { dtype = differ("f32", "i32") }))
  end,
  op = function()
    dist.reduce_scatter(dist.ones(size * count), { op = differ("sum", "max") })
  end,
  root = function()
    dist.broadcast(dist.ones(count), { root = differ(0, 1) })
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
dist.init { timeout = 0 }
if scenario.fault == "sends" then
  count = scenario.seed % 2 == 0 and 1 or 20000
  local outcomes = dist.all_gather_object(
    races.sends { seed = scenario.seed, rounds = scenario.steps, count = count }
  )
  return assert(outcomes[1] == outcomes[2], "the ends of a send disagree")
elseif scenario.fault == "resets" or scenario.fault == "deaths" then
  return races[scenario.fault](scenario)
end
if scenario.is_behind then -- The first call of each kind connects, and so is checked before it runs.
  dist.all_reduce(dist.ones(count))
  dist.all_gather(dist.ones(5000))
  dist.reduce_scatter(dist.ones(size * count))
  dist.broadcast(dist.ones(count), { root = 0 })
  dist.broadcast(dist.ones(count), { root = 1 })
end
require "conformance.random" {
  seed = scenario.seed,
  steps = scenario.steps,
  bits = 15,
  before_step = function(step)
    -- The short timeout starts only now, since a healthy step may take longer on a busy machine.
    if step == scenario.step and scenario.timeout > 0 then
      dist.barrier()
      dist.init { timeout = scenario.timeout }
    end
    local fault = TOGETHER[scenario.fault] or is_victim and ALONE[scenario.fault]
    if fault and step == scenario.step then
      fault()
      assert(not TOGETHER[scenario.fault] or scenario.is_behind, "the faulty call has succeeded")
    end
  end,
}
if is_victim and scenario.seconds then -- its signal may be yet to come
  dist.sleep(2 * scenario.seconds)
end
dist.barrier()
