-- Jacobi's method on a grid that is cut into a block for each rank. Each step exchanges the blocks' edges.
--   distrun -n 4 halo.lua [cells along a block's side] [steps]
local dist = require "distrun"

local n, steps = tonumber(arg[1]) or 32, tonumber(arg[2]) or 100
local mesh = dist.mesh { dist.world_size() % 2 == 0 and 2 or 1, -1 }
local options, width = { dtype = "f64", device = "cpu" }, n + 2
-- The outer cells hold the neighbours' edges. At the edge of the whole grid they stay 1.
local grid = dist.ones({ width, width }, options)
grid:narrow(1, 2, n):assign(2, 2, dist.zeros({ n, n }, options))
local next_grid, edge = grid:clone(), dist.empty(width, options)

-- Each shift sends one row or column, and receives the opposite one.
local shifts = {}
for dim = 1, 2 do
  table.insert(shifts, { dim, n + 1, 1, mesh:shift(dim, 1) })
  table.insert(shifts, { dim, 2, n + 2, mesh:shift(dim, -1) })
end

local function exchange(dim, sent, received, source, destination)
  dist.sendrecv(
    destination ~= dist.NONE and grid:select(dim, sent) or nil,
    destination,
    edge,
    source
  )
  if source ~= dist.NONE then
    grid:assign(dim, received, edge)
  end
end

local function relax(old, new)
  for row = width, n * width, width do
    for i = row + 1, row + n do
      new[i] = 0.25 * (old[i - 1] + old[i + 1] + old[i - width] + old[i + width])
    end
  end
end

for _ = 1, steps do
  for _, shift in ipairs(shifts) do
    exchange(unpack(shift))
  end
  relax(grid:data(), next_grid:data())
  grid, next_grid = next_grid, grid
end

local mean = dist.all_reduce(grid:narrow(1, 2, n):narrow(2, 2, n):mean(), { op = "avg" })
dist.run_on_rank0(function()
  print(("mean after %d steps: %.9f"):format(steps, mean))
end)
