-- Choosing the size of gradient buckets. Small ones cost many calls; large ones leave the last
-- all_reduce with no backward pass to hide behind.
--   distrun -n 2 examples/bucket_size.lua
local bench = require "distrun.bench"
local dist = require "distrun"

local gradients = dist.zeros(2 ^ 21) -- 8 MiB
local say = dist.only_on_rank(print)

local function backward(bucket)
  local works = {}
  for first = 1, gradients:numel(), bucket do
    local part = gradients:narrow(first, bucket):fill(1) -- stands for computing these gradients
    works[#works + 1] = dist.all_reduce(part, { op = "avg", async = true })
  end
  for _, work in ipairs(works) do
    work:wait()
  end
end

local best
for _, bytes in ipairs(bench.sizes("32K", "8M", 4)) do
  local stats = bench.time(function()
    backward(bytes / 4)
  end, { duration = "100ms" })
  say(("%6d KiB  %8.0f us a step"):format(bytes / 1024, stats.p50_us))
  best = best and best.time <= stats.p50_us and best or { bytes = bytes, time = stats.p50_us }
end
say(("the best bucket is %d KiB"):format(best.bytes / 1024))
