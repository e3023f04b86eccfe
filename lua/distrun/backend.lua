-- Which backends there are, and which one moves this rank's tensors.
local device = require "distrun.device"
local native = require "distrun.native"
local runtime = require "distrun.runtime"

local backend = {}

---@class distrun.BackendInfo
---@field available boolean
---@field version? string
---@field reason? string why it is not available

backend.NAMES = { "shm", "gloo", "mpi", "nccl", "ccl", "hccl" }

local FOR_DEVICE = { cpu = "shm", cuda = "nccl", rocm = "nccl", npu = "hccl" }

---@param name string
---@return distrun.BackendInfo
local function probe(name)
  local available, text = native.probe_backend(name)
  if available then
    return { available = true, version = text }
  end
  return { available = false, reason = text or "this build does not support it" }
end

---@return table<string, distrun.BackendInfo>
function backend.all()
  local all = {}
  for _, name in ipairs(backend.NAMES) do
    all[name] = probe(name)
  end
  return all
end

---@param options {backend: string?, device: string?}
---@return string
function backend.resolve(options)
  if options.backend and options.backend ~= "auto" then
    return options.backend
  end
  return FOR_DEVICE[device.resolve(options.device)]
end

---@return string
function backend.name()
  return backend.resolve(runtime.options)
end

---Why the device or the backend that the options name cannot be used, if so. Neither falls back.
---@param options {backend: string?, device: string?}
---@return string?
function backend.refusal(options)
  local refusal = device.refusal(options.device)
  if refusal or (options.backend or "auto") == "auto" then
    return refusal
  end
  local reason = probe(options.backend).reason
  return reason and ("backend %s is not available: %s"):format(options.backend, reason)
end

return backend
