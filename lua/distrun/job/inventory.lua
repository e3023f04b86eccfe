-- Finding out what this node has, for planning. The owner does that for itself, and each agent when
-- the owner asks.
local backend = require "distrun.process.backend"
local device = require "distrun.process.device"
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local programs = require "distrun.plan.program"
local rank_environment = require "distrun.plan.rank_variables"

local affinity = lazy "distrun.plan.affinity"
local file = lazy "distrun.util.file"
local net_address = lazy "distrun.net.address"
local topology = lazy "distrun.process.topology"
local uv = lazy "luv"

local inventories = {}

---@param options distrun.JobOptions those of a role
---@param mode distrun.LaunchMode
---@return distrun.RoleDevices? devices
---@return string? err
local function find_devices(options, mode)
  local kind, err = backend.choose_device(options)
  if not kind then
    return nil, err
  elseif kind == "cpu" and options.needs_gpu then
    return nil,
      "--nproc-per-node gpu needs a GPU, and none is usable (see distrun info); auto takes the cores then"
  end
  local devices = { type = kind, accelerators = {} }
  if kind == "cpu" or mode.has_external_ranks then
    return devices
  end
  for i, found in ipairs((device.discover(kind, options.env))) do
    devices.accelerators[i] = { index = found.index }
    if found.pci and (options.bind or "auto") == "auto" then
      devices.accelerators[i].cpus = topology.cpus_near(found.pci, native.allowed_cpus())
    end
  end
  return devices
end

---@param options distrun.JobOptions
---@param roles distrun.Role[] those that may have ranks here
---@param mode distrun.LaunchMode
---@return distrun.Inventory? inventory
---@return string? err
function inventories.take(options, roles, mode)
  local inventory = {
    host = native.hostname(),
    cores = native.usable_cores(),
    devices = {},
    interfaces = mode.has_cluster and net_address.interfaces() or {},
    variables = {},
  }
  for _, role in ipairs(roles) do
    local devices, err = find_devices(programs.options_of(options, role), mode)
    if not devices then
      return nil, programs.in_role(role, err --[[@as string]])
    end
    inventory.devices[role.name] = devices
  end
  if options.bind or options.map_by then
    local bound, mapped = affinity.units_of(options)
    inventory.cpu_sets = bound and topology.cpu_sets(bound, native.allowed_cpus())
    inventory.cpu_domains = mapped and topology.cpu_sets(mapped, native.allowed_cpus())
  end
  for _, name in ipairs(rank_environment.INHERITED) do
    inventory.variables[name] = os.getenv(name)
  end
  if mode.has_cluster and mode.owner_starts_nodes then
    inventory.folder, inventory.programs = uv.cwd(), {}
    for _, role in ipairs(roles) do
      inventory.programs[role.name] = role.command and file.find_program(role.command)
    end
  end
  return inventory
end

return inventories
