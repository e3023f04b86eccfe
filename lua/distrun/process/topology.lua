-- Which CPUs belong together, from the kernel's lists of sibling threads and NUMA nodes.
local lists = require "distrun.util.lists"
local ranks = require "distrun.util.ranks"

local topology = {}

---@param path string a file with a list like "0-3,8"
---@return table<integer, true> numbers empty if the file is missing
local function read_list(path)
  local file = io.open(path)
  if not file then
    return {}
  end
  local text = file:read "*l"
  file:close()
  return text and ranks.parse(text) or {}
end

---@param system string
---@param cpu integer
---@return table<integer, true>
local function core_of(system, cpu)
  return read_list(("%s/cpu/cpu%d/topology/thread_siblings_list"):format(system, cpu))
end

---@param system string
---@param cpu integer
---@return table<integer, true>
local function numa_node_of(system, cpu)
  for node in next, read_list(system .. "/node/online") do
    local cpus = read_list(("%s/node/node%d/cpulist"):format(system, node))
    if cpus[cpu] then
      return cpus
    end
  end
  return read_list(system .. "/cpu/online") -- The kernel has no NUMA support.
end

---@param system string
---@param cpu integer
---@return table<integer, true>
local function socket_of(system, cpu)
  return read_list(("%s/cpu/cpu%d/topology/core_siblings_list"):format(system, cpu))
end

local NEIGHBOURS = { core = core_of, socket = socket_of, numa = numa_node_of }

---Groups the allowed CPUs by a unit. A CPU that the kernel says nothing about is a
---group of its own.
---@param unit string "hwthread", "core", "socket" or "numa"
---@param allowed integer[]
---@param system? string in place of /sys/devices/system
---@return integer[][]
function topology.cpu_sets(unit, allowed, system)
  local neighbours_of = NEIGHBOURS[unit]
  local sets, set_of = {}, {}
  for _, cpu in ipairs(allowed) do
    if not set_of[cpu] then
      sets[#sets + 1] = {}
      set_of[cpu] = sets[#sets]
      for other in next, neighbours_of and neighbours_of(system or "/sys/devices/system", cpu) or {} do
        set_of[other] = set_of[other] or set_of[cpu]
      end
    end
    table.insert(set_of[cpu], cpu)
  end
  return sets
end

---The allowed CPUs on a PCI device's NUMA node. It gives nil if those are none of them, or all.
---@param address string like 0000:3B:00.0
---@param allowed integer[]
---@param devices? string in place of /sys/bus/pci/devices
---@return integer[]?
function topology.cpus_near(address, allowed, devices)
  devices = devices or "/sys/bus/pci/devices"
  local is_near = read_list(("%s/%s/local_cpulist"):format(devices, address:lower()))
  local cpus = lists.filter(allowed, function(cpu)
    return is_near[cpu]
  end)
  return #cpus > 0 and #cpus < #allowed and cpus or nil
end

return topology
