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

local SINGLE_RANKS = { "distrun", "Open MPI", "Gloo" }
local cases =
  { "reused", "all_reduce:8", "all_reduce:1024", "all_reduce:" .. 2 ^ 20, "all_reduce:" .. 2 ^ 24 }
best = turns.best_of(rounds, SINGLE_RANKS, function(side)
  if side == "Open MPI" then
    local mpirun =
      { "mpirun.openmpi", "--allow-run-as-root", "-H", "node1,node2", "--bind-to", "none" }
    local over_tcp = { "--mca", "pml", "ob1", "--mca", "btl", "tcp,self" }
    return turns.read_times(
      turns.run(nil, mpirun, over_tcp, { arg[1] .. "/mpi_collectives" }, cases),
      #cases - 1
    )
  end
  local program = here .. (side == "Gloo" and "/torch_collectives.py" or "/collectives.lua")
  return turns.read_times(on_nodes(2, program, unpack(cases)), #cases - 1)
end)
print "\n| all_reduce, 2 nodes of 1 rank | distrun | Open MPI 4 over TCP | PyTorch's Gloo |\n|---|--:|--:|--:|"
for i, name in ipairs { "8 B", "1 KiB", "1 MiB", "16 MiB" } do
  local cells = { name }
  for _, side in ipairs(SINGLE_RANKS) do
    cells[#cells + 1] = turns.show(best[side][i])
  end
  print("| " .. table.concat(cells, " | ") .. " |")
end

-- Gives the bytes that the busiest node has sent during a job of so many calls, and those that the
-- launching host has sent and received.
local function count_bytes(count, calls)
  local function read_counters()
    local sent = {}
    for line in io.lines "/proc/net/dev" do
      local name, received, transmitted =
        line:match("(%w+): *(%d+)" .. (" +%d+"):rep(7) .. " +(%d+)")
      if name then -- What a node's port of the switch receives, the node has sent.
        sent[name] = name == "switch" and received + transmitted or tonumber(received)
      end
    end
    return sent
  end
  local code = ("for _ = 1, %d do dist.all_reduce(dist.full(2, dist.rank())) end"):format(calls)
  local before = read_counters()
  turns.run(nil, { binary, "--device=cpu", ("--hosts=node[1-%d]"):format(count), "-e", code })
  local busiest, after = 0, read_counters()
  for node = 1, count do
    busiest = math.max(busiest, after["node" .. node] - before["node" .. node])
  end
  return busiest, after.switch - before.switch
end

print "\n| Nodes | Bytes of the busiest node, for a call | Of the launching host, for 10 calls | For 2,010 calls |"
print "|--:|--:|--:|--:|"
for _, count in ipairs { 4, 32 } do
  local node_few, head_few = count_bytes(count, 10)
  local node_many, head_many = count_bytes(count, 2010)
  print(
    ("| %d | %.0f | %d | %d |"):format(count, (node_many - node_few) / 2000, head_few, head_many)
  )
end

local BROADCASTS =
  [[local t, text, best = dist.ones(2 ^ 22), ("x"):rep(2 ^ 24), { math.huge, math.huge }
  for round = 0, 9 do
    dist.barrier()
    local start, kind = dist.now(), round % 2 + 1
    if kind == 1 then dist.broadcast(t) else dist.broadcast_object(text) end
    best[kind] = math.min(best[kind], dist.all_reduce(dist.now() - start, { op = "max" }))
  end
  if dist.rank() == 0 then print(best[1]) print(best[2]) end]]
local tensor, object = unpack(turns.read_times(on_nodes(8, "-e", BROADCASTS), 2))
print(
  ("\nOn 8 nodes, a broadcast of 16 MiB takes %.0f ms as a tensor, and %.0f ms as an object."):format(
    tensor * 1e3,
    object * 1e3
  )
)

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
