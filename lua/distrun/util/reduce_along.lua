-- sum, mean, min and max along one dimension. Each step combines the second half of that dimension with
-- the first. So it takes few steps on any device, and a sum's rounding errors stay small.
local native = require "distrun.native"
local validate = require "distrun.util.validate"

local reduce_along = {}

---@param tensor distrun.Tensor it is changed
---@param dim integer
---@param call string
---@return distrun.Tensor
local function halve(tensor, dim, call)
  local length = tensor.shape[dim]
  local pairs_count = math.floor(length / 2)
  local first = tensor:narrow(dim, 1, pairs_count)
  local second = tensor:narrow(dim, length - pairs_count + 1, pairs_count)
  if call == "min" or call == "max" then
    native.keep_extremes(first, second, call)
  else
    first:add(second)
  end
  if length % 2 == 0 then
    return first
  end
  return tensor:narrow(dim, 1, pairs_count + 1):assign(dim, 1, first)
end

---@param tensor distrun.Tensor
---@param dim integer
---@param call "sum"|"mean"|"min"|"max"
---@return distrun.Tensor
function reduce_along.run(tensor, dim, call)
  local shape, dtype = tensor.shape, tensor.dtype
  local length, wide = table.remove(shape, dim), dtype
  local is_real = select(3, native.describe_dtype(dtype))
  if call == "sum" or call == "mean" then
    if not is_real then
      dtype = call == "mean" and "f64" or dtype == "u64" and "u64" or "i64"
    end
    wide = is_real and dtype ~= "f64" and "f32" or dtype
  elseif length == 0 then
    validate.fail("%s: dimension %d is empty", call, dim)
  end
  local total = tensor:clone { dtype = wide }
  while total.shape[dim] > 1 do
    total = halve(total, dim, call)
  end
  local result = native.constructors.zeros(shape, { dtype = wide, device = tensor.device })
  if length > 0 then
    result:copy(total:view(shape))
  end
  return (call == "mean" and result:div(length) or result):to(dtype)
end

return reduce_along
