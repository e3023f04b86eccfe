-- Finding a slow rank in two rounds: neighbours are timed in pairs, and then the slowest meet the
-- fastest. `distrun check` does this more thoroughly.
--   distrun -n 4 --inject rank=2,action=delay,seconds=20ms examples/hunt.lua
local dist = require "distrun"

local data, size = dist.ones(2 ^ 18), dist.world_size()
assert(size % 2 == 0, "it needs an even number of ranks")

-- Gives every rank's best time with its partner. A pair that fails takes for ever.
local function run_round(partner)
  local pair, best = dist.new_group { dist.rank(), partner }, math.huge
  for _ = 1, 5 do
    local started = dist.now()
    if not pcall(pair.all_reduce, pair, data, { op = "max", timeout = "10s" }) then
      break
    end
    best = math.min(best, dist.now() - started)
  end
  pair:free()
  return dist.all_gather_object(best)
end

local first, order, place = run_round(bit.bxor(dist.rank(), 1)), dist.world():ranks(), {}
table.sort(order, function(a, b)
  return first[a + 1] < first[b + 1] or first[a + 1] == first[b + 1] and a < b
end)
for i, rank in ipairs(order) do
  place[rank] = i
end
local second = run_round(order[size + 1 - place[dist.rank()]])

local limit = 3 * first[order[size / 2] + 1] + 0.005
for rank = 0, dist.rank() == 0 and size - 1 or -1 do
  if math.min(first[rank + 1], second[rank + 1]) > limit then
    print(("rank %d was slow with both partners"):format(rank))
  end
end
