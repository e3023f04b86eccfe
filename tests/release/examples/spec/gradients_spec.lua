-- A suite for `distrun test examples/spec`.
local dist = require "distrun"
local T = require "distrun.test"

local function average(gradients)
  for _, gradient in pairs(gradients) do
    dist.all_reduce(gradient, { op = "avg" })
  end
end

describe("averaging gradients", function()
  local shape

  before_each(function()
    shape = { 4, 8 }
  end)

  it(
    "gives every rank the mean",
    T.with_comms({ world_size = { 2, 3, 4 } }, function()
      local gradients = { weight = dist.full(shape, dist.rank()), bias = dist.ones(8) }
      average(gradients)
      assert.is_near((dist.world_size() - 1) / 2, gradients.weight:max(), 1e-6)
      assert.is_near(1, gradients.bias:min(), 1e-6)
    end)
  )

  it(
    "works in bf16",
    T.with_comms({ backend = { "shm", "nccl" } }, function()
      local gradients = { dist.ones(shape, { dtype = "bf16" }) }
      average(gradients)
      assert.are.equal(1, gradients[1]:max())
    end)
  )

  it(
    "names a rank with another model",
    T.with_comms({ world_size = 4, expect = { kind = "mismatch", ranks = { 3 } } }, function()
      average { dist.ones(dist.rank() == 3 and 9 or 8) }
    end)
  )

  it(
    "does not hang when a rank dies",
    T.with_comms(
      { faults = { { rank = 1, call = 2, action = "kill" } }, expect = "peer_failed" },
      function()
        average { dist.ones(shape), dist.ones(shape) }
      end
    )
  )
end)
