-- distrun ps: this user's running jobs on the node.
local jobs = require "distrun.cli.job_table"
local lazy = require "distrun.util.lazy"

local json = lazy "distrun.util.json"
local status_client = lazy "distrun.job.status_client"

---@param line distrun.CommandLine
---@return integer? status
---@return string? err
return function(line)
  if line.rest[1] then
    return nil, ("ps takes no arguments, but got '%s'"):format(line.rest[1])
  end
  local running, err = status_client.list()
  if not running then
    return jobs.fail(err)
  elseif line.flags.json then
    local described = {}
    for i, job in ipairs(running) do
      described[i] = status_client.describe_job(job)
    end
    print(json.encode(described, { indent = 2 }))
  else
    io.stdout:write(jobs.format_table(running))
  end
  return 0
end
