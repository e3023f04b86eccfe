-- A benchmark's inputs, and the results that they must give. Values depend on rank and position, and
-- every dtype reduces them exactly in any order. They repeat with a prime period, so a large tensor is
-- filled by a few copies, and data from a wrong offset still shows.
local constructors = require "distrun.util.tensor"

local pattern = {}

local PERIOD = 251
-- Only so many ranks add to an element, which keeps sums and products within bf16's and i8's reach.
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

---@param redop string
---@param rank integer
---@param ranks integer
---@return fun(position: integer): number
function pattern.input(redop, rank, ranks)
  return function(position)
    local mixed = (position * 37 + rank * 11 + math.floor(position / 7) * rank) % 101 + 1
    local contributes = (rank - position * CONTRIBUTORS) % ranks < CONTRIBUTORS
    if redop == "prod" then
      return contributes and mixed % 2 + 1 or 1
    elseif redop == "sum" or redop == "avg" then
      return contributes and mixed % 19 + 1 or 0
    end
    return mixed
  end
end

---@param redop string
---@param ranks integer
---@return fun(position: integer): number
function pattern.reduced(redop, ranks)
  local combine, inputs = COMBINE[redop] or COMBINE.sum, {}
  for rank = 0, ranks - 1 do
    inputs[rank] = pattern.input(redop, rank, ranks)
  end
  return function(position)
    local total = inputs[0](position)
    for rank = 1, ranks - 1 do
      total = combine(total, inputs[rank](position))
    end
    return redop == "avg" and total / ranks or total
  end
end

---@param tensor distrun.Tensor
---@param value_at fun(position: integer): number
---@param offset integer the position of its first element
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
