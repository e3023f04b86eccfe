-- Which CPUs each rank is bound to, for --bind core and --bind numa.
local affinity = {}

---Neighbouring ranks talk to each other most, so they share a NUMA node. They never share a core
---while another core is free.
---@param unit string "core" or "numa"
---@param count integer the number of ranks on the node
---@param sets integer[][] the CPUs of each core or NUMA node
---@return integer[][] cpus by local rank + 1
function affinity.assign(unit, count, sets)
  local cpus = {}
  for rank = 0, count - 1 do
    local index = unit == "core" and rank % #sets or math.floor(rank * #sets / count)
    cpus[rank + 1] = sets[index + 1]
  end
  return cpus
end

return affinity
