-- Measures jobs of several nodes, inside scripts/simulate-hosts; scripts/compare runs it.
-- Usage: nodes.lua BUILD TOOLS ROUNDS
local dist = require "distrun"
local turns = require "turns"

local binary, python = arg[1] .. "/distrun", arg[2] .. "/torch/bin/python"
local rounds, here = tonumber(arg[3]), arg[0]:match "^(.*)/"

-- While this is set, each of two nodes has a core to itself, as real nodes have.
local binds_nodes = false

-- Runs one distrun on each of the first `count` hosts.
local function on_nodes(count, ...)
  local each = [[for i in $(seq "$0"); do
      ${BINDS:+taskset -c $((i - 1))} nsenter --net=/run/netns/node$i env PET_NODE_RANK=$((i - 1)) "$@" &
      jobs="$jobs $!"
    done
    for job in $jobs; do wait $job || exit; done]]
  local env =
    { PYTHON_EXEC = python, PET_NNODES = count, PET_MASTER_ADDR = "node1", DISTRUN_SECRET = "s" }
  env.BINDS = binds_nodes and "1" or ""
  return turns.run(env, { "sh", "-c", each, count, binary, ... })
end

local SIZES, NAMES = { 8, 2 ^ 20, 2 ^ 24 }, { "8 B", "1 MiB", "16 MiB" }
local best = turns.best_of(rounds, { "collectives.lua", "torch_collectives.py" }, function(program)
  local arguments = { "--device=cpu", "--nproc-per-node=2", here .. "/" .. program, "reused" }
  for _, bytes in ipairs(SIZES) do
    arguments[#arguments + 1] = ("all_reduce:%d"):format(bytes)
  end
  return turns.read_times(on_nodes(2, unpack(arguments)), #SIZES)
end)
print "| all_reduce, 2 nodes of 2 ranks | distrun | PyTorch's Gloo | Ratio |\n|---|--:|--:|--:|"
for i, name in ipairs(NAMES) do
  local own, theirs = best["collectives.lua"][i], best["torch_collectives.py"][i]
  print(("| %s | %s | %s | %.1f |"):format(name, turns.show(own), turns.show(theirs), theirs / own))
end

turns.run(nil, { "start-sshd" })

SIZES = { 8, 2 ^ 10, 2 ^ 16, 2 ^ 20, 2 ^ 24 }
local cases = { "reused" }
for i, bytes in ipairs(SIZES) do
  cases[i + 1] = ("all_reduce:%d"):format(bytes)
end

local function under_mpirun(...)
  local mpirun = { "mpirun.openmpi", "--allow-run-as-root", "-H", "node1,node2" }
  local over_tcp = { "--bind-to", "none", "--mca", "pml", "ob1", "--mca", "btl", "tcp,self" }
  local bind = { "sh", "-c", 'exec taskset -c "$OMPI_COMM_WORLD_RANK" "$@"', "-" }
  return turns.run(nil, mpirun, over_tcp, binds_nodes and bind or {}, { ... }, cases)
end

local ours = here .. "/collectives.lua"
local SINGLE_RANKS = {
  { "distrun", on_nodes, 2, "--device=cpu", ours, unpack(cases) },
  { "Checks behind", on_nodes, 2, "--device=cpu", "--checks=behind", ours, unpack(cases) },
  {
    "Gloo alone",
    function()
      local folder = turns.run(nil, { "mktemp", "-d" }):match "[^\n]+"
      local output =
        on_nodes(2, "exec", arg[1] .. "/gloo_all_reduce", folder, "eth0", unpack(SIZES))
      turns.run(nil, { "rm", "-r", folder })
      return output
    end,
  },
  { "PyTorch's Gloo", on_nodes, 2, "--device=cpu", here .. "/torch_collectives.py", unpack(cases) },
  { "Open MPI 4 over TCP", under_mpirun, arg[1] .. "/mpi_collectives" },
  { "Checks behind, on that MPI", under_mpirun, binary, "--backend=mpi", "--checks=behind", ours },
}
local runs = {}
best = turns.best_of(2 * rounds, SINGLE_RANKS, function(side)
  runs[side] = (runs[side] or 0) + 1
  binds_nodes = runs[side] % 2 == 0
  return turns.read_times(side[2](unpack(side, 3)), #SIZES)
end)
binds_nodes = false
print "\n| all_reduce, 2 nodes of 1 rank | 8 B | 1 KiB | 64 KiB | 1 MiB | 16 MiB |\n|---|--:|--:|--:|--:|--:|"
for _, side in ipairs(SINGLE_RANKS) do
  local cells = { side[1] }
  for i, seconds in ipairs(best[side]) do
    cells[i + 1] = turns.show(seconds)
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
  -- Each job lasts as long, since a supervisor sends a little now and then.
  local code = ([[local deadline = dist.now() + 3
    for _ = 1, %d do dist.all_reduce(dist.full(2, dist.rank())) end
    dist.sleep(math.max(deadline - dist.now(), 0))]]):format(calls)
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

local BROADCASTS = [[local t, best = dist.ones(2 ^ 22), { math.huge, math.huge }
  local text = dist.rank() == 0 and ("x"):rep(2 ^ 24)
  for round = 0, 19 do
    collectgarbage() -- A receiver that still had the string would not make it again.
    dist.barrier()
    local start, kind = dist.now(), round % 2 + 1
    if kind == 1 then dist.broadcast(t) else dist.broadcast_object(text) end
    best[kind] = math.min(best[kind], dist.all_reduce(dist.now() - start, { op = "max" }))
  end
  if dist.rank() == 0 then print(best[1]) print(best[2]) end]]
print "\n| A broadcast of 16 MiB | As a tensor | As an object | Ratio |\n|---|--:|--:|--:|"
for _, count in ipairs { 2, 8 } do
  local output = on_nodes(count, "--device=cpu", "-e", BROADCASTS)
  local tensor, object = unpack(turns.read_times(output, 2))
  print(
    ("| %d nodes | %.1f ms | %.1f ms | %.1f |"):format(
      count,
      tensor * 1e3,
      object * 1e3,
      object / tensor
    )
  )
end

best = turns.best_of(rounds, { 4, 32 }, function(count)
  local hosts = ("--hosts=node[1-%d]"):format(count)
  return {
    select(2, on_nodes(count, "--device=cpu", here .. "/collectives.lua")),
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
