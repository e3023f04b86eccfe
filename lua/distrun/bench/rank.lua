-- A rank of `distrun bench`. Rank 0 tells the owner of each row, so that those survive any ending.
local codec = require "distrun.util.codec"
local identity = require "distrun.process.identity"
local lazy = require "distrun.util.lazy"
local runtime = require "distrun.process.runtime"
local settings = require "distrun.process.settings"

local bench = lazy "distrun.bench"
local bench_report = lazy "distrun.bench.report"
local dist = lazy "distrun"
local fault = lazy "distrun.process.fault"

local rank = {}

---@param topic string
---@return fun(value: any)
local function teller(topic)
  return function(value)
    if identity.rank == 0 then
      assert(runtime.link):send("note", { topic, codec.encode("bench", value) })
    end
  end
end

---@param options distrun.BenchOptions
function rank.run(options)
  options.on_start, options.on_row = teller "start", teller "row"
  -- Faults count from the first call that is checked, so they are armed once this has been told.
  fault.arm {}
  teller "system"(bench_report.describe_system(dist.world()))
  fault.arm(fault.select(settings.options.inject, identity.rank, identity.attempt))
  bench.run(options)
end

return rank
