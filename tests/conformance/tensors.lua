-- Compares every local operation on this rank's device with the same operation on the CPU. Returns
-- how many it checked. `thresholds` are the backend's, in bytes.
local dist = require "distrun"
local reference = require "conformance.reference"

-- Each gets two tensors, and the options that make more on their device.
local OPERATIONS = {
  fill = function(a)
    return a:fill(7)
  end,
  add = function(a, b)
    return a:add(b):add(3)
  end,
  mul = function(a, b)
    return a:mul(b):mul(3)
  end,
  sub = function(a, b)
    return a.dtype ~= "bool" and a:sub(b, { alpha = 2 }):sub(1):abs()
  end,
  div_and_sqrt = function(a, b)
    return reference.is_real(a.dtype) and a:abs():div(b:abs():add(1)):div(3):sqrt()
  end,
  dot = function(a, b)
    return a:to("bool"):to(a.dtype):dot(b:to("u8"):to("bool"):to(a.dtype)) + a:to("bool"):norm()
  end,
  extremes = function(a)
    return a:numel() > 0 and a:argmin() .. " " .. a:argmax()
  end,
  sort = function(a)
    return a:numel() < 1000 and select(2, a:sort())
  end,
  along = function(a)
    local matrix = a:numel() == 257 and a:narrow(1, 255):view { 15, 17 }
    return matrix and matrix:assign(2, 3, matrix:max { dim = 2 }):sum { dim = 1 }
  end,
  add_to_itself = function(a)
    return a:add(a)
  end,
  add_from_cpu = function(a, b)
    return a:add(b:to "cpu")
  end,
  overlapping_copy = function(a)
    local count = math.max(a:numel() - 1, 0)
    a:narrow(a:numel() - count + 1, count):copy(a:narrow(1, count))
    return a
  end,
  set_and_get = function(a)
    return a:numel() > 0 and a:clone():set(a:numel(), 5):get(a:numel())
  end,
  arange = function(a, _, options)
    return dist.arange(a:numel(), options)
  end,
  zeros = function(a, _, options)
    return dist.zeros(a:numel(), options)
  end,
  rand = function(a, _, options)
    dist.manual_seed(11)
    return reference.is_real(a.dtype) and dist.rand(a:numel(), options)
  end,
  sum = function(a) -- a sum of whole numbers is exact in any order
    return a:to("u8"):to(a.dtype):sum()
  end,
  min = function(a)
    return a:numel() > 0 and a:min()
  end,
  max = function(a)
    return a:numel() > 0 and a:max()
  end,
  equal = function(a, b)
    return tostring(a:equal(b)) .. tostring(a:equal(a:clone()))
  end,
  allclose = function(a, b)
    return tostring(a:allclose(b)) .. tostring(a:allclose(b, { atol = 1e30 }))
  end,
}
for _, dtype in ipairs(reference.DTYPES) do
  OPERATIONS["to_" .. dtype] = function(a)
    return a:to(dtype)
  end
end

local function outcome(operation, device, dtype, count)
  local options = { device = device, dtype = dtype }
  local result = operation(
    dist.from_bytes(reference.input(dtype, 0, count), options),
    dist.from_bytes(reference.input(dtype, 1, count), options),
    options
  )
  return type(result) == "userdata" and result:bytes() or result
end

return function(thresholds)
  local checked = 0
  for _, dtype in ipairs(reference.DTYPES) do
    local counts = { 0, 1, 257, 70001 }
    if dtype == "f32" then
      for _, bytes in ipairs(thresholds) do
        counts[#counts + 1] = 2 * bytes / 4 + 1
      end
    end
    for _, count in ipairs(counts) do
      for name, operation in pairs(OPERATIONS) do
        if
          outcome(operation, dist.device(), dtype, count) ~= outcome(operation, "cpu", dtype, count)
        then
          error(("%s of %d x %s differs from the CPU's"):format(name, count, dtype), 0)
        end
        checked = checked + 1
      end
    end
  end
  return checked
end
