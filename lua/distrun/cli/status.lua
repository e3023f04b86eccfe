-- distrun status: where each rank of a running job is now.
local jobs = require "distrun.cli.jobs"
local lazy = require "distrun.util.lazy"
local rank_status = require "distrun.report.rank_status"
local status_client = require "distrun.job.status_client"

local json = lazy "distrun.util.json"
local report_files = lazy "distrun.report.files"

---A job is named by its owner's pid, or else by the start of its id.
---@param running distrun.RunningJob[]
---@param name? string
---@return distrun.RunningJob[]
local function select_jobs(running, name)
  local by_pid, by_id = {}, {}
  for _, job in ipairs(running) do
    by_pid[#by_pid + 1] = tostring(job.pid) == name and job or nil
    by_id[#by_id + 1] = job.id:sub(1, #(name or "")) == (name or "") and job or nil
  end
  return by_pid[1] and by_pid or by_id
end

---@param job distrun.RunningJob
---@param sightings distrun.Sighting[]
---@return table for JSON
local function describe(job, sightings)
  local described, field = jobs.describe(job), report_files.field
  described.ranks = {}
  for i, seen in ipairs(sightings) do
    described.ranks[i] = {
      rank = seen.rank,
      host = field(seen.host),
      pid = field(seen.pid),
      state = seen.state,
      last_call = field(seen.call),
      location = field(rank_status.location(seen)),
      traceback = field(seen.traceback),
      waited = seen.waited,
      waiting_for = seen.awaited,
    }
  end
  return described
end

---@param line distrun.CommandLine
---@return integer? status
---@return string? refusal
return function(line)
  local name = line.rest[1]
  if line.rest[2] then
    return nil, ("status takes one job, but also got '%s'"):format(line.rest[2])
  end
  local running, problem = status_client.list()
  local chosen = running and select_jobs(running, name)
  if not chosen then
    return jobs.fail(problem)
  elseif #chosen == 0 then
    return jobs.fail(
      name and ("no running job is called '%s'; see distrun ps"):format(name)
        or "no job of ranks is running"
    )
  elseif #chosen > 1 and line.flags.json then
    return nil,
      "several jobs are running; name one of them\n" .. jobs.format_table(chosen):sub(1, -2)
  end
  local status = 0
  for i, job in ipairs(chosen) do
    local sightings, silence = status_client.survey(job)
    if not sightings then
      status = jobs.fail(silence)
    elseif line.flags.json then
      print(json.encode(describe(job, sightings), { indent = 2 }))
    else
      local summary = rank_status.summarise_wait(sightings)
      io.stdout:write(
        i > 1 and "\n" or "",
        jobs.format_table { job },
        summary and summary .. "\n" or ""
      )
      io.stdout:write(rank_status.format_sightings(sightings))
    end
  end
  return status
end
