-- Makes and inspects FFI values for the C bindings, because Lua's C API has no calls for them.
local ffi = require "ffi"
local native = require "distrun.native"
local validate = require "distrun.util.validate"

local cdata = {}

local int64 = ffi.typeof "int64_t"
local uint64 = ffi.typeof "uint64_t"
local void_pointer = ffi.typeof "void *"
local pointer_to_pointer = ffi.typeof "void *const *"

---@param value any
---@return boolean? signed nil unless the value is a 64-bit integer
function cdata.is_signed(value)
  if type(value) == "cdata" and (ffi.istype(int64, value) or ffi.istype(uint64, value)) then
    return ffi.istype(int64, value)
  end
  return nil
end

---@param signed boolean
---@param bytes string the 8 bytes of the integer, as they lie in memory
---@return ffi.cdata*
function cdata.integer(signed, bytes)
  return ffi.cast(signed and "const int64_t *" or "const uint64_t *", bytes)[0]
end

---@param bytes string the bytes of the pointer, as they lie in memory
---@return ffi.cdata*
function cdata.pointer(bytes)
  return ffi.cast(pointer_to_pointer, bytes)[0]
end

---Checks the argument of `from_pointer`. Only an array's size is known, so a pointer is trusted.
---@param value any
---@param bytes integer how many bytes the tensor needs
---@return ffi.cdata* pointer
function cdata.check_pointer(value, bytes)
  local ctype = type(value) == "cdata" and tostring(ffi.typeof(value)) or ""
  local is_light = type(value) == "userdata" and not getmetatable(value)
  if not is_light and not ctype:find "[*%[]" then
    validate.fail(
      "from_pointer: expected an FFI pointer or array, not %s",
      validate.describe(value)
    )
  end
  local is_array = ctype:find "%]>$" and not ctype:find "%(%*" -- `int (*)[4]` is a pointer
  local size = is_array and ffi.sizeof(value)
  if size and size < bytes then
    validate.fail("from_pointer: the shape needs %d bytes, but the array has %d", bytes, size)
  end
  local pointer = ffi.cast(void_pointer, value)
  if pointer == nil then
    validate.fail "from_pointer: the pointer is NULL"
  end
  return pointer --[[@as ffi.cdata*]]
end

-- stylua: ignore
local POINTER_TYPES = { ---@type table<string, string|ffi.ctype*>
  f32 = "float *", f64 = "double *", i8 = "int8_t *", u8 = "uint8_t *", i16 = "int16_t *", u16 = "uint16_t *",
  i32 = "int32_t *", u32 = "uint32_t *", i64 = "int64_t *", u64 = "uint64_t *", bool = "bool *",
}
for dtype, name in next, POINTER_TYPES do
  POINTER_TYPES[dtype] = ffi.typeof(name)
end
---A pointer keeps its tensor from being collected.
---@type table<ffi.cdata*, distrun.Tensor>
local pointed_to = setmetatable({}, { __mode = "k" })

---`t:data()`
---@param tensor distrun.Tensor
---@param ... any
---@return ffi.cdata*
function cdata.typed_pointer(tensor, ...)
  if not native.is_tensor(tensor) or ... ~= nil then
    validate.fail "data: it takes no arguments, as in t:data()"
  elseif tensor.device ~= "cpu" then
    validate.fail('data: the tensor is on %s; copy it with :to("cpu")', tensor.device)
  elseif not POINTER_TYPES[tensor.dtype] then
    validate.fail('data: C has no type for %s; convert it with :to("f32")', tensor.dtype)
  end
  local pointer = ffi.cast(POINTER_TYPES[tensor.dtype], tensor:ptr())
  pointed_to[pointer] = tensor
  return pointer
end

return cdata
