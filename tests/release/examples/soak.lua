-- Passing checked data round a ring for some seconds, with a line for each interval. Ctrl-C ends it
-- early, with the total.
--   distrun -n 4 examples/soak.lua 600
local dist = require "distrun"

local seconds, rank, size = tonumber(arg[1] or 10), dist.rank(), dist.world_size()
local report, is_interrupted = dist.only_on_rank(print), false
dist.on_signal("INT", function()
  is_interrupted = true
end)

local function batch(sender, step)
  dist.manual_seed(step * size + sender)
  return dist.rand(2 ^ 16)
end

local started, steps, into = dist.now(), 0, dist.empty(2 ^ 16)
repeat
  local worst = 0
  for _ = 1, 100 do
    steps = steps + 1
    local data, from, before = batch(rank, steps), (rank - 1) % size, dist.now()
    local receiving = dist.recv(into, from, { async = true })
    dist.send(data, (rank + 1) % size)
    receiving:wait()
    worst = math.max(worst, dist.now() - before)
    assert(into:equal(batch(from, steps)), "wrong data from rank " .. from)
  end
  report(
    ("step %d: the slowest hop took %.2f ms"):format(
      steps,
      dist.all_reduce(worst, { op = "max" }) * 1e3
    )
  )
  local wants_to_stop = is_interrupted or dist.now() - started > seconds
until dist.all_reduce(wants_to_stop and 1 or 0) > 0 -- so that all stop after the same step
report(("%d steps, all correct"):format(steps))
