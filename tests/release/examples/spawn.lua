-- A script that starts its own ranks. The function's upvalues travel with it.
-- distrun examples/spawn.lua
local dist = require "distrun"

local darts = 1e6

local hits = dist.spawn(function()
  local inside = 0
  for _ = 1, darts do -- each rank has a seed of its own
    inside = inside + (math.random() ^ 2 + math.random() ^ 2 < 1 and 1 or 0)
  end
  return inside
end, { nprocs = 4 })

dist.only_on_rank(print)(("pi is about %.4f"):format(4 * dist.tensor(hits):sum() / (#hits * darts)))
