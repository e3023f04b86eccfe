-- Programs for the stress test in which timeouts, resets and deaths race with the calls.
local dist = require "distrun"
local ffi = require "ffi"
local signals = require("distrun.native").signals

ffi.cdef [[
  struct alarm { void *value; int signal, notify, rest[12]; };
  int timer_create(int clock, struct alarm *alarm, void **timer);
  int timer_settime(void *timer, int flags, const long times[4], void *before);
]]

local races = {}

-- Sizes that are carried by the gate, and sizes that a library moves.
local COUNTS = { 1, 300, 20000, 200000 }

-- The kernel sends it, so it lands anywhere, also in the middle of a collective. CONT comes again each
-- second, since a late STOP may follow its CONT.
function races.signal_after(seconds, name)
  local CLOCK_MONOTONIC, timer = 1, ffi.new "void *[1]"
  local alarm = ffi.new("struct alarm", { signal = signals[name] })
  local times = ffi.new("long[4]", name == "CONT" and 1 or 0, 0, 0, seconds * 1e9 + 1)
  assert(ffi.C.timer_create(CLOCK_MONOTONIC, alarm, timer) == 0)
  assert(ffi.C.timer_settime(timer[0], 0, times, nil) == 0)
end

-- Rank 0 sends to rank 1, and each gives up at about the time when the other comes. Gives a "y" for
-- each call that has succeeded here, and an "n" for each that has timed out.
function races.sends(options)
  local rank, pair = dist.rank(), dist.new_group { 0, 1 }
  local t, outcomes = dist.empty(options.count, { dtype = "i32" }), {}
  math.randomseed(options.seed * 2 + rank)
  for round = 1, pair and options.rounds or 0 do
    if round % 4 == 1 then
      pair:barrier()
    end
    -- A wait first looks at its timeout after a millisecond.
    dist.sleep(math.random() * 0.003)
    local timeout = round % 50 == 0 and 60 or 1e-6 + math.random() * 0.002
    local call = rank == 0 and pair.send or pair.recv
    local ok, failure =
      pcall(call, pair, t:fill(rank == 0 and round or 0), 1 - rank, { timeout = timeout })
    assert(ok or failure.kind == "timeout", failure)
    assert(not ok or t:min() == round and t:max() == round, "wrong data")
    outcomes[round] = ok and "y" or "n"
  end
  return table.concat(outcomes)
end

local function reduce_and_check(group, round, options)
  local expected = 0
  for _, rank in ipairs(group:ranks()) do
    expected = expected + rank + round
  end
  local t = dist.full(COUNTS[round % #COUNTS + 1], dist.rank() + round, { dtype = "f64" })
  local result = group:all_reduce(t, options)
  if result ~= t then
    result:wait()
  end
  assert(t:min() == expected and t:max() == expected, "wrong data")
end

-- Each round has a call that may time out or be left pending, a reset, and a call that must work.
function races.resets(scenario)
  local world, meetings = dist.world(), dist.new_group(dist.world():ranks())
  math.randomseed(scenario.seed * 100 + dist.rank())
  for round = 1, math.min(scenario.steps, 12) do
    dist.sleep(math.random() * 0.004)
    if round % 3 == 0 then
      world:all_reduce(dist.ones(COUNTS[round % #COUNTS + 1]), { async = true })
    else
      local ok, failure =
        pcall(reduce_and_check, world, round, { timeout = 1e-6 + math.random() * 0.004 })
      assert(ok or failure.kind == "timeout", failure)
      meetings:barrier()
    end
    world:reset()
    reduce_and_check(world, round)
    meetings:barrier()
  end
end

-- The culprits are killed at about the same time, so some die while the others shrink the group.
function races.deaths(scenario)
  local group, is_culprit, losses = dist.world(), {}, {}
  math.randomseed(scenario.seed * 100 + dist.rank())
  for _, rank in ipairs(scenario.culprits) do
    is_culprit[rank] = true
  end
  if is_culprit[dist.rank()] then
    races.signal_after(scenario.seconds + math.random() ^ 3 * 0.1, "KILL")
  end
  local round = 0
  while group:size() > scenario.ranks - #scenario.culprits or round < 4 do
    round = round + 1
    local ok, failure = pcall(reduce_and_check, group, round, { async = round % 3 == 0 })
    if not ok then
      assert(failure.kind == "peer_failed" and is_culprit[failure.ranks[1]], failure)
      local lost
      group, lost = group:shrink()
      round, losses[#losses + 1] = 0, table.concat(lost, "+")
    end
  end
  for _, theirs in ipairs(group:all_gather_object(table.concat(losses, ","))) do
    assert(theirs == table.concat(losses, ","), "the survivors disagree")
  end
  print "survived"
end

return races
