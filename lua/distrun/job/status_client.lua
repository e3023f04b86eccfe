-- Finding this user's jobs on the node, and asking their supervisors where the ranks are.
local lazy = require "distrun.util.lazy"
local lists = require "distrun.util.lists"
local native = require "distrun.native"
local protocol = require "distrun.net.protocol"
local rank_status = require "distrun.report.rank_status"
local supervisor_setup = require "distrun.job.supervisor_setup"

local report_json = lazy "distrun.report.json"

local status_client = {}

-- In seconds. A status query of many busy ranks takes a few.
local LIST_TIMEOUT, QUERY_TIMEOUT = 2, 10

---@class distrun.RunningJob
---@field id string
---@field pid integer its owner's
---@field world_size integer
---@field restarts integer
---@field seconds number since it started
---@field command string
---@field is_singleton boolean
---@field link distrun.Link

---@return table<string, distrun.Link>? links to each supervisor, by the end of its socket's name
---@return string? err
local function connect_to_all()
  local file, err = io.open "/proc/net/unix"
  if not file then
    return nil, "cannot look for jobs: " .. err
  end
  local links = {}
  local pattern = " @" .. supervisor_setup.socket_name(""):gsub("%-", "%%-") .. "(%x+)\n"
  for suffix in file:read("*a"):gmatch(pattern) do
    links[suffix] = links[suffix] or native.connect_link(supervisor_setup.socket_name(suffix))
  end
  file:close()
  return links
end

---A singleton that is running a spawn is left out, since the spawn's job stands for it.
---@param jobs distrun.RunningJob[]
---@return distrun.RunningJob[]
local function without_spawning_scripts(jobs)
  local has_spawned = {}
  for _, job in ipairs(jobs) do
    has_spawned[job.pid] = has_spawned[job.pid] or not job.is_singleton
  end
  return lists.filter(jobs, function(job)
    if job.is_singleton and has_spawned[job.pid] then
      job.link:close()
      return false
    end
    return true
  end)
end

---@param info distrun.Message a job_info
---@param link distrun.Link
---@return distrun.RunningJob
local function read_info(info, link)
  return {
    id = info.id,
    pid = info.owner_pid,
    world_size = info.world_size,
    restarts = info.attempt,
    seconds = native.now() - info.started,
    command = info.title,
    is_singleton = info.is_singleton,
    link = link,
  }
end

---@param plan distrun.Plan of a world that this process owns
---@return distrun.RunningJob? job nil if its supervisor does not answer
function status_client.connect(plan)
  local link = native.connect_link(supervisor_setup.socket_name(plan.id, plan.node))
  local info = link and protocol.expect(link, "job_info", native.now() + LIST_TIMEOUT)
  return info and read_info(info, assert(link))
end

---A job that ends meanwhile is left out, and one that does not answer gets a warning.
---@return distrun.RunningJob[]? jobs the oldest first
---@return string? err
function status_client.list()
  local deadline = native.now() + LIST_TIMEOUT
  local links, err = connect_to_all()
  if not links then
    return nil, err
  end
  local jobs, is_listed = {}, {}
  for suffix, link in pairs(links) do
    local info, reason = protocol.expect(link, "job_info", deadline)
    if info and not is_listed[info.id] then
      is_listed[info.id] = true
      jobs[#jobs + 1] = read_info(info, link)
    elseif reason == "timeout" then
      io.stderr:write(
        ("distrun: warning: the supervisor of job %s does not answer\n"):format(suffix)
      )
    end
  end
  jobs = without_spawning_scripts(jobs)
  table.sort(jobs, function(a, b)
    return a.seconds > b.seconds
  end)
  return jobs
end

---@param job distrun.RunningJob
---@param is_brief? boolean ask no rank for its stack
---@return distrun.RankStatus[]? statuses
---@return string? err
function status_client.query(job, is_brief)
  local statuses = {}
  job.link:send("query_status", { is_final = false, is_brief = is_brief == true })
  local _, reason = protocol.wait_for(job.link, native.now() + QUERY_TIMEOUT, function(message)
    if message and message.kind == "rank_status" then
      statuses[#statuses + 1] = rank_status.read(message)
    end
    return message and message.kind == "status_done"
  end)
  if reason then
    return nil,
      ("job %s %s"):format(job.id, reason == "timeout" and "does not answer" or "has ended")
  end
  return rank_status.sort(statuses)
end

---@param job distrun.RunningJob
---@return table for JSON
function status_client.describe_job(job)
  return {
    job = job.id,
    pid = job.pid,
    world_size = job.world_size,
    restarts = job.restarts,
    seconds = math.floor(job.seconds * 1000) / 1000,
    command = report_json.field(job.command),
  }
end

---@param job distrun.RunningJob
---@param statuses distrun.RankStatus[]
---@return table for JSON
function status_client.describe(job, statuses)
  local described, field = status_client.describe_job(job), report_json.field
  described.ranks = {}
  for i, rank in ipairs(statuses) do
    described.ranks[i] = {
      rank = rank.rank,
      host = field(rank.host),
      pid = field(rank.pid),
      state = rank.state,
      last_call = field(rank.call),
      location = field(rank_status.location(rank)),
      traceback = field(rank.traceback),
      waited = rank.waited_ms / 1000,
      waiting_for = rank.awaited,
      calls = rank.calls,
      cpu_percent = field(rank.cpu_percent),
      rss = field(rank.rss),
      last_output = field(rank.last_output),
      silent_for = field(rank.silent_ms and rank.silent_ms / 1000),
      straggler = rank.straggler_percent ~= nil,
    }
  end
  return described
end

return status_client
