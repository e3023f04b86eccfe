-- Which CPUs each rank is bound to, from the kernel's lists of sibling threads and NUMA nodes.
local ranks = require "distrun.util.ranks"

local binding = {}

---@param path string
---@return table<integer, true> numbers empty if the file is missing
local function read_list(path)
  local file = io.open(path)
  local text = file and file:read "*l"
  if file then
    file:close()
  end
  return text and ranks.parse(text) or {}
end

---Groups the allowed CPUs. Those that the kernel says nothing about stand alone.
---@param allowed integer[]
---@param neighbours fun(cpu: integer): table<integer, true>
---@return integer[][]
local function partition(allowed, neighbours)
  local sets, set_of = {}, {}
  for _, cpu in ipairs(allowed) do
    if not set_of[cpu] then
      sets[#sets + 1] = {}
      set_of[cpu] = sets[#sets]
      for other in next, neighbours(cpu) do
        set_of[other] = set_of[other] or set_of[cpu]
      end
    end
    table.insert(set_of[cpu], cpu)
  end
  return sets
end

---@param how string "core" or "numa"
---@param count integer the ranks on this node
---@param allowed integer[] the CPUs that we may use
---@param system? string in place of /sys/devices/system
---@return integer[][] cpus by local rank + 1
function binding.assign(how, count, allowed, system)
  system = system or "/sys/devices/system"
  local sets = partition(allowed, function(cpu)
    if how == "core" then
      return read_list(("%s/cpu/cpu%d/topology/thread_siblings_list"):format(system, cpu))
    end
    for node in next, read_list(system .. "/node/online") do
      local cpus = read_list(("%s/node/node%d/cpulist"):format(system, node))
      if cpus[cpu] then
        return cpus
      end
    end
    return read_list(system .. "/cpu/online") -- a kernel without NUMA
  end)
  local cpus = {}
  for rank = 0, count - 1 do
    -- Neighbouring ranks talk most, so they share a NUMA node, but never a core while one is free.
    cpus[rank + 1] = sets[(how == "core" and rank % #sets or math.floor(rank * #sets / count)) + 1]
  end
  return cpus
end

---The allowed CPUs of a PCI device's NUMA node; nil if that is none of them, or all.
---@param address string like 0000:3B:00.0
---@param allowed integer[]
---@param devices? string in place of /sys/bus/pci/devices
---@return integer[]?
function binding.near(address, allowed, devices)
  local near =
    read_list(("%s/%s/local_cpulist"):format(devices or "/sys/bus/pci/devices", address:lower()))
  local cpus = {}
  for _, cpu in ipairs(allowed) do
    cpus[#cpus + 1] = near[cpu] and cpu or nil
  end
  return #cpus > 0 and #cpus < #allowed and cpus or nil
end

return binding
