-- Runs a command for each learning rate, and keeps one job going on each host of a pool.
--   distrun pool.lua node1,node2 0.1,0.03,0.01 python3 train.py
local dist = require "distrun"

local next_rate, command = arg[2]:gmatch "[^,]+", { unpack(arg, 3) }
local running, has_failed = {}, false

local function start_next(host)
  local rate = next_rate()
  local role = { name = "train", command = command, env = { LEARNING_RATE = rate } }
  running[host] = rate and { rate = rate, job = dist.start { hosts = host, check = false, role } }
end

for host in arg[1]:gmatch "[^,]+" do
  start_next(host)
end
while next(running) do
  dist.sleep "50ms"
  for host, trial in pairs(running) do
    if trial.job:done() then
      local outcome = trial.job:wait()
      print(("rate %s: %s"):format(trial.rate, outcome.ok and "ok" or outcome.cause.message))
      has_failed = has_failed or not outcome.ok
      running[host] = nil
      if outcome.ranks[1] then -- A host that cannot be reached has no ranks, and gets no more trials.
        start_next(host)
      end
    end
  end
end
os.exit(has_failed and 1 or 0)
