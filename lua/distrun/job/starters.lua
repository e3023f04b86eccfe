-- The starters that an owner or an agent keeps for --standby, one for each rank of its node. They outlast
-- the supervisor of an attempt, and hold the standbys (src/base/standby.h).
local native = require "distrun.native"
local uv = require "luv"

local starters = {}

---@type table<string, {world: string, link: distrun.Link, pid: integer}> by the name of its socket
local running = {}

---@param name string
local function stop(name)
  running[name].link:close()
  uv.kill(running[name].pid, "sigcont") -- Somebody may have stopped it.
  native.wait_for_child(running[name].pid)
  running[name] = nil
end

---Finds a rank's starter, or starts it.
---@param job distrun.Job
---@param rank distrun.RankPlan
---@return string? name of its socket; nil if it cannot start, so that the rank goes without a standby
function starters.provide(job, rank)
  local name = ("distrun-standby-%s-%d-%d"):format(job.plan.id, uv.os_getpid(), rank.local_rank)
  if running[name] and running[name].link:is_broken() then
    stop(name)
  end
  local listener = not running[name] and native.listen_locally(name)
  if listener then
    local link, pid = native.start_starter(not job.has_input, { listener })
    listener:close()
    running[name] = link and { world = job.plan.id, link = link, pid = pid }
    repeat
      local reason = link and select(2, link:read())
    until reason ~= "signal"
  end
  return running[name] and name
end

---Ends starters with their standbys. No attempt of their worlds may be running.
---@param world? string a world's id; by default all
function starters.stop(world)
  for name, starter in next, running do
    if not world or starter.world == world then
      stop(name)
    end
  end
end

return starters
