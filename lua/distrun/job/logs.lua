-- The folders of this node's log files. A new run first moves the logs of the run before it away.
local lazy = require "distrun.util.lazy"
local rank_streams = require "distrun.plan.rank_streams"
local singleton = require "distrun.process.singleton"

local file = lazy "distrun.util.file"
local uv = lazy "luv"

local logs = {}

-- This file of a log folder has the time of the run whose logs are there. It tells the nodes of one
-- run that share a disk not to move each other's logs.
local MARKER = "/.run"
local TIME_PATTERN = "^%d+%-%d+%-%d+T[%d.]+$"
local ATTEMPT_PATTERN = "^attempt%-%d+$"

local run_time ---@type string?
local is_claimed = {} ---@type table<string, true>

---@param seconds integer
---@param milliseconds number
---@return string
local function format_time(seconds, milliseconds)
  return ("%s.%03d"):format(os.date("%Y-%m-%dT%H.%M.%S", seconds), milliseconds)
end

---When this run began. A script and all its spawns are one run.
---@return string
function logs.run_time()
  if not run_time then
    local seconds, microseconds = uv.gettimeofday()
    run_time = singleton.run_time or format_time(seconds, microseconds / 1000)
  end
  return run_time
end

---@param folder string
---@return string[] names none if it cannot be read
local function list_folder(folder)
  local names, entries = {}, uv.fs_scandir(folder)
  if entries then
    for name in uv.fs_scandir_next, entries do
      names[#names + 1] = name
    end
  end
  return names
end

---Whether a folder is one that we have made for a role, and not something of the user's.
---@param path string
---@return boolean
local function has_attempts(path)
  local names = list_folder(path)
  for _, name in ipairs(names) do
    if not name:find(ATTEMPT_PATTERN) then
      return false
    end
  end
  return #names > 0
end

---A role that is called "earlier" shares its folder with the archive, so its attempts are listed singly.
---@param folder string
---@return string[] paths of the folders with a run's logs, relative to `folder`
local function list_logs(folder)
  local paths = {}
  for _, name in ipairs(list_folder(folder)) do
    if name ~= "earlier" and has_attempts(folder .. "/" .. name) then
      paths[#paths + 1] = name
    end
  end
  for _, name in ipairs(list_folder(folder .. "/earlier")) do
    if name:find(ATTEMPT_PATTERN) then
      paths[#paths + 1] = "earlier/" .. name
    end
  end
  return paths
end

---Moves the logs of any other run to DIR/earlier/TIME. Another node may be doing the same, so a move
---may fail. If a log is still there afterwards, this run adds to it.
---@param options distrun.JobOptions
---@param time string of this run
function logs.claim_folder(options, time)
  local folder = options.log_dir
  if not folder or is_claimed[folder] or rank_streams.has_torchrun_logs(options) then
    return
  end
  is_claimed[folder] = true
  local earlier = (file.read_text(folder .. MARKER) or ""):match(TIME_PATTERN)
  if earlier == time or not time:find(TIME_PATTERN) or file.make_folders_for(folder .. MARKER) then
    return
  end
  for _, name in ipairs(list_logs(folder)) do
    local path = folder .. "/" .. name
    local stat = uv.fs_stat(path)
    if stat then
      earlier = earlier or format_time(stat.mtime.sec, stat.mtime.nsec / 1e6)
      local target = ("%s/earlier/%s/%s"):format(folder, earlier, name)
      file.make_folders_for(target)
      os.rename(path, target)
    end
  end
  file.write(folder .. MARKER, time)
end

---@param plan distrun.Plan
---@return string? err
local function make_folders(plan)
  if plan.private_log_dir then
    uv.fs_mkdir(plan.private_log_dir, tonumber("700", 8))
  end
  for _, rank in ipairs(plan.own_ranks) do
    local path = rank.log
    if path then
      singleton.vacate_log(path)
    elseif plan.torchrun_log_dir then
      path = rank_streams.output_of(plan, rank, false).error_file
    end
    local err = path and file.make_folders_for(path)
    if err then
      return err
    end
  end
  return nil
end

---Makes the folders for the logs of this node's ranks. On a full disk it takes the logs out of the plan.
---@param plan distrun.Plan
---@return string? err
function logs.prepare(plan)
  local err = make_folders(plan)
  if not err then
    return nil
  elseif not err:find "^ENOSPC" and not err:find "error %-122" then -- libuv has no name for EDQUOT.
    return "cannot make the log folder: " .. err
  end
  io.stderr:write(
    "distrun: warning: the job runs without logs, since their disk is full: ",
    err,
    "\n"
  )
  plan.torchrun_log_dir = nil
  for _, rank in ipairs(plan.own_ranks) do
    rank.log = nil
  end
  return nil
end

return logs
