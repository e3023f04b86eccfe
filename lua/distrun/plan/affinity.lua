-- Which CPUs each rank is bound to, for --bind and --map-by.
local lists = require "distrun.util.lists"

local affinity = {}

local IS_PART_OF_NODE = { hwthread = true, core = true, socket = true, numa = true }

---What ranks are bound to, and what they are dealt out over within a node. As in Open MPI, a mapping
---binds too, unless the options say otherwise.
---@param options distrun.JobOptions
---@return string? bound
---@return string? mapped
function affinity.units_of(options)
  local mapping = options.map_by or {}
  local mapped = IS_PART_OF_NODE[mapping.unit] and mapping.unit or nil
  local bound = options.bind or mapping.cores and "core" or mapped
  return IS_PART_OF_NODE[bound] and bound or nil, mapped
end

---@param a integer[]
---@param b integer[]
---@return boolean
local function overlap(a, b)
  return lists.index_of(a, b[1]) ~= nil or lists.index_of(b, a[1]) ~= nil
end

---Deals the ranks out over the domains, and gives each the next free sets there.
---@param mapping distrun.Mapping
---@param count integer the number of ranks on the node
---@param sets integer[][] the CPUs of each unit of binding
---@param domains? integer[][] those of each unit of mapping; nil if that is the node
---@return integer[][] cpus by local rank + 1
function affinity.map(mapping, count, sets, domains)
  local cpus, taken = {}, {}
  for rank = 0, count - 1 do
    local domain = domains and math.floor(rank / (mapping.count or 1)) % #domains + 1 or 1
    local inside = lists.filter(sets, function(set)
      return not domains or overlap(set, domains[domain])
    end)
    cpus[rank + 1] = {}
    for _ = 1, math.min(mapping.cores or 1, #inside) do
      local set = inside[(taken[domain] or 0) % #inside + 1]
      table.move(set, 1, #set, #cpus[rank + 1] + 1, cpus[rank + 1])
      taken[domain] = (taken[domain] or 0) + 1
    end
    table.sort(cpus[rank + 1])
  end
  return cpus
end

---Neighbouring ranks talk to each other most, so they share a NUMA node. They never share a core
---while another core is free.
---@param unit string that of the sets
---@param count integer the number of ranks on the node
---@param sets integer[][] the CPUs of each such unit
---@return integer[][] cpus by local rank + 1
function affinity.assign(unit, count, sets)
  local cpus = {}
  for rank = 0, count - 1 do
    local index = (unit == "core" or unit == "hwthread") and rank % #sets
      or math.floor(rank * #sets / count)
    cpus[rank + 1] = sets[index + 1]
  end
  return cpus
end

return affinity
