-- Who this process is in its job: its rank, its node, and who has started it.
local read_only = require "distrun.util.read_only"

---The ranks of one role, which are consecutive.
---@class distrun.RoleSpan
---@field name string
---@field first integer
---@field count integer

---@class distrun.Identity
---@field rank integer
---@field world_size integer
---@field local_rank integer
---@field local_world_size integer
---@field node_ranks integer[] the world ranks of this node
---@field node_rank integer
---@field node_count integer
---@field attempt integer how often the job has been restarted
---@field launcher? string who has started this rank; nil in a script that runs by itself
---@field is_external? boolean a launcher other than distrun has started this process
---@field is_unauthenticated? boolean its owner may be a stranger, whose code it must not run
---@field roles? distrun.RoleSpan[] the roles of this world, if distrun has planned it
local identity = {
  rank = 0,
  world_size = 1,
  local_rank = 0,
  local_world_size = 1,
  node_ranks = { 0 },
  node_rank = 0,
  node_count = 1,
  attempt = 0,
}

---Sets these fields, and keeps the others.
---@param fields table
function identity.update(fields)
  for name, value in next, fields do
    identity[name] = value
  end
end

---Makes this process a script that runs by itself, though a supervisor has started it.
function identity.forget_launcher()
  identity.launcher = nil
end

---@return fun() restore makes the identity what it is now
function identity.save()
  local saved = {}
  for name, value in next, identity do
    saved[name] = value
  end
  return function()
    for name in next, identity do
      identity[name] = saved[name]
    end
  end
end

return read_only(identity)
