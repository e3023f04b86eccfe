-- Says which node each rank is on, in a size that does not grow with a regular job. Ranks in blocks
-- and ranks that go round the nodes in turn both take one range, or two if the last node has fewer.
local ranks = require "distrun.util.ranks"

local node_map = {}

---Consecutive ranks: `ranks_per_node` on `first_node`, as many on the next node, and so on for
---`node_count` nodes. All of that happens `rounds` times.
---@class distrun.RankRange
---@field first_node integer
---@field node_count integer
---@field ranks_per_node integer
---@field rounds integer

---@param node_of_rank integer[]
---@param first integer an index
---@return integer count of the ranks from there on that are on the same node
local function count_on_same_node(node_of_rank, first)
  local last = first
  while node_of_rank[last + 1] == node_of_rank[first] do
    last = last + 1
  end
  return last - first + 1
end

---@param node_of_rank integer[]
---@param first integer an index
---@return distrun.RankRange range the longest of one round that starts there
local function read_range(node_of_rank, first)
  local first_node, per_node = node_of_rank[first], count_on_same_node(node_of_rank, first)
  local count, index = 1, first + per_node
  while
    node_of_rank[index] == first_node + count
    and count_on_same_node(node_of_rank, index) == per_node
  do
    count, index = count + 1, index + per_node
  end
  return { first_node = first_node, node_count = count, ranks_per_node = per_node, rounds = 1 }
end

---@param node_of_rank integer[] by rank + 1
---@return distrun.RankRange[]
function node_map.to_ranges(node_of_rank)
  local ranges, index = {}, 1
  while node_of_rank[index] do
    local range, last = read_range(node_of_rank, index), ranges[#ranges]
    index = index + range.node_count * range.ranks_per_node
    if
      last
      and last.first_node == range.first_node
      and last.node_count == range.node_count
      and last.ranks_per_node == range.ranks_per_node
    then
      last.rounds = last.rounds + 1
    else
      ranges[#ranges + 1] = range
    end
  end
  return ranges
end

---@param ranges distrun.RankRange[] which may come from an owner that is not authenticated
---@return integer[]? node_of_rank nil if the ranges describe no world
function node_map.from_ranges(ranges)
  local node_of_rank = {}
  for _, range in ipairs(ranges) do
    local size = range.rounds * range.node_count * range.ranks_per_node
    if not (size >= 1 and #node_of_rank + size <= ranks.WORLD_LIMIT) then
      return nil
    end
    for offset = 0, size - 1 do
      local turn = math.floor(offset / range.ranks_per_node)
      node_of_rank[#node_of_rank + 1] = range.first_node + turn % range.node_count
    end
  end
  return node_of_rank
end

return node_map
