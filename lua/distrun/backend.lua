-- Which backends there are, and which one moves this rank's tensors.
local device = require "distrun.device"
local native = require "distrun.native"
local runtime = require "distrun.runtime"

local backend = {}

---@class distrun.BackendInfo
---@field available boolean
---@field version? string
---@field library? string the file that loaded
---@field reason? string why it is not available

backend.NAMES = { "shm", "gloo", "mpi", "nccl", "ccl", "hccl" }

local FOR_DEVICE = { cpu = "shm", cuda = "nccl", rocm = "nccl", npu = "hccl" }
local DEVICE_OF = { nccl = "cuda", hccl = "npu" } -- the others move CPU tensors

---@param name string
---@param variables? distrun.Variables
---@return distrun.BackendInfo
function backend.probe(name, variables)
  if not native.has_backend(name) then
    return { available = false, reason = "this build does not support it" }
  elseif name == "shm" then
    return native.probe_backend(name)
  end
  local found, problem = require("distrun.probe").ask("probe_backend", name, variables)
  found = found or { reason = problem }
  local no_device = DEVICE_OF[name] and select(2, device.resolve(DEVICE_OF[name], variables))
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
---@return table<string, distrun.BackendInfo>
function backend.all(variables)
  local all = {}
  for _, name in ipairs(backend.NAMES) do
    all[name] = backend.probe(name, variables)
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
    backend.chosen or runtime.options.backend,
    runtime.node_count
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

---Readies a backend that all ranks must start together.
---@param name string
function backend.start(name)
  local problem = name == "mpi"
    and runtime.world_size > 1
    and native.begin_mpi(runtime.rank, runtime.world_size)
  if problem then
    error(
      require("distrun.failure").new { kind = "backend", ranks = { runtime.rank }, message = problem },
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
    local reason = backend.probe(name, options.env).reason
    if reason then
      return nil, ("backend %s is not available: %s"):format(name, reason)
    elseif kind ~= "auto" and backend.name_for(kind, name, 1) ~= name then
      return nil, ("backend %s cannot move tensors on device %s"):format(name, kind)
    end
    kind = kind ~= "auto" and kind or DEVICE_OF[name] or "cpu"
  end
  return device.resolve(kind, options.env)
end

return backend
