-- A rank of `distrun bench`. Rank 0 tells the owner of each row, so that the rows are kept however
-- the job ends.
local identity = require "distrun.process.identity"
local lazy = require "distrun.util.lazy"
local settings = require "distrun.process.settings"
local supervisor_link = require "distrun.process.supervisor_link"

local bench_report = lazy "distrun.bench.report"
local dist = lazy "distrun"
local fault = lazy "distrun.process.fault_injection"
local sweep = lazy "distrun.bench.sweep"

local rank = {}

---@param topic string
---@return fun(value: any)
local function notifier(topic)
  return function(value)
    if identity.rank == 0 then
      supervisor_link.notify(topic, value)
    end
  end
end

---@param options distrun.BenchOptions
---@param limits table<integer, number>
function rank.run(options, limits)
  options.on_start, options.on_row = notifier "start", notifier "row"
  -- Injected faults count calls from the first one that is measured, so they are armed only after
  -- the system has been described.
  fault.arm {}
  notifier "system"(bench_report.describe_system(dist.world()))
  fault.arm(fault.select(settings.options.inject, identity.rank, identity.attempt))
  sweep.run("bench", dist.world(), options, limits, notifier "cycle")
end

return rank
