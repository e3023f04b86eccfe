-- t:matmul(u), with torch's rules for vectors and for batches of matrices.
local native = require "distrun.native"
local validate = require "distrun.util.validate"

local empty = native.constructors.empty

---@param target distrun.Tensor
---@param left distrun.Tensor
---@param right distrun.Tensor
local function multiply(target, left, right)
  if native.multiply_matrices(target, left, right) then
    return
  end
  -- The CPU's BLAS stands in for a device that has no library, and works in f32 for smaller reals.
  local dtype = target.dtype == "f64" and "f64" or "f32"
  local on_host = empty(target.shape, { dtype = dtype, device = "cpu" })
  native.multiply_matrices(on_host, left:to("cpu"):to(dtype), right:to("cpu"):to(dtype))
  target:copy(on_host)
end

---The dimensions before the last two are broadcast against each other.
---@param a integer[]
---@param b integer[]
---@return integer[]? batch nil if they do not fit
---@return {[1]: integer, [2]: integer}[] sources for each product, its matrix of each side, from 0
local function broadcast_batches(a, b)
  local batch, sources = {}, { { 0, 0 } }
  for back = math.max(#a, #b) - 1, 2, -1 do
    local first, second = a[#a - back] or 1, b[#b - back] or 1
    if first ~= second and first ~= 1 and second ~= 1 then
      return nil, {}
    end
    local length, longer = first == 1 and second or first, {}
    for _, source in ipairs(sources) do
      for i = 0, length - 1 do
        longer[#longer + 1] = { source[1] * first + i % first, source[2] * second + i % second }
      end
    end
    batch[#batch + 1], sources = length, longer
  end
  return batch, sources
end

---@param tensor distrun.Tensor
---@param index integer from 0
---@param rows integer
---@param columns integer
---@return distrun.Tensor
local function matrix_at(tensor, index, rows, columns)
  return tensor:view({ -1, columns }):narrow(index * rows + 1, rows)
end

---@param left distrun.Tensor
---@param right distrun.Tensor
---@param ... any
---@return distrun.Tensor
return function(left, right, ...)
  if not native.is_tensor(left) or not native.is_tensor(right) or ... ~= nil then
    validate.fail "matmul: it takes one other tensor, as in t:matmul(u)"
  elseif left.dtype ~= right.dtype or left.device ~= right.device then
    local text = "matmul: the tensors are %s on %s and %s on %s; convert one with :to()"
    validate.fail(text, left.dtype, left.device, right.dtype, right.device)
  elseif not select(3, native.describe_dtype(left.dtype)) then
    validate.fail("matmul: it needs a real dtype, not %s", left.dtype)
  end
  local a, b = left.shape, right.shape
  local rows, inner, columns = a[#a - 1], a[#a], #b > 1 and b[#b] or nil
  local shape, sources = broadcast_batches(a, b)
  if not shape or not inner or inner ~= (b[#b - 1] or b[1]) then
    local text = "matmul: the shapes {%s} and {%s} cannot be multiplied"
    validate.fail(text, table.concat(a, ", "), table.concat(b, ", "))
  end
  ---@cast shape integer[]
  shape[#shape + 1] = rows
  shape[#shape + 1] = columns
  rows, columns = rows or 1, columns or 1
  local result = empty(shape, { dtype = left.dtype, device = left.device })
  if result:numel() == 0 or inner == 0 then
    return result:fill(0)
  end
  for i, source in ipairs(sources) do
    multiply(
      matrix_at(result, i - 1, rows, columns),
      matrix_at(left, source[1], rows, inner),
      matrix_at(right, source[2], inner, columns)
    )
  end
  return result
end
