-- Measures distrun beside Open MPI; scripts/compare runs it. Virtual cores move between physical
-- ones, which changes times severalfold, so the sides take turns and each keeps its best round.
local dist = require "distrun"

local build, rounds = arg[1], tonumber(arg[2] or 7)
local here = arg[0]:match "^(.*)/"
local SIZES = { 8, 2 ^ 10, 2 ^ 16, 2 ^ 20, 2 ^ 24 }
local SIZE_NAMES = { "8 B", "1 KiB", "64 KiB", "1 MiB", "16 MiB" }

local function run(...)
  local argv = {}
  for _, words in ipairs { ... } do
    for _, word in ipairs(words) do
      argv[#argv + 1] = word
    end
  end
  local result = dist.run(argv, { timeout = "5m" })
  assert(result.code == 0, table.concat(argv, " ") .. " failed:\n" .. result.stderr)
  return result.stdout
end

local function ours(ranks, bind)
  return { build .. "/distrun", "-n", ranks, "--bind", bind, here .. "/all_reduce.lua" }
end

-- Open MPI stays on shared memory, and does not spend its start-up looking for networks.
local function theirs(ranks, bind)
  local shared_memory = { "--mca", "pml", "ob1", "--mca", "btl", "self,vader" }
  local argv = { "mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", unpack(shared_memory) }
  for _, word in ipairs { "-n", ranks, "--bind-to", bind, build .. "/mpi_all_reduce" } do
    argv[#argv + 1] = word
  end
  return argv
end

-- `measure` gives a list of times for a side. This gives each side's least.
local function best_of_rounds(measure)
  local best = { {}, {} }
  for _ = 1, rounds do
    for side, command in ipairs { ours, theirs } do
      for i, seconds in ipairs(measure(command)) do
        best[side][i] = math.min(best[side][i] or seconds, seconds)
      end
    end
  end
  return best[1], best[2]
end

local function row(name, unit, scale, our_time, their_time)
  local format = "| %-36s | %10.2f %s | %10.2f %s | %6.1f |"
  print(
    format:format(name, our_time * scale, unit, their_time * scale, unit, their_time / our_time)
  )
end

local cpu = dist.devices("cpu")[1].name
print(
  ("%s; %s; best of %d rounds\n"):format(
    cpu,
    run({ "mpirun.openmpi", "-V" }):match "[^\n]*",
    rounds
  )
)
print(("| %-36s | %13s | %13s | %6s |"):format("Case", "distrun", "Open MPI", "Ratio"))
print "|---|--:|--:|--:|"

local our_launch, their_launch = best_of_rounds(function(command)
  local start = dist.now()
  run(command(8, "none"))
  return { dist.now() - start }
end)
row("8 ranks: launch, all_reduce, exit", "ms", 1e3, our_launch[1], their_launch[1])

for _, mode in ipairs { "reused", "rewritten", "in-place" } do
  local our_times, their_times = best_of_rounds(function(command)
    local times = {}
    for line in run(command(2, "core"), { mode }, SIZES):gmatch "[^\n]+" do
      times[#times + 1] = assert(tonumber(line), line)
    end
    return times
  end)
  for i, name in ipairs(SIZE_NAMES) do
    row(("2 ranks: all_reduce %s, %s"):format(name, mode), "us", 1e6, our_times[i], their_times[i])
  end
end

local resident = dist.spawn(function()
  dist.all_reduce(dist.ones(2))
  return tonumber(assert(io.open "/proc/self/status"):read("*a"):match "VmRSS:%s*(%d+)")
end, { nprocs = 8 })
print(
  ("\nAn idle rank of 8 has at most %.1f MiB resident."):format(math.max(unpack(resident)) / 1024)
)
