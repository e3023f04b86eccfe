-- Which devices there are, and which one is this rank's.
local check = require "distrun.util.check"
local native = require "distrun.native"
local runtime = require "distrun.runtime"

local device = {}

---@class distrun.DeviceInfo
---@field type string
---@field index integer
---@field name string
---@field memory integer bytes
---@field uuid? string
---@field pci? string

-- Those that hold tensors, in the order of preference.
device.TYPES = { "cuda", "rocm", "npu", "cpu" }
device.ALL_TYPES = { "cuda", "rocm", "npu", "xpu", "mps", "cpu" }

local NO_TENSORS = {
  xpu = "Intel GPUs hold no tensors, since oneCCL needs a SYCL queue for that",
  mps = "Apple's GPUs need macOS",
}

local chosen_index ---@type integer?
local in_use = false

---@param kind string
---@return distrun.DeviceInfo[] devices
---@return string? reason why there are none
---@return boolean? broken whether it is installed but fails to start
function device.discover(kind)
  local found, problem = native.list_devices(kind)
  if found then
    return found, #found == 0 and "none is visible" or nil
  end
  return {}, problem or NO_TENSORS[kind] or "this build does not support it", problem ~= nil
end

---Why a device type that the user has named cannot be used, if so.
---@param kind? string
---@return string?
function device.refusal(kind)
  if kind and kind ~= "auto" and kind ~= "cpu" then
    local _, reason = device.discover(kind)
    return reason and ("device %s is not available: %s"):format(kind, reason)
  end
  return nil
end

---@param requested? string
---@return string
function device.resolve(requested)
  if requested and requested ~= "auto" then
    return requested
  end
  for i = 1, #device.TYPES - 1 do
    local found, reason, broken = device.discover(device.TYPES[i])
    if broken then
      check.fail("%s is installed but fails to start: %s", device.TYPES[i], reason)
    elseif #found > 0 then
      return device.TYPES[i]
    end
  end
  return "cpu"
end

---The type of device on which tensors live by default.
---@return string
function device.type()
  return device.resolve(runtime.options.device)
end

---@param kind? string by default this rank's
---@return distrun.DeviceInfo[]
function device.list(kind)
  kind = kind or device.type()
  check.name("devices", "device type", kind, device.ALL_TYPES)
  return (device.discover(kind))
end

---@param kind? string by default this rank's
---@return integer
function device.count(kind)
  kind = kind or device.type()
  check.name("device_count", "device type", kind, device.ALL_TYPES)
  return kind == "cpu" and 1 or #device.discover(kind)
end

---@return integer
local function own_index()
  return chosen_index or runtime.local_rank % device.count()
end

---This rank's device, like "cuda:1" or "cpu".
---@return string
function device.name()
  return device.type() == "cpu" and "cpu" or device.type() .. ":" .. own_index()
end

---@return distrun.DeviceInfo
function device.info()
  return device.list()[own_index() + 1]
end

---Chooses this rank's device, before its first use.
---@param index integer from 0
function device.set(index)
  check.whole("set_device", "the index", index, 0, device.count() - 1)
  if in_use and index ~= own_index() then
    check.fail("set_device: %s is already in use; choose before the first tensor", device.name())
  end
  chosen_index = index
end

---@param name any
---@return boolean
function device.is_name(name)
  return type(name) == "string" and check.find(device.ALL_TYPES, name:match "^(%a+):?%d*$") ~= nil
end

---Checks that tensors can live on the named device, or on this rank's.
---@param call string
---@param name any
---@return string type
function device.use(call, name)
  if name ~= nil and not device.is_name(name) then
    check.name(call, "device", name, device.TYPES)
  end
  local kind = name and name:match "^%a+" or device.type()
  local refusal = device.refusal(kind)
  if refusal then
    check.fail("%s: %s", call, refusal)
  end
  in_use = in_use or kind == device.type()
  return kind
end

return device
