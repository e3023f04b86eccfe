-- Generates a benchmark's inputs, and the results that they must give. A value depends on its rank and
-- position, and is small enough that every dtype reduces the values exactly in any order. The values
-- repeat, so a few copies fill a large tensor. Their period is a prime, so data that comes from a wrong
-- offset still differs.
local constructors = require "distrun.util.tensor_metatable"

local pattern = {}

local PERIOD = 251
-- At most this many ranks contribute to an element, and the others give 0 to a sum or 1 to a product.
-- That keeps sums and products exact in bf16 and i8, on any number of ranks.
local CONTRIBUTORS = 6

local COMBINE = {
  sum = function(a, b)
    return a + b
  end,
  prod = function(a, b)
    return a * b
  end,
  min = math.min,
  max = math.max,
}

---The values of one rank's input.
---@param redop string
---@param rank integer
---@param ranks integer
---@param dtype? string
---@return fun(position: integer): number
function pattern.input(redop, rank, ranks, dtype)
  local is_coarse = dtype and dtype:find "^f8" -- It is exact only up to 8.
  return function(position)
    local mixed = (position * 37 + rank * 11 + math.floor(position / 7) * rank) % 101 + 1
    local contributes = (rank - position * CONTRIBUTORS) % ranks < CONTRIBUTORS
    if redop == "prod" then
      return contributes and mixed % 2 + 1 or 1
    elseif redop == "sum" or redop == "avg" then
      return contributes and (is_coarse and mixed % 2 or mixed % 19 + 1) or 0
    end
    return mixed
  end
end

---The values of the reduction of all ranks' inputs.
---@param redop string
---@param ranks integer
---@param dtype? string
---@return fun(position: integer): number
function pattern.reduced(redop, ranks, dtype)
  local combine = COMBINE[redop] or COMBINE.sum -- an average starts as a sum
  local inputs = {}
  for rank = 0, ranks - 1 do
    inputs[rank] = pattern.input(redop, rank, ranks, dtype)
  end
  return function(position)
    local total = inputs[0](position)
    for rank = 1, ranks - 1 do
      total = combine(total, inputs[rank](position))
    end
    return redop == "avg" and total / ranks or total
  end
end

---Writes one period of values, and then doubles the filled part until the tensor is full.
---@param tensor distrun.Tensor
---@param value_at fun(position: integer): number
---@param offset integer the position of the tensor's first element
---@return distrun.Tensor
function pattern.fill(tensor, value_at, offset)
  local count, values = tensor:numel(), {}
  for i = 1, math.min(count, PERIOD) do
    values[i] = value_at((offset + i - 1) % PERIOD)
  end
  local filled = #values
  tensor
    :narrow(1, filled)
    :copy(constructors.tensor(values, { dtype = tensor.dtype, device = "cpu" }))
  while filled < count do
    local more = math.min(filled, count - filled)
    tensor:narrow(filled + 1, more):copy(tensor:narrow(1, more))
    filled = filled + more
  end
  return tensor
end

return pattern
