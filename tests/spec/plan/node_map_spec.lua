-- Tests the ranges that say which node each rank is on.
local node_map = require "distrun.plan.node_map"

-- Each node in turn gets `per_node` ranks, until there are `size`.
local function deal(size, node_count, per_node)
  local node_of_rank = {}
  for rank = 0, size - 1 do
    node_of_rank[rank + 1] = math.floor(rank / per_node) % node_count
  end
  return node_of_rank
end

describe("a map of ranks to nodes", function()
  for name, case in pairs {
    ["one rank"] = { 1, { 0 } },
    ["blocks"] = { 1, deal(8000, 1000, 8) },
    ["blocks and a smaller last one"] = { 2, deal(8003, 1001, 8) },
    ["turns"] = { 1, deal(8000, 1000, 1) },
    ["turns of pairs"] = { 1, deal(8000, 100, 2) },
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
