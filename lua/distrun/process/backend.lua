-- Which backends there are, and which one moves this rank's tensors.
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

backend.NAMES = { "shm", "gloo", "mpi", "nccl", "ccl", "hccl" }

local FOR_DEVICE = { cpu = "shm", cuda = "nccl", rocm = "nccl", npu = "hccl" }
local DEVICE_OF = { nccl = "cuda", hccl = "npu" } -- the others move CPU tensors

---The device for a backend that the user has named without one.
---@param name string
---@param variables? distrun.Variables
---@return string? type nil for the CPU
local function device_for(name, variables)
  local has_only_amd = name == "nccl"
    and not device.resolve("cuda", variables)
    and device.resolve("rocm", variables)
  return has_only_amd and "rocm" or DEVICE_OF[name]
end

---What C calls it: on AMD's GPUs, nccl is RCCL.
---@param name string
---@param kind? string
---@return string
function backend.library_name(name, kind)
  return name == "nccl" and kind == "rocm" and "rccl" or name
end

---@param name string
---@param variables? distrun.Variables
---@param kind? string the device, if the user has named one
---@return distrun.BackendInfo
function backend.probe(name, variables, kind)
  if name == "shm" then
    return native.probe_backend(name)
  end
  kind = DEVICE_OF[name] and FOR_DEVICE[kind] == name and kind or device_for(name, variables)
  local found, problem = probe.ask("probe_backend", backend.library_name(name, kind), variables)
  found = found or { reason = problem }
  local no_device = kind and select(2, device.resolve(kind, variables))
  local reason = no_device and found.reason and no_device .. "; and " .. found.reason
    or no_device
    or found.reason
  return {
    available = not reason,
    version = found.version,
    library = found.library,
    reason = reason,
  }
end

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

---The one that `dist.init` has named, in place of the command line's.
---@type string?
backend.chosen = nil

---@param kind string a device type
---@param named? string
---@param node_count integer
---@return string
function backend.name_for(kind, named, node_count)
  if kind ~= "cpu" then
    return FOR_DEVICE[kind]
  end
  return named ~= "auto" and not DEVICE_OF[named] and named or node_count > 1 and "gloo" or "shm"
end

---@param kind? string by default this rank's device type
---@return string
function backend.name(kind)
  return backend.name_for(
    kind or device.type(),
    backend.chosen or settings.options.backend,
    identity.node_count
  )
end

---@param name? string
---@param world_size integer
---@param node_count integer
---@param is_launched boolean another launcher has started the ranks
---@return string? refusal
function backend.refuse_for_world(name, world_size, node_count, is_launched)
  if name == "shm" and node_count > 1 then
    return ("backend shm stays on one node, but the job has %d; gloo and mpi cross them"):format(
      node_count
    )
  elseif name == "mpi" and world_size > 1 and not is_launched then
    return "backend mpi needs ranks that mpirun, mpiexec or srun has started"
  end
  return nil
end

---By itself oneCCL counts on Intel's launcher, spins, and writes on standard output.
---@return string? problem
local function start_oneccl()
  local address = identity.node_count > 1 and native.node_address() or "127.0.0.1"
  local iface = net_address.interface_of(address) or "lo"
  for name, value in
    next,
    {
      CCL_PROCESS_LAUNCHER = "none",
      CCL_LOCAL_RANK = identity.local_rank,
      CCL_LOCAL_SIZE = identity.local_world_size,
      CCL_ATL_TRANSPORT = "ofi",
      CCL_KVS_IFACE = iface,
      FI_TCP_IFACE = iface,
      CCL_LOG_LEVEL = "error",
      CCL_YIELD = "sched_yield",
      CCL_SPIN_COUNT = 1,
    }
  do
    native.set_variable(name, os.getenv(name) or tostring(value))
  end
  return identity.local_rank == 0 and native.begin_ccl() or nil -- the others say nothing
end

---Readies a backend, on all ranks together.
---@param name? string
function backend.start(name)
  local problem = name == "ccl" and identity.world_size > 1 and start_oneccl()
    or name == "mpi"
      and identity.world_size > 1
      and native.begin_mpi(identity.rank, identity.world_size)
  if problem then
    error(
      failure.new {
        kind = "backend",
        ranks = { identity.rank },
        message = problem,
      },
      0
    )
  end
end

---Whether the options leave the device and the backend to us.
---@param options {backend: string?, device: string?}
---@return boolean
function backend.is_automatic(options)
  return (options.device or "auto") == "auto" and (options.backend or "auto") == "auto"
end

---The device type that the options lead to. A device or a backend that they name never falls back.
---@param options {backend: string?, device: string?, env: distrun.Variables?}
---@return string? type
---@return string? refusal
function backend.choose_device(options)
  local name, kind = options.backend or "auto", options.device or "auto"
  if name ~= "auto" then
    local reason = backend.probe(name, options.env, kind).reason
    if reason then
      return nil, ("backend %s is not available: %s"):format(name, reason)
    elseif kind ~= "auto" and backend.name_for(kind, name, 1) ~= name then
      return nil, ("backend %s cannot move tensors on device %s"):format(name, kind)
    end
    kind = kind ~= "auto" and kind or device_for(name, options.env) or "cpu"
  end
  return device.resolve(kind, options.env)
end

return backend
