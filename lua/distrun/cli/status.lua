-- distrun status: where each rank of a running job is now.
local jobs = require "distrun.cli.jobs"
local place = require "distrun.report.rank_status"
local visit = require "distrun.job.status_client"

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
  local described, field = jobs.describe(job), require("distrun.report.files").field
  described.ranks = {}
  for i, seen in ipairs(sightings) do
    described.ranks[i] = {
      rank = seen.rank,
      host = field(seen.host),
      pid = field(seen.pid),
      state = seen.state,
      last_call = field(seen.call),
      location = field(place.location(seen)),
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
  local running, problem = visit.list()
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
    local sightings, silence = visit.survey(job)
    if not sightings then
      status = jobs.fail(silence)
    elseif line.flags.json then
      print(require("distrun.util.json").encode(describe(job, sightings), { indent = 2 }))
    else
      local summary = place.summarise_wait(sightings)
      io.stdout:write(
        i > 1 and "\n" or "",
        jobs.format_table { job },
        summary and summary .. "\n" or ""
      )
      io.stdout:write(place.format_sightings(sightings))
    end
  end
  return status
end
