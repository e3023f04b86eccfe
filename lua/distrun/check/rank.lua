-- A rank of `distrun check`. It tells the job's owner of the progress, and of the report.
local codec = require "distrun.util.codec"
local identity = require "distrun.process.identity"
local lazy = require "distrun.util.lazy"
local runtime = require "distrun.process.runtime"

local cluster_check = lazy "distrun.check"

local rank = {}

---@param topic string
---@param value any
local function tell(topic, value)
  assert(runtime.link):send("note", { topic, codec.encode("check", value) })
end

---@param options distrun.CheckOptions
---@param hosts string[] by node
function rank.run(options, hosts)
  options.host = hosts[identity.node_rank + 1]
  function options.on_step(title, test, findings)
    tell("step", { title = title, test = test, findings = findings })
  end
  local report = cluster_check.run(options)
  -- With nobody left, the ranks that were only dismissed speak.
  if report and (report.survivors[1] or identity.rank) == identity.rank then
    tell("report", report)
  end
end

return rank
