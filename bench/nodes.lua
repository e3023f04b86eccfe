-- Measures jobs of several nodes, inside scripts/simulate-hosts; scripts/compare runs it.
-- Usage: nodes.lua BUILD TOOLS ROUNDS
local dist = require "distrun"
local turns = require "turns"

local binary, python = arg[1] .. "/distrun", arg[2] .. "/torch/bin/python"
local rounds, here = tonumber(arg[3]), arg[0]:match "^(.*)/"

-- Runs one distrun on each of the first `count` hosts.
local function on_nodes(count, ...)
  local each = [[for i in $(seq "$0"); do
      nsenter --net=/run/netns/node$i env PET_NODE_RANK=$((i - 1)) "$@" & jobs="$jobs $!"
    done
    for job in $jobs; do wait $job || exit; done]]
  return turns.run(
    { PYTHON_EXEC = python, PET_NNODES = count, PET_MASTER_ADDR = "node1", DISTRUN_SECRET = "s" },
    { "sh", "-c", each, count, binary, "--device=cpu", ... }
  )
end

local SIZES, NAMES = { 8, 2 ^ 20, 2 ^ 24 }, { "8 B", "1 MiB", "16 MiB" }
local best = turns.best_of(rounds, { "collectives.lua", "torch_collectives.py" }, function(program)
  local arguments = { "--nproc-per-node=2", here .. "/" .. program, "reused" }
  for _, bytes in ipairs(SIZES) do
    arguments[#arguments + 1] = ("all_reduce:%d"):format(bytes)
  end
  return turns.read_times(on_nodes(2, unpack(arguments)), #SIZES)
end)
print "| all_reduce, 2 nodes of 2 ranks | distrun | PyTorch's Gloo | Ratio |\n|---|--:|--:|--:|"
for i, name in ipairs(NAMES) do
  local ours, theirs = best["collectives.lua"][i], best["torch_collectives.py"][i]
  print(
    ("| %s | %s | %s | %.1f |"):format(name, turns.show(ours), turns.show(theirs), theirs / ours)
  )
end

turns.run(nil, { "start-sshd" })
best = turns.best_of(rounds, { 4, 32 }, function(count)
  local hosts = ("--hosts=node[1-%d]"):format(count)
  return {
    select(2, on_nodes(count, here .. "/collectives.lua")),
    (select(2, turns.run(nil, { binary, "--device=cpu", hosts, here .. "/collectives.lua" }))),
  }
end)
print "\n| Launch, one all_reduce, exit | 4 nodes | 32 nodes | For each node, 32 over 4 |\n|---|--:|--:|--:|"
for i, name in ipairs { "One distrun on each node", "Over ssh" } do
  local few, many = best[4][i] * 1e3, best[32][i] * 1e3
  print(("| %s | %.0f ms | %.0f ms | %.2f |"):format(name, few, many, many / 32 / (few / 4)))
end

local ENDINGS = {
  ["a mismatch"] = "dist.barrier()",
  ["a killed rank"] = "require('luv').kill(require('luv').os_getpid(), 'sigkill')",
}
print()
for name, fault in pairs(ENDINGS) do
  local code = [[local t = dist.ones(1e5) dist.all_reduce(t)
    if dist.rank() == 5 then print(dist.now()) io.stdout:flush() %s end
    dist.all_reduce(t)]]
  local longest = 0
  for _ = 1, rounds do
    local result =
      dist.run { binary, "--device=cpu", "--hosts=node[1-3]:2", "-e", code:format(fault) }
    assert(result.stderr:find "job failed", result.stderr)
    longest = math.max(longest, dist.now() - tonumber(result.stdout))
  end
  print(("On 3 hosts, %s ends the job in at most %.0f ms."):format(name, longest * 1e3))
end
