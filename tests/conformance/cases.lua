-- The calls and placements that a case may have, and the function that starts a case.
local calls = require "conformance.calls"
local dist = require "distrun"

local cases = { started = 0 }

cases.REDUCTIONS = { "all_reduce", "reduce", "reduce_scatter", "scan", "exscan" }
cases.COPIES = {
  "broadcast",
  "all_gather",
  "gather",
  "scatter",
  "all_to_all",
  "sendrecv",
  "sendrecv_any",
  "send",
}
cases.PLACEMENTS = { "in place", "out", "new" }

-- Starts the call, and returns the function that finishes and checks it.
function cases.start(name, case)
  cases.started = cases.started + 1
  case.name, case.group = name, case.group or dist.world()
  case.root = case.root or cases.started % dist.world_size()
  case.coarse = dist.backend() ~= "shm" and name:find "reduce" ~= nil -- only shm promises an order
  return calls[name](case)
end

return cases
