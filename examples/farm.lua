-- A task farm: rank 0 gives the next task to whichever worker has finished one. The tasks count primes.
--   distrun -n 4 farm.lua [tasks] [numbers in each]
local dist = require "distrun"

local tasks, size = tonumber(arg[1]) or 100, tonumber(arg[2]) or 1000

local function is_prime(number)
  for divisor = 2, math.sqrt(number) do
    if number % divisor == 0 then
      return false
    end
  end
  return number > 1
end

if dist.rank() == 0 then
  local total, workers = 0, dist.world_size() - 1
  assert(workers > 0, "a farm needs at least 2 ranks")
  for task = 1, tasks + workers do -- After the last task, each worker is told to stop.
    local count, worker = dist.recv_object(dist.ANY)
    total = total + count
    dist.send_object(task <= tasks and task, worker)
  end
  print(("%d primes up to %d"):format(total, tasks * size))
else
  local count = 0
  while true do
    dist.send_object(count, 0)
    local task = dist.recv_object(0)
    if not task then
      break
    end
    count = 0
    for number = (task - 1) * size + 1, task * size do
      count = count + (is_prime(number) and 1 or 0)
    end
  end
end
