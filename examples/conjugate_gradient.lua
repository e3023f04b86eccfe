-- Solves the Poisson equation on a line by conjugate gradients. Each rank has a stretch of the line.
--   distrun -n 4 conjugate_gradient.lua [points for each rank]
local dist = require "distrun"

local n, options = tonumber(arg[1]) or 50, { dtype = "f64" }
local left, right = dist.mesh(dist.world_size()):shift(1, 1)
local padded = dist.zeros(n + 2, options)

local function dot(a, b)
  return dist.all_reduce(a:dot(b))
end

-- The matrix has 2 on its diagonal, and -1 beside it.
local function multiply(vector, product)
  padded:assign(1, 2, vector)
  dist.sendrecv(padded:narrow(n + 1, 1), right, padded:narrow(1, 1), left)
  dist.sendrecv(padded:narrow(2, 1), left, padded:narrow(n + 2, 1), right)
  return product:copy(vector):mul(2):sub(padded:narrow(1, n)):sub(padded:narrow(3, n))
end

local x, residual, product = dist.zeros(n, options), dist.ones(n, options), dist.empty(n, options)
local direction, squared, steps = residual:clone(), dot(residual, residual), 0
while squared > 1e-18 do
  local alpha, before = squared / dot(direction, multiply(direction, product)), squared
  x:add(direction, { alpha = alpha })
  squared = dot(residual:sub(product, { alpha = alpha }), residual)
  direction:mul(squared / before):add(residual)
  steps = steps + 1
end

local peak = dist.all_reduce(x:max(), { op = "max" })
dist.run_on_rank0(function()
  print(("solved in %d steps; the peak is %.1f"):format(steps, peak))
end)
