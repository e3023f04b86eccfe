-- The hosts of a job whose owner starts the nodes, as they change between attempts. A spare takes the
-- place of the host that it replaces, so all other ranks keep their numbers.
local lists = require "distrun.util.lists"
local programs = require "distrun.plan.program"

---@class distrun.HostPool
---@field cluster distrun.Cluster
---@field lists distrun.Host[][] the job's own and those of its roles, which are changed in place
---@field spares distrun.Host[] those that are still unused
---@field least number the fewest hosts with which the job goes on
local HostPool = {}
HostPool.__index = HostPool

---@param hosts distrun.Host[]
---@param names string[]
---@return distrun.Host[] copy
local function without(hosts, names)
  return lists.filter(hosts, function(host)
    return not lists.index_of(names, host.name)
  end)
end

---A spare that is also among the job's hosts, as in an allocation, is held back.
---@param options distrun.JobOptions whose hosts are replaced by a copy
---@param program distrun.Program
---@param cluster distrun.Cluster
---@return distrun.HostPool
function HostPool.new(options, program, cluster)
  local spares = without(options.spares or {}, {})
  local self =
    { cluster = cluster, lists = {}, spares = spares, least = options.min_nodes or math.huge }
  local holders = { options, cluster }
  for _, world in ipairs(programs.worlds_of(options, program)) do
    for _, role in ipairs(world.program.roles or {}) do
      holders[#holders + 1] = role.options
    end
  end
  for _, holder in ipairs(holders) do
    if holder.hosts then
      holder.hosts = without(holder.hosts, lists.pluck(spares, "name"))
      table.insert(self.lists, holder.hosts)
    end
  end
  for _, spare in ipairs(spares) do
    cluster.host_of_name[spare.name] = cluster.host_of_name[spare.name] or spare
  end
  return setmetatable(self, HostPool)
end

---@return string[]
function HostPool:names()
  return lists.union(lists.map(self.lists, function(hosts)
    return lists.pluck(hosts, "name")
  end))
end

---@return boolean whether the job could go on without one more host
function HostPool:has_room()
  return #self.spares > 0 or #self:names() > self.least
end

---@return string? err
function HostPool:check()
  local count = #self:names()
  if count < self.least and self.least < math.huge then
    return ("--min-nodes is %d, but the job has only %d hosts"):format(self.least, count)
  end
  for _, hosts in ipairs(self.lists) do
    if #hosts == 0 then
      return "no host is left for the ranks"
    end
  end
  return nil
end

---@param name string
---@return boolean whether it is, or has been, a host or a spare of the job
function HostPool:knows(name)
  return self.cluster.host_of_name[name] ~= nil
end

---Takes a host out of the job, or out of the spares.
---@param name string
---@return boolean is_gone false if the job cannot do without it
function HostPool:remove(name)
  self.spares = without(self.spares, { name })
  if not lists.index_of(self:names(), name) then
    return true
  elseif not self:has_room() then
    return false
  end
  local spare, has_other_slots = table.remove(self.spares, 1), false
  for _, hosts in ipairs(self.lists) do
    local index = lists.index_of(lists.pluck(hosts, "name"), name)
    if index and spare then
      has_other_slots = has_other_slots or (spare.slots or hosts[index].slots) ~= hosts[index].slots
      hosts[index] = { name = spare.name, slots = spare.slots or hosts[index].slots }
    elseif index then
      table.remove(hosts, index)
    end
  end
  if self.cluster.nodes[name] then
    self.cluster:drop(name)
  end
  io.stderr:write(
    spare and ("distrun: %s takes the place of %s\n"):format(spare.name, name)
      or ("distrun: the job goes on without %s\n"):format(name)
  )
  if has_other_slots then
    io.stderr:write "distrun: warning: it has other slots, so ranks may get other numbers\n"
  end
  return true
end

return HostPool
