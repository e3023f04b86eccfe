-- A job's topology as a script: a parameter server, its workers, and a program that runs beside them.
--   distrun examples/roles.lua
local dist = require "distrun"

local STEPS = 20

local function server()
  local weight = dist.zeros(1)
  for _ = 1, STEPS do
    dist.broadcast(weight)
    weight:add(dist.recv(dist.zeros(1), 1):mul(-0.25))
  end
  return weight:item()
end

local function worker(target)
  local workers, weight = dist.role_group "worker", dist.zeros(1)
  for _ = 1, STEPS do
    local gradient = dist.broadcast(weight):add(-target):mul(2)
    workers:reduce(gradient, { op = "avg" })
    if workers:rank() == 0 then
      dist.send(gradient, 0)
    end
  end
end

local outcome = dist.launch {
  device = "cpu",
  max_restarts = 1,
  { name = "server", nprocs = 1, run = server },
  { name = "worker", nprocs = 3, run = worker, args = { 7 } },
  { name = "monitor", nprocs = 1, command = { "sleep", "infinity" }, daemon = true },
}
print(("the server has learned %.2f"):format(outcome.results[1]))
