-- Finding out what this node has, for planning. The owner does that for itself, and each agent when
-- the owner asks.
local backend = require "distrun.process.backend"
local device = require "distrun.process.device"
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local programs = require "distrun.plan.program"
local rank_environment = require "distrun.plan.rank_variables"

local file = lazy "distrun.util.file"
local net_address = lazy "distrun.net.address"
local topology = lazy "distrun.process.topology"

local inventories = {}

---The interface that NCCL's configuration files name. A variable of ours would override it.
---@return string?
local function read_nccl_interface()
  local own = os.getenv "NCCL_CONF_FILE" or (os.getenv "HOME" or "") .. "/.nccl.conf"
  for _, path in ipairs { own, "/etc/nccl.conf" } do
    local named = ("\n" .. (file.read_text(path) or "")):match "\nNCCL_SOCKET_IFNAME=([^\r\n]+)"
    if named then
      return named
    end
  end
  return nil
end

---@param options distrun.JobOptions those of a role
---@param mode distrun.LaunchMode
---@return distrun.RoleDevices? devices
---@return string? err
local function find_devices(options, mode)
  local kind, err = backend.choose_device(options)
  if not kind then
    return nil, err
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
  if options.bind == "core" or options.bind == "numa" then
    inventory.cpu_sets = topology.cpu_sets(options.bind, native.allowed_cpus())
  end
  for _, name in ipairs(rank_environment.INHERITED) do
    inventory.variables[name] = os.getenv(name)
  end
  if mode.has_cluster and not inventory.variables.NCCL_SOCKET_IFNAME then
    inventory.variables.NCCL_SOCKET_IFNAME = read_nccl_interface()
  end
  return inventory
end

return inventories
