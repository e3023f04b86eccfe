-- Rank 0 prepares a file while the others wait, and then each reads its share.
-- distrun -n 4 examples/guard.lua
local dist = require "distrun"

local path = dist.broadcast_object(dist.only_on_rank(os.tmpname)())

-- If this raises, the waiting ranks raise too, with its message.
dist.run_on_rank0("prepare", function()
  print("preparing " .. path)
  local file = assert(io.open(path, "w"))
  for number = 1, 1000 do
    file:write(number, "\n")
  end
  assert(file:close())
end)

local sum = 0
for line in io.lines(path) do
  local number = tonumber(line)
  sum = sum + (number % dist.world_size() == dist.rank() and number or 0)
end
sum = dist.all_reduce(sum)

dist.run_on_rank0(function()
  os.remove(path)
  print("the ranks read " .. sum .. " in all")
end)
