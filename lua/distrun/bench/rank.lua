-- A rank of `distrun bench`. Rank 0 tells the owner of each row, so that those survive any ending.
local codec = require "distrun.util.codec"
local runtime = require "distrun.process.runtime"

local rank = {}

---@param topic string
---@return fun(value: any)
local function teller(topic)
  return function(value)
    if runtime.rank == 0 then
      assert(runtime.link):send("note", { topic, codec.encode("bench", value) })
    end
  end
end

---@param options distrun.BenchOptions
function rank.run(options)
  options.on_start, options.on_row = teller "start", teller "row"
  -- Faults count from the first call that is checked, so they are armed once this has been told.
  local fault = require "distrun.process.fault"
  fault.arm {}
  teller "system"(require("distrun.bench.report").describe_system(require("distrun").world()))
  fault.arm(fault.select(runtime.options.inject, runtime.rank, runtime.attempt))
  require("distrun.bench").run(options)
end

return rank
