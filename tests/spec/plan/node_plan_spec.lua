-- Tests what an agent is sent of a plan.
local node_plan = require "distrun.plan.node_plan"
local plans = require "support.plans"

describe("a node's plan", function()
  it("has the ranks as ranges, and no list of nodes or ranks", function()
    local plan = assert(plans.make { options = { hosts = "a,b,c", nproc_per_node = 1000 } })
    local layout = node_plan.pack_layouts(plan.layout)[2]
    assert.same(
      { { first_node = 0, node_count = 3, ranks_per_node = 1000, rounds = 1 } },
      layout.ranges
    )
    assert.is_nil(layout.node_of_rank or layout.names or layout.hosts)
    assert.same({ nproc_per_node = 1000 }, node_plan.pack_options(plan.options))
    assert.same(plan.layout.node_of_rank, node_plan.unpack_layout(layout).node_of_rank)
  end)

  it("has roles without their hosts, and leaves the owner's as they are", function()
    local program = { roles = { { name = "a", options = { hosts = {}, nproc = 2 } } }, others = {} }
    assert.same(
      { roles = { { name = "a", options = { nproc = 2 } } } },
      node_plan.pack_program(program)
    )
    assert.same({}, program.roles[1].options.hosts)
  end)

  it("has only the pids of that node's external ranks", function()
    local layouts = node_plan.pack_layouts {
      node_count = 2,
      node_of_rank = { 0, 1, 0, 1 },
      pids = { 5, 6, 7, 8 },
    }
    assert.same({ [2] = 6, [4] = 8 }, node_plan.unpack_layout(layouts[2]).pids)
  end)
end)
