-- A singleton is a script that runs by itself, without -n. For options such as --time-limit it runs
-- under a supervisor, and the jobs that it spawns then share its limit and its log folder.
local read_only = require "distrun.util.read_only"

---All fields are nil in any other process.
---@class distrun.Singleton
---@field owner_pid? integer the process that the user has started
---@field deadline? number
---@field time_limit? number the seconds that led to the deadline
---@field log? string the file in which the script's output is logged
---@field run_time? string when the user started it, if it is logged
---@field has_timestamps? boolean its supervisor puts the time on its lines, and so on those of its spawns
local singleton = {}

---@param fields distrun.Singleton
function singleton.enter(fields)
  singleton.owner_pid = fields.owner_pid
  singleton.deadline = fields.deadline
  singleton.time_limit = fields.time_limit
  singleton.log = fields.log
  singleton.has_timestamps = fields.has_timestamps
  singleton.run_time = fields.run_time
end

---The script is logged as rank 0 at first. When a spawned rank needs that file, the script's own log
---is renamed to script.log.
---@param path string
function singleton.vacate_log(path)
  if path == singleton.log then
    singleton.log = path:gsub("[^/]*$", "script.log", 1)
    os.rename(path, singleton.log)
  end
end

return read_only(singleton)
