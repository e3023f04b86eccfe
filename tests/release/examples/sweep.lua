-- A size sweep: from which size on does each collective use the machine well?
--   distrun -n 2 examples/sweep.lua [NAME]     also writes NAME.json and NAME.svg
local bench = require "distrun.bench"
local dist = require "distrun"

local ops = { "all_reduce", "all_gather" }
local report = bench.run { ops = ops, sizes = bench.sizes("1K", "4M", 4), dtype = "bf16" }
report:print()
if arg[1] then
  report:save(arg[1] .. ".json")
  report:plot(arg[1] .. ".svg")
end

for _, op in ipairs(ops) do
  local best, knee = 0, math.huge
  for _, row in ipairs(report.rows) do
    best = row.op == op and math.max(best, row.algbw) or best
  end
  for _, row in ipairs(report.rows) do
    knee = row.op == op and row.algbw >= best / 2 and math.min(knee, row.bytes) or knee
  end
  dist.only_on_rank(print)(("%s reaches half of its best bandwidth at %d B"):format(op, knee))
end
