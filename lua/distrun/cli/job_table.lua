-- How `ps`, `status` and `top` name and show running jobs.
local lists = require "distrun.util.lists"

local jobs = {}

local SHORT_ID = 8

---@param message? string
---@return integer status
function jobs.fail(message)
  io.stderr:write("distrun: ", message, "\n")
  return 1
end

---@param running distrun.RunningJob[]
---@return string
function jobs.format_table(running)
  local row = "%-8s  %7s  %5s  %8s  %8s  %s\n"
  local lines = { row:format("JOB", "PID", "RANKS", "RESTARTS", "TIME", "COMMAND") }
  for i, job in ipairs(running) do
    local seconds = job.seconds
    local time = ("%d:%02d:%02d"):format(seconds / 3600, seconds / 60 % 60, seconds % 60)
    local command = job.command:gsub("%c", " ")
    lines[i + 1] =
      row:format(job.id:sub(1, SHORT_ID), job.pid, job.world_size, job.restarts, time, command)
  end
  return table.concat(lines)
end

---A job is named by its owner's pid, or else by the start of its id.
---@param running distrun.RunningJob[]
---@param name? string
---@return distrun.RunningJob[]
function jobs.select(running, name)
  if not name then
    return running
  end
  local by_pid = lists.filter(running, function(job)
    return tostring(job.pid) == name
  end)
  if #by_pid > 0 then
    return by_pid
  end
  return lists.filter(running, function(job)
    return job.id:sub(1, #name) == name
  end)
end

---@param name? string
---@return string
function jobs.describe_absence(name)
  return name and ("no running job is called '%s'; see distrun ps"):format(name)
    or "no job of ranks is running"
end

return jobs
