-- Two timings for the GPU check. Usage: device_work.lua bandwidth | overlap
local dist = require "distrun"

local ROUNDS = 5
local count = math.floor(math.min(2 ^ 28, dist.device_info().memory / 64))
local first, second = dist.ones(count), dist.ones(count)

local function time(body)
  local best = math.huge
  for _ = 1, ROUNDS do
    dist.synchronize()
    local start = dist.now()
    body(first, second)
    dist.synchronize()
    best = math.min(best, dist.now() - start)
  end
  return best
end

-- Bytes that are read and bytes that are written both count.
local function bandwidth(tensors_moved, body)
  return tensors_moved * first:nbytes() / time(body)
end

if arg[1] == "bandwidth" then
  local copy = bandwidth(2, first.copy)
  print(("copy %.0f"):format(copy / 1e9))
  print("share fill " .. bandwidth(1, function()
    first:fill(1)
  end) / copy)
  print("share add " .. bandwidth(3, first.add) / copy)
  print("share sum " .. bandwidth(1, function()
    first:sum()
  end) / copy)
  return
end

-- A small async collective is followed by about 100 ms of local work, which it must not wait for.
local small = dist.all_reduce(dist.ones(2), { async = true }):wait()
local additions = math.min(math.ceil(0.1 / time(first.add)), 500)
dist.barrier()
local start = dist.now()
local work = dist.all_reduce(small, { async = true })
for _ = 1, additions do
  first:add(second)
end
work:wait()
local collective = dist.now() - start
dist.synchronize()
dist.only_on_rank(print)(("overlap %.1f %.1f"):format(collective * 1e3, (dist.now() - start) * 1e3))
