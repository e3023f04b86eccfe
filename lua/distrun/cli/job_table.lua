-- How `ps` and `status` show running jobs.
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

return jobs
