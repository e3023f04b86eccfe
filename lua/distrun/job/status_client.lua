-- Finding this user's jobs on the node, and asking their supervisors about them.
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"

local rank_status = lazy "distrun.report.rank_status"

local visit = {}

local PATIENCE = 10 -- seconds; a survey of many busy ranks takes a few

---@class distrun.RunningJob
---@field id string
---@field pid integer its owner's
---@field world_size integer
---@field restarts integer
---@field seconds number since it started
---@field command string
---@field is_lone boolean
---@field link distrun.Link

---@param id string a job's, or empty for the start that all have
---@param node? integer since several may share a network namespace
---@return string
function visit.socket_name(id, node)
  return ("distrun-%d-%s%s"):format(
    select(2, native.process_ids()),
    id,
    node and ("%x"):format(node) or ""
  )
end

---@param link distrun.Link
---@param deadline number
---@return string? kind
---@return any fields or why there are none
local function receive(link, deadline)
  while true do
    local kind, fields = link:receive(deadline)
    if kind or fields ~= "signal" then
      return kind, fields
    end
  end
end

---@return string[]? ids
---@return string? problem
local function list_ids()
  local file, problem = io.open "/proc/net/unix"
  if not file then
    return nil, "cannot look for jobs: " .. problem
  end
  local ids, listed = {}, {}
  for id in file:read("*a"):gmatch(" @" .. visit.socket_name(""):gsub("%-", "%%-") .. "(%x+)\n") do
    ids[#ids + 1], listed[id] = not listed[id] and id or nil, true
  end
  file:close()
  return ids
end

---A job that ends meanwhile is left out, and one that does not answer gets a warning.
---@return distrun.RunningJob[]? jobs the oldest first
---@return string? problem
function visit.list()
  local ids, problem = list_ids()
  local links, jobs, deadline = {}, {}, native.now() + 2
  for _, id in ipairs(ids or {}) do
    links[id] = native.connect_link(visit.socket_name(id))
  end
  local is_listed = {}
  for id, link in pairs(links) do
    local kind, fields = receive(link, deadline)
    if kind == "about" and not is_listed[fields[1]] then
      is_listed[fields[1]] = true
      jobs[#jobs + 1] = {
        id = fields[1],
        pid = tonumber(fields[2]),
        world_size = tonumber(fields[3]),
        restarts = tonumber(fields[4]),
        seconds = native.now() - fields[5],
        command = fields[6],
        is_lone = fields[7] == "1",
        link = link,
      }
    elseif fields == "timeout" then
      io.stderr:write(("distrun: warning: the supervisor of job %s does not answer\n"):format(id))
    end
  end
  local has_ranks = {}
  for _, job in ipairs(jobs) do
    has_ranks[job.pid] = has_ranks[job.pid] or not job.is_lone
  end
  for i = #jobs, 1, -1 do
    if jobs[i].is_lone and has_ranks[jobs[i].pid] then -- its spawn stands for it
      table.remove(jobs, i).link:close()
    end
  end
  table.sort(jobs, function(a, b)
    return a.seconds > b.seconds
  end)
  return ids and jobs, problem
end

---@param job distrun.RunningJob
---@return distrun.Sighting[]? sightings
---@return string? problem
function visit.survey(job)
  local sightings, deadline = {}, native.now() + PATIENCE
  job.link:send("survey", {})
  while true do
    local kind, fields = receive(job.link, deadline)
    if kind == "done" then
      return rank_status.sort(sightings)
    elseif kind ~= "where" then
      return nil,
        ("job %s %s"):format(job.id, fields == "timeout" and "does not answer" or "has ended")
    end
    sightings[#sightings + 1] = rank_status.read_sighting(fields)
  end
end

return visit
