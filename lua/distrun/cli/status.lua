-- distrun status: where each rank of a running job is now.
local jobs = require "distrun.cli.job_table"
local lazy = require "distrun.util.lazy"
local rank_status = require "distrun.report.rank_status"
local status_client = require "distrun.job.status_client"

local json = lazy "distrun.util.json"

---@param line distrun.CommandLine
---@return integer? status
---@return string? err
return function(line)
  local name = line.rest[1]
  if line.rest[2] then
    return nil, ("status takes one job, but also got '%s'"):format(line.rest[2])
  end
  local running, err = status_client.list()
  local chosen = running and jobs.select(running, name)
  if not chosen then
    return jobs.fail(err)
  elseif #chosen == 0 then
    return jobs.fail(jobs.describe_absence(name))
  elseif #chosen > 1 and line.flags.json then
    return nil,
      "several jobs are running; name one of them\n" .. jobs.format_table(chosen):sub(1, -2)
  end
  local status = 0
  for i, job in ipairs(chosen) do
    local statuses, query_err = status_client.query(job)
    if not statuses then
      status = jobs.fail(query_err)
    elseif line.flags.json then
      print(json.encode(status_client.describe(job, statuses), { indent = 2 }))
    else
      local summary = rank_status.summarise_wait(statuses)
      io.stdout:write(
        i > 1 and "\n" or "",
        jobs.format_table { job },
        summary and summary .. "\n" or ""
      )
      io.stdout:write(rank_status.format(statuses))
      for _, rank in ipairs(statuses) do
        if rank.straggler_percent then
          print(rank_status.describe_straggler(rank.rank, rank.straggler_percent))
        end
      end
    end
  end
  return status
end
