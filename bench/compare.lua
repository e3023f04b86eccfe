-- Measures distrun beside its peers on one node; scripts/compare runs it.
-- Usage: compare.lua BUILD TOOLS [ROUNDS [PART...]]
local dist = require "distrun"
local pytorch = require "pytorch"
local turns = require "turns"

local build, rounds = arg[1], tonumber(arg[3] or 7)
local sides = require "sides"(build, arg[2])
local here = arg[0]:match "^(.*)/"
local SIZES = { 8, 2 ^ 10, 2 ^ 16, 2 ^ 20, 2 ^ 24 }
local SIZE_NAMES = { "8 B", "1 KiB", "64 KiB", "1 MiB", "16 MiB" }
local OPS = { "all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all" }

local run, show = turns.run, turns.show

-- Gives a side's time for each case, or without cases that of its whole job.
local function time_side(side, ranks, bind, mode, cases)
  local command = { side.command(ranks, bind) }
  command[#command + 1] = { mode, unpack(cases or {}) }
  local output, seconds = run(side.env, unpack(command))
  local times = turns.read_times(output, #(cases or {}))
  return cases and times or { seconds }
end

local function geometric_mean(ratios)
  local sum = 0
  for _, ratio in ipairs(ratios) do
    sum = sum + math.log(ratio)
  end
  return math.exp(sum / #ratios)
end

local parts = {}

-- The same MPI programs under distrun and under their own launchers.
function parts.mpi()
  print "| 8 ranks, launch to exit | distrun | Its own launcher | Ratio |\n|---|--:|--:|--:|"
  for _, peer in ipairs(sides.peers) do
    if peer.under_distrun then
      local best = turns.best_of(rounds, { peer.under_distrun, peer }, function(side)
        return time_side(side, 8, "none")
      end)
      local ours, theirs = best[peer.under_distrun][1], best[peer][1]
      print(
        ("| %s | %.0f ms | %.0f ms | %.2f |"):format(
          peer.name,
          ours * 1e3,
          theirs * 1e3,
          ours / theirs
        )
      )
    end
  end
end

-- What it costs a program that uses no MPI to be offered it.
function parts.offer()
  local without, with = { "--pmi=none" }, { "--pmi=auto" }
  local best = turns.best_of(40 * rounds, { without, with }, function(flag)
    return {
      (select(
        2,
        run(nil, { build .. "/distrun", "--device=cpu", "-n8" }, flag, { "exec", "true" })
      )),
    }
  end)
  local text = "8 ranks of `true`: %.2f ms, and %.2f ms with `--pmi none`."
  print(text:format(best[with][1] * 1e3, best[without][1] * 1e3))
end

function parts.start()
  local mpi = sides.peers[1]
  local best = turns.best_of(rounds, { sides.ours, mpi }, function(side)
    return time_side(side, 8, "none")
  end)
  local tests = turns.best_of(rounds, { sides.ours, sides.torchrun }, function(side)
    local suite = { build .. "/distrun", "test", "-C", here, "--device=cpu", "one_test_spec.lua" }
    return side == sides.ours and { (select(2, run(nil, suite))) } or time_side(side, 4, "none")
  end)
  print "| Case | distrun | Peer | Ratio |\n|---|--:|--:|--:|"
  local function row(name, ours, theirs)
    print(
      ("| %s | %.1f ms | %.0f ms | %.0f |"):format(name, ours * 1e3, theirs * 1e3, theirs / ours)
    )
  end
  row("8 ranks: launch, one all_reduce, exit; beside Open MPI 4", best[sides.ours][1], best[mpi][1])
  row(
    "`distrun test` of one 4-rank test; beside a 4-rank torchrun job",
    tests[sides.ours][1],
    tests[sides.torchrun][1]
  )
  local resident = dist.spawn(function()
    dist.all_reduce(dist.ones(2))
    return require("luv").resident_set_memory()
  end, { nprocs = 8, device = "cpu" })
  print(
    ("\nAn idle rank of 8 has at most %.1f MiB resident."):format(
      math.max(unpack(resident)) / 2 ^ 20
    )
  )
end

local function list_cases()
  local cases = { "barrier:8" }
  for _, op in ipairs(OPS) do
    for _, bytes in ipairs(SIZES) do
      cases[#cases + 1] = ("%s:%d"):format(op, bytes)
    end
  end
  return cases
end

local function compare_pair(mode)
  local cases = list_cases()
  local best = turns.best_of(rounds, { sides.ours, unpack(sides.peers) }, function(side)
    return time_side(side, 2, "core", mode, cases)
  end)
  local cells, ratios = {}, {}
  for i in ipairs(cases) do
    local fastest = sides.peers[1]
    for _, peer in ipairs(sides.peers) do
      fastest = best[peer][i] < best[fastest][i] and peer or fastest
    end
    ratios[i] = best[fastest][i] / best[sides.ours][i]
    cells[i] = ("%s / %s %s **%.1f**"):format(
      show(best[sides.ours][i]),
      show(best[fastest][i]),
      fastest.name,
      ratios[i]
    )
  end
  print(
    ("Inputs %s: geometric mean %.2f, least %.2f.\n"):format(
      mode,
      geometric_mean(ratios),
      math.min(unpack(ratios))
    )
  )
  print("| | " .. table.concat(SIZE_NAMES, " | ") .. " |\n|---|" .. ("--:|"):rep(#SIZES))
  print("| barrier | " .. cells[1] .. (" |"):rep(#SIZES))
  for i, op in ipairs(OPS) do
    print(
      ("| %s | %s |"):format(op, table.concat(cells, " | ", 2 + (i - 1) * #SIZES, 1 + i * #SIZES))
    )
  end
end

function parts.reused()
  compare_pair "reused"
end

function parts.rewritten()
  compare_pair "rewritten"
end

-- An earlier commit of our own, in the same run.
function parts.baseline()
  local baseline = require "sides"(os.getenv "DISTRUN_BASELINE_BUILD", arg[2]).ours
  local both = { sides.ours, baseline }
  print "| Case | Baseline's time over ours: geometric mean | Least | Most |\n|---|--:|--:|--:|"
  local function row(name, best)
    local ratios = {}
    for i, seconds in ipairs(best[sides.ours]) do
      ratios[i] = best[baseline][i] / seconds
    end
    local least, most = math.min(unpack(ratios)), math.max(unpack(ratios))
    print(("| %s | %.2f | %.2f | %.2f |"):format(name, geometric_mean(ratios), least, most))
  end
  for _, ranks in ipairs { 1, 8 } do
    row(
      "Start-up, -n " .. ranks,
      turns.best_of(20 * rounds, both, function(side)
        return time_side(side, ranks, "none")
      end)
    )
  end
  for _, mode in ipairs { "reused", "rewritten" } do
    row(
      "Collectives, inputs " .. mode,
      turns.best_of(rounds, both, function(side)
        return time_side(side, 2, "core", mode, list_cases())
      end)
    )
  end
end

function parts.crowded()
  local cases, names =
    { "barrier:8", "all_reduce:32", "all_reduce:1048576" },
    { "barrier", "all_reduce, 32 B", "all_reduce, 1 MiB" }
  local best = turns.best_of(rounds, { sides.ours, sides.peers[1], sides.peers[2] }, function(side)
    return time_side(side, 8, "none", "reused", cases)
  end)
  print "| 8 ranks | distrun | Open MPI 4 | Open MPI 5 | Ratio |\n|---|--:|--:|--:|--:|"
  local ratios = {}
  for i, name in ipairs(names) do
    local ours, four, five = best[sides.ours][i], best[sides.peers[1]][i], best[sides.peers[2]][i]
    ratios[i] = math.min(four, five) / ours
    print(
      ("| %s | %s | %s | %s | %.1f |"):format(name, show(ours), show(four), show(five), ratios[i])
    )
  end
  print(("\nThe geometric mean is %.2f."):format(geometric_mean(ratios)))
end

function parts.many()
  local best = turns.best_of(math.min(rounds, 3), { 256, 1024 }, function(ranks)
    local command = { build .. "/distrun", "--device=cpu", "-n", ranks, here .. "/many_ranks.lua" }
    return turns.read_times(run(nil, command), 3)
  end)
  print "| | 256 ranks | 1,024 ranks | Growth |\n|---|--:|--:|--:|"
  for i, name in ipairs { "barrier", "all_reduce, 64 KiB", "split" } do
    local few, many = best[256][i], best[1024][i]
    print(("| %s | %.2f ms | %.1f ms | %.1f |"):format(name, few * 1e3, many * 1e3, many / few))
  end
end

-- Two examples, beside the same programs in C. Neither side's time includes its start.
function parts.programs()
  local timed =
    "dist.barrier() local t = dist.now() dofile %q if dist.rank() == 0 then print(dist.now() - t) end"
  print "| 2 ranks | Lua on distrun | C on Open MPI 4 | Ratio |\n|---|--:|--:|--:|"
  for _, case in ipairs {
    { "halo", 128, 10000 },
    { "halo", 1024, 300 },
    { "farm", 20000, 100 },
    { "farm", 2000, 1000 },
  } do
    local code = timed:format(("%s/../examples/%s.lua"):format(here, case[1]))
    local lua =
      { build .. "/distrun", "--device=cpu", "-n2", "--bind=core", "-e", code, unpack(case, 2) }
    local c = {
      "mpirun.openmpi",
      "--allow-run-as-root",
      "--bind-to",
      "core",
      "-n",
      2,
      build .. "/mpi_programs",
      unpack(case),
    }
    local results = {}
    local best = turns.best_of(rounds, { lua, c }, function(command)
      local output = run(nil, command)
      results[command] = output:match "^[^\n]*"
      return turns.read_times(output, 1)
    end)
    assert(results[lua] == results[c], results[lua] .. ", but " .. results[c])
    local ours, theirs = best[lua][1], best[c][1]
    print(
      ("| `%s` | %.0f ms | %.0f ms | %.2f |"):format(
        table.concat(case, " "),
        ours * 1e3,
        theirs * 1e3,
        ours / theirs
      )
    )
  end
end

function parts.halves()
  local cases = {}
  for i = 3, #SIZES do
    for _, dtype in ipairs { "f32", "bf16", "f16" } do
      cases[#cases + 1] = ("all_reduce:%d:%s"):format(SIZES[i], dtype)
    end
  end
  local best = turns.best_of(rounds, { sides.ours }, function(side)
    return time_side(side, 2, "core", "reused", cases)
  end)[sides.ours]
  print "| all_reduce, bytes a second over f32's | bf16 | f16 |\n|---|--:|--:|"
  for i = 1, #cases, 3 do
    print(
      ("| %s | %.2f | %.2f |"):format(
        SIZE_NAMES[(i + 8) / 3],
        best[i] / best[i + 1],
        best[i] / best[i + 2]
      )
    )
  end
end

function parts.reshard()
  local function peak()
    return tonumber(io.open("/proc/self/status"):read("*a"):match "VmHWM:%s*(%d+)") * 1024
  end
  print "| A shard of 64 MiB moves | 2 ranks | 4 ranks | 8 ranks |\n|---|--:|--:|--:|"
  for _, move in ipairs { { 1, 2 }, { 2, 1 }, { 2, 3 } } do
    io.write(("| From dimension %d to %d |"):format(unpack(move)))
    for _, count in ipairs { 2, 4, 8 } do
      local ratios = dist.spawn(function()
        local part = dist.ones { 256, 256, 256 }
        local spread = dist.from_local(part, dist.mesh(-1), { dist.Shard { dim = move[1] } })
        local before = peak()
        spread:redistribute { dist.Shard { dim = move[2] } }
        return (peak() - before) / part:nbytes()
      end, { nprocs = count, device = "cpu" })
      io.write((" %.1f |"):format(math.max(unpack(ratios))))
    end
    print()
  end
end

function parts.nodes()
  local command = { build .. "/distrun", here .. "/nodes.lua", build, arg[2], rounds }
  io.write((run(nil, { here .. "/../scripts/simulate-hosts", 32 }, command)))
end

function parts.gate()
  io.write(
    (
      run(
        nil,
        { here .. "/../scripts/simulate-hosts", 2, build .. "/distrun", here .. "/gate.lua" }
      )
    )
  )
end

function parts.hub()
  print "| 1,024 simulated nodes of 8 ranks | The hub's share of a core | From the fault to the culprit |"
  print "|---|--:|--:|"
  for _, case in ipairs {
    { "gates", "Lua ranks, and one is late" },
    { "logs", "PyTorch ranks, and one call differs" },
  } do
    local best = turns.best_of(rounds, { "hub" }, function()
      local command =
        { build .. "/simulated_nodes", build .. "/distrun", 1024, 3, case[1], "faulty" }
      return turns.read_times(run(nil, command), 2)
    end).hub
    print(("| %s | %.0f%% | %.2f s |"):format(case[2], best[1] * 100, best[2]))
  end
end

function parts.observe()
  pytorch.compare_cost(build .. "/distrun", arg[2] .. "/torch/bin/python", rounds)
end

function parts.faults()
  pytorch.compare_faults(build .. "/distrun", arg[2] .. "/torch/bin/python")
end

function parts.restart()
  pytorch.compare_restarts(build .. "/distrun", arg[2] .. "/torch/bin/python", rounds)
end

local versions = {}
for _, peer in ipairs(sides.peers) do
  local product = peer.name == "Gloo" and "PyTorch" or peer.name:match "^(.-) ?%d?$"
  local version = run(nil, peer.version):match "%d+%.[%d.]+"
  versions[#versions + 1] = peer.name ~= "UCC" and product .. " " .. version or nil
end
print(
  ("%s; %s; best of %d rounds."):format(
    dist.devices("cpu")[1].name,
    table.concat(versions, ", "),
    rounds
  )
)
local USUAL_PARTS =
  "start mpi offer reused rewritten crowded many programs halves reshard nodes gate hub observe faults restart"
for name in (arg[4] and table.concat(arg, " ", 4) or USUAL_PARTS):gmatch "%S+" do
  print()
  assert(parts[name], "there is no part " .. name)()
end
