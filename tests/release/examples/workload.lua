-- Timing a workload of your own, and finding the rank that holds the others up.
--   distrun -n 3 examples/workload.lua
local bench = require "distrun.bench"
local dist = require "distrun"

local activations = dist.rand(4096)
local is_last = dist.rank() == dist.world_size() - 1

local stats = bench.time(function()
  dist.sleep(is_last and "3ms" or "1ms") -- stands for a layer that is split unevenly
  dist.all_reduce(activations, { op = "max" })
end, { iters = 100 })

if dist.rank() == 0 then
  print(
    ("a step takes %.0f us (p50 %.0f, p99 %.0f)"):format(stats.time_us, stats.p50_us, stats.p99_us)
  )
  print(("rank %d arrives last"):format(stats.slowest_rank))
end
