-- The traffic of one training step with FSDP across "dp" and tensor parallelism across "tp".
--   distrun -n 4 examples/fsdp_tp.lua
local bench = require "distrun.bench"
local dist = require "distrun"

local HIDDEN, TOKENS, BF16 = 512, 256, { dtype = "bf16" }
local mesh = dist.mesh({ -1, dist.world_size() % 2 == 0 and 2 or 1 }, { "dp", "tp" })
local rows, columns = dist.Shard { dim = 1 }, dist.Shard { dim = 2 }

local weight = dist.distribute(dist.rand({ HIDDEN, 4 * HIDDEN }, BF16), mesh, { rows, columns })
local output = dist.from_local(dist.rand({ TOKENS, HIDDEN }, BF16), mesh, { rows, dist.Partial() })
local gathered = weight:redistribute { dist.Replicate(), columns }
local gradient = dist.from_local(gathered:to_local(), mesh, { dist.Partial "avg", columns })

local report = dist.only_on_rank(print)
report(mesh)
for _, phase in ipairs {
  { "gather the weight over dp", weight, gathered.placements },
  { "sum the output over tp", output, { rows, dist.Replicate() } },
  { "scatter the gradient over dp", gradient, weight.placements },
} do
  local stats = bench.time(function()
    phase[2]:redistribute(phase[3]):to_local():free()
  end, { iters = 20 })
  report(("%-30s %8.0f us"):format(phase[1], stats.time_us))
end
