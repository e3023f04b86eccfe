-- scripts/compare times this: a test on 4 fresh ranks.
local dist = require "distrun"

it(
  "sums",
  require("distrun.test").with_comms({ world_size = 4 }, function()
    assert.are.equal(4, dist.all_reduce(1))
  end)
)
