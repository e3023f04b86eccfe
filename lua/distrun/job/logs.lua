-- The log files of --log-dir, on this node.
local lazy = require "distrun.util.lazy"
local singleton = require "distrun.process.singleton"

local file = lazy "distrun.util.file"

local logs = {}

local is_begun = {} ---@type table<string, true>

---Makes the folders for the logs of this node's ranks.
---@param plan distrun.Plan
---@return string? err
function logs.prepare(plan)
  local role
  for _, rank in ipairs(plan.own_ranks) do
    if rank.log and rank.role ~= role then
      role = rank.role
      singleton.vacate_log(rank.log)
      local err = file.make_folders_for(rank.log)
      if err then
        return "cannot make the log folder: " .. err
      end
    end
  end
  return nil
end

---The first job of this process that writes a log empties it, and later spawns add to it.
---@param path string
---@return boolean appends
function logs.begin(path)
  local appends = is_begun[path] == true
  is_begun[path] = true
  return appends
end

return logs
