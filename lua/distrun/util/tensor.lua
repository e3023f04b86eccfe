-- Tensors. The constructors and methods are native; this adds their fields and how they print.
local native = require "distrun.native"
local validate = require "distrun.util.validate"

local methods, metatable, field =
  native.tensor_methods, native.tensor_metatable, native.tensor_field

local SHOWN_ELEMENTS = 8

---@param tensor distrun.Tensor
---@param key any
---@return any
function metatable.__index(tensor, key)
  return methods[key] or field(tensor, key)
end

---@param _ distrun.Tensor
---@param key any
function metatable.__newindex(_, key)
  validate.fail("cannot set %s of a tensor; see :set(), :view() and :to()", validate.describe(key))
end

---@param tensor distrun.Tensor
---@return string
function metatable.__tostring(tensor)
  if not select(2, native.is_tensor(tensor)) then
    return "tensor(freed)"
  end
  local count = tensor:numel()
  local shown = tensor:view(count):narrow(1, math.min(count, SHOWN_ELEMENTS)):tolist()
  for i, value in ipairs(shown) do
    local is_short = type(value) == "number" and value % 1 ~= 0 and tensor.dtype ~= "f64"
    shown[i] = is_short and ("%.7g"):format(value) or tostring(value)
  end
  shown[#shown + 1] = count > SHOWN_ELEMENTS and "..." or nil
  return ("tensor({%s}, %s, %s) [%s]"):format(
    table.concat(tensor.shape, ", "),
    tensor.dtype,
    tensor.device,
    table.concat(shown, ", ")
  )
end

return native.constructors
