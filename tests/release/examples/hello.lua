-- distrun -n 4 examples/hello.lua
local dist = require "distrun"

local rank, size = dist.rank(), dist.world_size()
local t = dist.full(1024, rank + 1)
dist.all_reduce(t)
print(("hello from rank %d of %d on %s: the sum is %d"):format(rank, size, dist.device(), t:get(1)))
