-- One script for every launcher. Each rank prints what it has found.
local dist = require "distrun"

local sum = dist.all_reduce(dist.full(100000, dist.rank() + 1))
local gathered = dist.all_gather(dist.full(1, dist.rank()))
local note = dist.broadcast_object(dist.run_on_rank0(string.rep, "ab", 2))
local hosts, neighbours = dist.all_gather_object(dist.hostname()), 0
for rank, host in ipairs(hosts) do
  assert(rank - 1 ~= dist.rank() or neighbours == dist.local_rank())
  neighbours = neighbours + (host == dist.hostname() and 1 or 0)
end
assert(neighbours == dist.local_world_size() and neighbours == dist.node():all_reduce(1))
local answer = ("%d %s %s"):format(sum:min(), table.concat(gathered:tolist(), ","), note)
io.write(("%s %d nodes: %s\n"):format(dist.launcher(), dist.node_count(), answer))
