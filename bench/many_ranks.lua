-- Prints the seconds of a barrier, a 64 KiB all_reduce and a split. It is for hundreds of ranks on one node.
local dist = require "distrun"

local data = dist.ones(2 ^ 14)
for _, case in ipairs {
  { 20, dist.barrier },
  {
    5,
    function()
      dist.all_reduce(data, { op = "max" })
    end,
  },
  {
    2,
    function()
      dist.split(dist.rank() % 2):free()
    end,
  },
} do
  local count, call = unpack(case)
  call()
  dist.barrier()
  local started = dist.now()
  for _ = 1, count do
    call()
  end
  local ended = dist.now()
  local seconds = dist.all_reduce(ended, { op = "max" }) - dist.all_reduce(started, { op = "min" })
  if dist.rank() == 0 then
    print(seconds / count)
  end
end
