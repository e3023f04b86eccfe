-- Chooses, probes and starts the backend that moves this rank's tensors. All that this file knows
-- about a backend comes from the backend's table in C; see src/backend/backend.h.
local device = require "distrun.process.device"
local identity = require "distrun.process.identity"
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local settings = require "distrun.process.settings"

local failure = lazy "distrun.util.failure"
local net_address = lazy "distrun.net.address"
local probe = lazy "distrun.process.probe"

local backend = {}

---@class distrun.BackendInfo
---@field available boolean
---@field version? string
---@field library? string the file that loaded
---@field reason? string why it is not available

local TABLES = native.list_backends()

---The names that users may give.
---@type string[]
backend.NAMES = {}

---A name has one table for each device type that it serves: "nccl" has NCCL's and RCCL's.
---@type table<string, distrun.BackendTable[]>
local tables_by_name = {}

for _, entry in ipairs(TABLES) do
  if not tables_by_name[entry.name] then
    tables_by_name[entry.name] = {}
    table.insert(backend.NAMES, entry.name)
  end
  table.insert(tables_by_name[entry.name], entry)
end

---@param name? string
---@return distrun.BackendTable[] tables none for nil and "auto"
local function tables_of(name)
  return tables_by_name[name] or {}
end

---@param name? string
---@param kind? string a device type
---@return distrun.BackendTable?
local function find_table(name, kind)
  for _, entry in ipairs(tables_of(name)) do
    if entry.device == kind then
      return entry
    end
  end
  return nil
end

---Whether any table with this name has the flag.
---@param name? string
---@param flag "is_single_node"|"needs_mpi_launcher"|"has_init"
---@return boolean
local function has_flag(name, flag)
  for _, entry in ipairs(tables_of(name)) do
    if entry[flag] then
      return true
    end
  end
  return false
end

---The table for a backend that the user has named without a device: the first one whose device is
---usable, or else the first one.
---@param name string
---@param variables? distrun.Variables
---@return distrun.BackendTable
local function preferred_table(name, variables)
  local tables = tables_of(name)
  if #tables > 1 then -- looking for devices is slow, and a single table leaves no choice
    for _, entry in ipairs(tables) do
      if device.resolve(entry.device, variables) then
        return entry
      end
    end
  end
  return tables[1]
end

---The name that the native functions take. For example, "nccl" on the device "rocm" is "rccl".
---@param name string
---@param kind? string a device type
---@return string
function backend.library_name(name, kind)
  local entry = find_table(name, kind)
  return entry and entry.library_name or name
end

---Finds out whether a backend is available, which takes both its library and a device.
---@param name string
---@param variables? distrun.Variables
---@param kind? string the device type, if the user has named one
---@return distrun.BackendInfo
function backend.probe(name, variables, kind)
  local entry = find_table(name, kind) or preferred_table(name, variables)
  if entry.is_builtin then
    return native.probe_backend(entry.library_name)
  end
  local found, err = probe.ask("probe_backend", entry.library_name, variables)
  found = found or { reason = err }
  local _, device_err = device.resolve(entry.device, variables)
  local reason = device_err or found.reason
  if device_err and found.reason then
    reason = device_err .. "; and " .. found.reason
  end
  return {
    available = not reason,
    version = found.version,
    library = found.library,
    reason = reason,
  }
end

---Probes every backend.
---@param variables? distrun.Variables
---@param kind? string the device in use
---@return table<string, distrun.BackendInfo>
function backend.all(variables, kind)
  local all = {}
  for _, name in ipairs(backend.NAMES) do
    all[name] = backend.probe(name, variables, kind)
  end
  return all
end

---The backend that `dist.init` has named. It overrides the command line's.
---@type string?
backend.chosen = nil

---The named backend if it serves the device type, and otherwise the first backend that serves the
---device type and this many nodes. It probes nothing.
---@param kind string a device type that holds tensors
---@param named? string
---@param node_count integer
---@return string
function backend.name_for(kind, named, node_count)
  if named and find_table(named, kind) then
    return named
  end
  for _, entry in ipairs(TABLES) do
    if entry.device == kind and (node_count <= 1 or not entry.is_single_node) then
      return entry.name
    end
  end
  error("no backend moves tensors on device " .. kind)
end

---The backend that this rank uses for a device type.
---@param kind? string by default this rank's device type
---@return string
function backend.name(kind)
  return backend.name_for(
    kind or device.type(),
    backend.chosen or settings.options.backend,
    identity.node_count
  )
end

---Whether the launcher must serve MPI to the ranks of this backend.
---@param name? string
---@return boolean
function backend.needs_mpi_launcher(name)
  return has_flag(name, "needs_mpi_launcher")
end

---Says why a backend cannot serve a world, if it cannot. It probes nothing.
---@param name? string
---@param world_size integer
---@param node_count integer
---@param has_mpi boolean the launcher of the ranks serves MPI
---@return string? err
function backend.check_world(name, world_size, node_count, has_mpi)
  if node_count > 1 and has_flag(name, "is_single_node") then
    local message = "backend %s stays on one node, but the job has %d; gloo and mpi cross them"
    return message:format(name, node_count)
  elseif world_size > 1 and not has_mpi and backend.needs_mpi_launcher(name) then
    return ("backend %s must be chosen as the ranks are started, with --backend and without --pmi none"):format(
      name
    )
  end
  return nil
end

---The network interface that reaches the other nodes, or loopback if there are none.
---@return string
local function own_interface()
  local address = identity.node_count > 1 and native.node_address() or "127.0.0.1"
  return net_address.interfaces()[address] or "lo"
end

---Calls a backend's `init`, which all ranks must do together. It does nothing for nil, for "auto",
---for a backend without an `init`, and in a world of one rank.
---@param name? string
function backend.start(name)
  if not name or identity.world_size == 1 or not has_flag(name, "has_init") then
    return
  end
  local tables = tables_of(name) -- The tables of one name share their `init`.
  local err = native.init_backend(tables[1].library_name, identity, own_interface())
  if err then
    error(failure.new { kind = "backend", ranks = { identity.rank }, message = err }, 0)
  end
end

local has_started_default = false

---Starts a backend that follows from the device, since nobody has named it.
function backend.start_default()
  local is_named = (backend.chosen or settings.options.backend or "auto") ~= "auto"
  if not is_named and not has_started_default and has_flag(backend.name(), "has_init") then
    has_started_default = true
    backend.start(backend.name())
  end
end

---Whether the options name neither a device nor a backend.
---@param options {backend: string?, device: string?}
---@return boolean
function backend.is_automatic(options)
  return (options.device or "auto") == "auto" and (options.backend or "auto") == "auto"
end

---The device type that the options lead to. If they name a device or a backend that is not
---available, that is an error: there is no fallback.
---@param options {backend: string?, device: string?, env: distrun.Variables?}
---@return string? type
---@return string? err
function backend.choose_device(options)
  local name, kind = options.backend or "auto", options.device or "auto"
  if name ~= "auto" then
    local reason = backend.probe(name, options.env, kind).reason
    if reason then
      return nil, ("backend %s is not available: %s"):format(name, reason)
    elseif kind ~= "auto" and not find_table(name, kind) then
      return nil, ("backend %s cannot move tensors on device %s"):format(name, kind)
    end
    if kind == "auto" then
      kind = preferred_table(name, options.env).device
    end
  end
  return device.resolve(kind, options.env)
end

return backend
