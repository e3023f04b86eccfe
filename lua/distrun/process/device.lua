-- Which devices there are, and which one is this rank's.
local identity = require "distrun.process.identity"
local lazy = require "distrun.util.lazy"
local lists = require "distrun.util.lists"
local native = require "distrun.native"
local validate = require "distrun.util.validate"

local probe = lazy "distrun.process.probe"

local device = {}

---@class distrun.DeviceInfo
---@field type string
---@field index integer
---@field name string
---@field memory integer bytes
---@field uuid? string
---@field pci? string

---@alias distrun.Variables table<string, string|false>

-- The device types that hold tensors.
device.TYPES = { "cuda", "rocm", "npu", "xpu", "cpu" }
device.ALL_TYPES = { "cuda", "rocm", "npu", "xpu", "mps", "cpu" }
-- Those that a job uses unasked, in the order of preference. A laptop's graphics are not among them.
local PREFERRED = { "cuda", "rocm", "npu" }

device.NO_TENSORS = { mps = "Apple's GPUs need macOS" }

local default_type ---@type string?
local chosen_index ---@type integer?
local used_index ---@type integer? once a tensor has been made on an accelerator
local used_type ---@type string?
local is_frozen = false

---Whether these variables may change which libraries load.
---@param variables? distrun.Variables
---@return boolean
local function names_libraries(variables)
  for name in next, variables or {} do
    if name:find "_LIBRARY" then
      return true
    end
  end
  return false
end

---@param kind string
---@param variables? distrun.Variables what a job's ranks get on top of our environment
---@return distrun.DeviceInfo[] devices
---@return string? reason why there are none
---@return boolean? broken whether it is installed but fails to start
function device.discover(kind, variables)
  local installed, missing = native.is_installed(kind)
  if installed == nil then
    return {}, device.NO_TENSORS[kind]
  elseif not installed and not names_libraries(variables) then
    return {}, missing
  end
  local found, err
  -- A rank needs no child process for its own device type: its owner has already tried the driver,
  -- and the rank is about to start the driver anyway.
  if kind == "cpu" or (identity.launcher and kind == default_type and not variables) then
    found, err = native.list_devices(kind)
  else
    found, err = probe.ask("list_devices", kind, variables)
  end
  if found == false then
    return {}, err
  elseif not found then
    return {}, err, true
  end
  return found, #found == 0 and "none is visible" or nil, false
end

---The device type that the user has named, which must be usable. If none is named, the first usable
---one.
---@param requested? string
---@param variables? distrun.Variables
---@return string? type
---@return string? err
function device.resolve(requested, variables)
  if requested and requested ~= "auto" then
    local reason = device.NO_TENSORS[requested]
    if not reason and requested ~= "cpu" then
      reason = select(2, device.discover(requested, variables))
    end
    if reason then
      return nil, ("device %s is not available: %s"):format(requested, reason)
    end
    return requested
  end
  for _, kind in ipairs(PREFERRED) do
    local found, reason, broken = device.discover(kind, variables)
    if broken then
      local message = "%s is installed but fails to start: %s (--device cpu runs without it)"
      return nil, message:format(kind, reason)
    elseif #found > 0 then
      return kind
    end
  end
  return "cpu"
end

---The type of device on which tensors live by default.
---@return string
function device.type()
  if not default_type then
    local kind, err = device.resolve()
    default_type = kind or validate.fail("%s", err)
  end
  return default_type --[[@as string]]
end

---Makes a usable type the default, unless the default is frozen as another type. Returns whether
---`kind` is now the default.
---@param kind string
---@return boolean
function device.prefer(kind)
  if not is_frozen then
    default_type = kind
  end
  return default_type == kind
end

---Takes the device that the job's plan has for this rank.
---@param name string a type, or a device like "cuda:1"
function device.assign(name)
  device.prefer(name:match "^%a+")
  chosen_index = tonumber(name:match "%d+$") --[[@as integer?]]
end

---Keeps the default type as it is from now on, because a tensor or a group depends on it.
function device.freeze()
  device.type()
  is_frozen = true
end

---Lets the default type be chosen again.
function device.unfreeze()
  is_frozen = false
  native.forget_default_device()
end

---@param kind? string by default this rank's
---@return distrun.DeviceInfo[]
function device.list(kind)
  kind = kind or device.type()
  validate.name("devices", "device type", kind, device.ALL_TYPES)
  local found, reason, broken = device.discover(kind)
  if broken then
    validate.fail("%s is installed but fails to start: %s", kind, reason)
  end
  local copies = {}
  for i, info in ipairs(found) do
    copies[i] = {}
    for key, value in next, info do
      copies[i][key] = value
    end
  end
  return copies
end

---@param kind? string by default this rank's
---@return integer
function device.count(kind)
  kind = kind or device.type()
  validate.name("device_count", "device type", kind, device.ALL_TYPES)
  return kind == "cpu" and 1 or #device.list(kind)
end

---The index of this rank's device. It wraps around if the rank sees fewer devices than its node has
---ranks, as when a launcher binds devices to tasks.
---@param kind string
---@return integer
local function own_index(kind)
  if kind == "cpu" then
    return 0
  end
  return used_index or chosen_index or identity.local_rank % device.count(kind)
end

---This rank's device, like "cuda:1" or "cpu".
---@return string
function device.name()
  local kind = device.type()
  return kind == "cpu" and kind or kind .. ":" .. own_index(kind)
end

---@return distrun.DeviceInfo
function device.info()
  return device.list()[own_index(device.type()) + 1]
end

---Chooses this rank's device, before its first use.
---@param index integer from 0
function device.set(index)
  validate.whole("set_device", "the index", index, 0, device.count() - 1)
  if device.type() ~= "cpu" then
    if used_index and index ~= used_index then
      validate.fail(
        "set_device: %s is already in use; choose before the first tensor",
        device.name()
      )
    end
    local host_id = os.getenv "DISTRUN_SPARE_HOSTID" -- See plan/rank_variables.lua.
    if host_id and index ~= own_index(device.type()) then
      native.set_variable("NCCL_HOSTID", host_id)
    end
    chosen_index = index
  end
end

---@param name any
---@return boolean
function device.is_name(name)
  return type(name) == "string"
    and lists.index_of(device.ALL_TYPES, name:match "^(%a+):?%d*$") ~= nil
end

---Checks that tensors can live on the named device, or on this rank's.
---@param call string
---@param name any
---@return string type
---@return integer index
function device.use(call, name)
  if name == nil then
    device.freeze()
  elseif not device.is_name(name) then
    validate.name(call, "device", name, device.TYPES)
  end
  local kind = name and name:match "^%a+" or device.type()
  if kind ~= "cpu" and used_type and kind ~= used_type then
    validate.fail(
      "%s: a rank uses one device, and this one's is %s:%d, not %s",
      call,
      used_type,
      used_index,
      kind
    )
  elseif kind ~= "cpu" and not used_index then
    local _, err = device.resolve(kind)
    if err then
      validate.fail("%s: %s", call, err)
    end
  end
  local index = own_index(kind)
  local named = name and tonumber(name:match "%d+$")
  if named and named ~= index then
    local message =
      "%s: a rank uses one device, and this one's is %s:%d, not %s; see dist.set_device"
    validate.fail(message, call, kind, index, name)
  end
  if kind ~= "cpu" then
    used_type, used_index = kind, index
  end
  return kind, index
end

return device
