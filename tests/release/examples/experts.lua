-- A mixture of experts: tokens go unevenly to the rank that has their expert, and come back.
--   distrun -n 4 examples/experts.lua
local dist = require "distrun"

local TOKENS, HIDDEN, size = 1000, 64, dist.world_size()

-- The router favours the first experts. Tokens are taken to be sorted by expert.
local counts = dist.zeros(size):tolist()
for _ = 1, TOKENS do
  local expert = math.floor(math.random() ^ 2 * size) + 1
  counts[expert] = counts[expert] + 1
end
local tokens = dist.ones { TOKENS, HIDDEN }

local arrived, from_each = dist.all_to_all(tokens, { send_counts = counts })
arrived:mul(dist.rank() + 1) -- this rank's expert
local returned = dist.all_to_all(arrived, { send_counts = from_each, recv_counts = counts })

assert(returned:get(TOKENS, 1) == size)
local loads = dist.gather_object(arrived.shape[1])
if loads then
  print("tokens for each expert: " .. table.concat(loads, " "))
end
