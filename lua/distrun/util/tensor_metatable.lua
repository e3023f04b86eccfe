-- Completes the tensor type, and returns its constructors. The constructors and methods are written
-- in C. This file adds access to fields such as `shape`, and `tostring`.
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local validate = require "distrun.util.validate"

local cdata = lazy "distrun.util.cdata"
local matmul = lazy "distrun.util.matmul"

local methods = native.tensor_methods
local metatable = native.tensor_metatable
local field = native.tensor_field

local SHOWN_ELEMENTS = 8

---@param ... any
---@return distrun.Tensor
function methods.matmul(...)
  return (matmul(...))
end

---@param ... any
---@return ffi.cdata*
function methods.data(...)
  return (cdata.typed_pointer(...))
end

---@param tensor distrun.Tensor
---@param key any
---@return any
function metatable.__index(tensor, key)
  local value = methods[key] or field(tensor, key)
  if type(key) == "number" then
    validate.fail "a tensor has no [index]; see :get(), :select() and :data()"
  end
  return value
end

---@param _ distrun.Tensor
---@param key any
function metatable.__newindex(_, key)
  validate.fail("cannot set %s of a tensor; see :set(), :view() and :to()", validate.describe(key))
end

---@param tensor distrun.Tensor
---@return string
function metatable.__tostring(tensor)
  local _, alive = native.is_tensor(tensor)
  if not alive then
    return "tensor(freed)"
  end
  local count = tensor:numel()
  local shown = tensor:view(count):narrow(1, math.min(count, SHOWN_ELEMENTS)):tolist()
  for i, value in ipairs(shown) do
    -- Digits after the seventh are only noise in a dtype that is narrower than f64.
    if type(value) == "number" and value % 1 ~= 0 and tensor.dtype ~= "f64" then
      shown[i] = ("%.7g"):format(value)
    elseif type(value) == "number" and tensor.dtype:find "^[iu]" then
      shown[i] = ("%.0f"):format(value)
    else
      shown[i] = tostring(value)
    end
  end
  if count > SHOWN_ELEMENTS then
    shown[#shown + 1] = "..."
  end
  return ("tensor({%s}, %s, %s) [%s]"):format(
    table.concat(tensor.shape, ", "),
    tensor.dtype,
    tensor.device,
    table.concat(shown, ", ")
  )
end

return native.constructors
