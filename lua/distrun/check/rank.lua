-- A rank of `distrun check`. It tells the job's owner of the progress, and of the report.
local identity = require "distrun.process.identity"
local lazy = require "distrun.util.lazy"
local supervisor_link = require "distrun.process.supervisor_link"

local cluster_check = lazy "distrun.check"

local rank = {}

---@param options distrun.CheckOptions
---@param hosts string[] by node
function rank.run(options, hosts)
  options.host = hosts[identity.node_rank + 1]
  function options.on_step(title, test, findings)
    supervisor_link.notify("step", { title = title, test = test, findings = findings })
  end
  local report = cluster_check.run(options)
  -- The first survivor sends the report. If there is none, every rank that still runs sends it.
  if report and (report.survivors[1] or identity.rank) == identity.rank then
    supervisor_link.notify("report", report)
  end
end

return rank
