-- Tests the ranges that say which node each rank is on.
local node_map = require "distrun.plan.node_map"

local function map_of(size, node_of)
  local node_of_rank = {}
  for rank = 0, size - 1 do
    node_of_rank[rank + 1] = math.floor(node_of(rank))
  end
  return node_of_rank
end

describe("a map of ranks to nodes", function()
  for name, case in pairs {
    ["one rank"] = { 1, { 0 } },
    ["blocks"] = { 1, map_of(8000, function(rank) return rank / 8 end) },
    ["blocks and a smaller last one"] = { 2, map_of(8003, function(rank) return rank / 8 end) },
    ["turns"] = { 1, map_of(8000, function(rank) return rank % 1000 end) },
    ["turns of pairs"] = { 1, map_of(8000, function(rank) return rank / 2 % 100 end) },
    ["two roles on the same nodes"] = { 2, { 0, 1, 2, 0, 0, 1, 1, 2, 2 } },
    ["no rule"] = { 4, { 0, 1, 1, 0, 2 } },
  } do
    it(("with %s takes %d range(s), and comes back the same"):format(name, case[1]), function()
      local ranges = node_map.to_ranges(case[2])
      assert.equal(case[1], #ranges)
      assert.same(case[2], node_map.from_ranges(ranges))
    end)
  end

  it("is refused if it is larger than any world", function()
    local range = { first_node = 0, node_count = 1e6, ranks_per_node = 1e6, rounds = 1 }
    assert.is_nil(node_map.from_ranges { range })
  end)
end)
