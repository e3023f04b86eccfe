-- Bandwidth on each rail, which joins the ranks that have the same place on their nodes, and then
-- between all pairs of ranks.
--   distrun --hosts node1,node2 --nproc-per-node 2 examples/rails.lua
local bench = require "distrun.bench"
local dist = require "distrun"

local size, data = dist.world_size(), dist.ones(2 ^ 18)
local report = dist.only_on_rank(print)

local mesh = dist.mesh({ dist.node_count(), -1 }, { "node", "rail" })
local rail = bench.run { group = mesh:group "node", sizes = { "1M" }, iters = 10 }
local rails = mesh:group("rail"):all_gather_object(rail.rows[1].busbw)
for i, busbw in ipairs(rails) do
  report(("rail %d: %.2f GB/s"):format(i - 1, busbw))
end

-- In round r, rank a meets rank r - a, so all pairs meet once and no rank is in two at a time.
local row = {}
for round = 0, size - 1 do
  local partner = (round - dist.rank()) % size
  row[partner + 1] = ("%7s"):format "-"
  if partner ~= dist.rank() then
    local pair, into = dist.new_group { dist.rank(), partner }, dist.empty(data.shape)
    local stats = bench.time(function()
      pair:sendrecv(data, 1 - pair:rank(), into, 1 - pair:rank())
    end, { group = pair, iters = 10 })
    row[partner + 1] = ("%7.2f"):format(data:nbytes() / stats.p50_us / 1e3)
    pair:free()
  end
end
report(table.concat(dist.all_gather_object(table.concat(row)), "\n"))
