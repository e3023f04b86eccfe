-- How often the baseline gate flags a run, on two simulated hosts. Their link is held to a rate, so that
-- it is as steady as a quiet cluster's, and can really be slowed down.
local dist = require "distrun"
local turns = require "turns"

local RUNS, MEGABITS = 20, 1000
local distrun, baseline = require("luv").exepath(), "/run/hosts/baseline.json"

local function hold_link_to(megabits)
  for _, host in ipairs { "node1", "node2" } do
    local shaping = { "tbf", "rate", megabits .. "mbit", "burst", "128k", "latency", "100ms" }
    turns.run(nil, { "tc", "qdisc", "replace", "dev", host, "root" }, shaping)
  end
end

local function bench(...)
  local result = dist.run { distrun, "--hosts=node1:1,node2:1", "bench", "-b512K", "-e1M", ... }
  assert(result.code == 0 or result.code == 3, result.stderr)
  return result.code
end

turns.run(nil, { "start-sshd" })
hold_link_to(MEGABITS)
bench("--json", baseline)
print "| Link | Runs that the gate flags |\n|---|--:|"
for _, case in ipairs { { "Unchanged", 1 }, { "30% slower", 1.3 } } do
  hold_link_to(math.floor(MEGABITS / case[2]))
  local flagged = 0
  for _ = 1, RUNS do
    flagged = flagged + (bench("--baseline", baseline) == 3 and 1 or 0)
  end
  print(("| %s | %d of %d |"):format(case[1], flagged, RUNS))
end
