-- Our side of the GPU check's timing: blocking all_reduce from an ordinary Lua loop, out of place.
-- Usage: device_all_reduce.lua CALLS BYTES. Rank 0 prints the best batch's seconds for each call.
local dist = require "distrun"

local BATCHES = 7
local calls, count = tonumber(arg[1]), tonumber(arg[2]) / 4
local input, options = dist.ones(count), { out = dist.zeros(count) }
local best = math.huge
for _ = 1, BATCHES do
  local start = dist.now()
  for _ = 1, calls do
    dist.all_reduce(input, options)
  end
  dist.synchronize() -- With checks behind, the calls have only been queued.
  best = math.min(best, (dist.now() - start) / calls)
end
assert(options.out:min() == dist.world_size(), "wrong result")
dist.only_on_rank(print)("seconds " .. best)
