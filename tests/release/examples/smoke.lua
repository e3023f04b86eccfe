-- The first thing to run on a new allocation: every rank joins, reduces, and says where it is.
--   distrun -n 4 examples/smoke.lua
local dist = require "distrun"

local sum = dist.all_reduce(dist.ones(1), { timeout = "1m" }):item()
assert(sum == dist.world_size(), "the sum is wrong")

local lines =
  dist.gather_object(("rank %d: %s, %s"):format(dist.rank(), dist.hostname(), dist.device()))
if lines then
  print(table.concat(lines, "\n"))
  print(("all ok on %s %s"):format(dist.backend(), dist.backends()[dist.backend()].version or ""))
end
