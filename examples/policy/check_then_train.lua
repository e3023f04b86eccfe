-- Checks the hosts, and trains on those that have passed. The numbers are the fewest hosts, and the
-- ranks on each.
--   distrun check_then_train.lua 'node[1-8]' 6 auto python3 train.py
local check = require "distrun.check"
local dist = require "distrun"

local hosts, fewest, per_node, command = arg[1], tonumber(arg[2]), arg[3], { unpack(arg, 4) }

local result = check.hosts { hosts = hosts }
for _, finding in ipairs(result.findings) do
  print(("%s: %s"):format(finding.host, finding.message))
end
if #result.healthy < fewest then
  error(("only %d hosts are healthy"):format(#result.healthy), 0)
end

dist.launch {
  hosts = result.healthy,
  min_nodes = fewest,
  max_restarts = 3,
  { name = "train", nproc_per_node = per_node, command = command },
}
