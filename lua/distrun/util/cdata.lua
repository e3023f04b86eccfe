-- The FFI values that the bindings take and give, for which Lua's C API has no calls.
local ffi = require "ffi"
local validate = require "distrun.util.validate"

local cdata = {}

local int64, uint64, void_pointer = ffi.typeof "int64_t", ffi.typeof "uint64_t", ffi.typeof "void *"

---@param value any
---@return boolean? signed nil unless it is a 64-bit integer
function cdata.is_signed(value)
  if type(value) == "cdata" and (ffi.istype(int64, value) or ffi.istype(uint64, value)) then
    return ffi.istype(int64, value)
  end
  return nil
end

---@param signed boolean
---@param bytes string as in memory
---@return ffi.cdata*
function cdata.integer(signed, bytes)
  return ffi.cast(signed and "const int64_t *" or "const uint64_t *", bytes)[0]
end

---@param bytes string as in memory
---@return ffi.cdata*
function cdata.pointer(bytes)
  return ffi.cast("void *const *", bytes)[0]
end

---@param value any what from_pointer was given
---@param bytes integer how many it must point to
---@return ffi.cdata* pointer
function cdata.check_pointer(value, bytes)
  local kind = type(value) == "cdata" and tostring(ffi.typeof(value)) or ""
  local is_light = type(value) == "userdata" and not getmetatable(value)
  if not is_light and not kind:find "[*%[]" then
    validate.fail(
      "from_pointer: expected an FFI pointer or array, not %s",
      validate.describe(value)
    )
  end
  local size = kind:find "%]>$" and not kind:find "%(%*" and ffi.sizeof(value)
  if size and size < bytes then
    validate.fail("from_pointer: the shape needs %d bytes, but the array has %d", bytes, size)
  end
  local pointer = ffi.cast(void_pointer, value)
  if pointer == nil then
    validate.fail "from_pointer: the pointer is NULL"
  end
  return pointer --[[@as ffi.cdata*]]
end

return cdata
