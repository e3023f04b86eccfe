-- A rank of `distrun check`. It tells the job's owner of the progress, and of the report.
local identity = require "distrun.process.identity"
local lazy = require "distrun.util.lazy"
local supervisor_link = require "distrun.process.supervisor_link"

local cluster_check = lazy "distrun.check"
local site_tests = lazy "distrun.check.site_tests"

local rank = {}

---@param options table those of check.run, but with the text of a `script` for the tests
---@param hosts string[] by node
function rank.run(options, hosts)
  options.host = hosts[identity.node_rank + 1]
  if options.script or options.python then
    assert(not identity.is_unauthenticated, "an owner without the job's secret has sent code")
  end
  options.tests, options.script = options.script and assert(site_tests.load(options.script)), nil
  function options.on_step(title, test, findings, extra_seconds)
    local step = { title = title, test = test, findings = findings, extra_seconds = extra_seconds }
    supervisor_link.notify("step", step)
  end
  local report = cluster_check.run(options)
  -- The first survivor sends the report. If there is none, every rank that still runs sends it.
  if report and (report.survivors[1] or identity.rank) == identity.rank then
    supervisor_link.notify("report", report)
  end
end

return rank
