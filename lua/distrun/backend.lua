-- Which backends there are, and which one moves this rank's tensors.
local device = require "distrun.device"
local native = require "distrun.native"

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

---@param kind? string by default this rank's device type
---@return string
function backend.name(kind)
  return FOR_DEVICE[kind or device.type()]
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
    elseif kind ~= "auto" and FOR_DEVICE[kind] ~= name then
      return nil, ("backend %s cannot move tensors on device %s"):format(name, kind)
    end
    kind = kind ~= "auto" and kind or DEVICE_OF[name] or "cpu"
  end
  return device.resolve(kind, options.env)
end

return backend
