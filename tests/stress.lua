-- The stress test: distrun -n WORKERS tests/stress.lua COUNT SEED [nodes | PYTHON]. scripts/stress runs
-- it. With "nodes" each job has 2 to 8 nodes, and with PYTHON the jobs are PyTorch programs.
-- Each job must end in time, with the right cause and culprits, with no wrong data, and leave nothing.
local assert = require "luassert"
local dist = require "distrun"
local doubles = require "support.doubles"
local helper = require "support.helper"
local leftovers = require "support.leftovers"
local lists = require "distrun.util.lists"
local nodes = require "support.nodes"
local uv = require "luv"

local count, first_seed = tonumber(arg[1]), tonumber(arg[2])
local has_nodes = arg[3] == "nodes"
local python = not has_nodes and arg[3] or nil
-- PyTorch ranks may also be seconds apart when they have loaded it.
local TIMEOUT = python and 8 or 2
local MOST_RANKS = python and 4 or 16

-- The kind of cause and the status that each fault must give.
local FAULTS = {
  { "kill", "signal", 137 },
  { "kill", "signal", 137 },
  { "kill", "signal", 137 },
  { "crash", "signal", 139 },
  python and { "raise", "exit", 1 } or { "error", "error", 1 },
  { "exit", "exit", 7 },
  { "leave", "peer_exited", 1 },
  { "leave", "peer_exited", 1 },
  { "stop", "timeout", 1 },
  { "stop", "timeout", 1 },
  { "spin", "timeout", 1 },
  { "deadlock", "deadlock", 1 },
  { "deadlock", "deadlock", 1 },
}
for _, what in ipairs { "call", "count", "dtype", "op", "root", not python and "splits" or nil } do
  FAULTS[#FAULTS + 1] = { what, "mismatch", 1 }
end
local HEALTHY = { { "none" }, { "none" }, { "delay" }, { "pause" } }
if not python then -- These are programs of their own, in stress_races.lua.
  FAULTS[#FAULTS + 1] = { "deaths", "signal", 137 }
  FAULTS[#FAULTS + 1] = { "deaths", "signal", 137 }
  HEALTHY[#HEALTHY + 1] = { "sends" }
  HEALTHY[#HEALTHY + 1] = { "resets" }
end

-- A host list that spreads the ranks unevenly.
local function draw_hosts(ranks)
  local slots = {}
  for node = 1, math.random(2, math.min(ranks, 8)) do
    slots[node] = 1
  end
  for _ = #slots + 1, ranks do
    local node = math.random(#slots)
    slots[node] = slots[node] + 1
  end
  for node, slot_count in ipairs(slots) do
    slots[node] = ("n%d:%d"):format(node, slot_count)
  end
  return table.concat(slots, ",")
end

local function draw(seed, faults)
  math.randomseed(seed * 2 + (faults == HEALTHY and 1 or 0))
  local fault, kind, status = unpack(faults[math.random(#faults)])
  local ranks, steps = math.random(2, MOST_RANKS), math.random(5, 60)
  local scenario = {
    seed = seed,
    fault = fault,
    kind = kind,
    status = status or 0,
    ranks = ranks,
    steps = steps,
    step = math.random(steps),
    victim = math.random(ranks) - 1,
    seconds = math.random() ^ 3 * 0.005,
    pause = 0.01 + math.random() ^ 2 * 0.5, -- often long enough for a false proof of deadlock
    timeout = kind == "timeout" and TIMEOUT or 0,
    on_doubles = not python and ranks <= 6 and math.random(3) == 1,
    is_loaded = not kind and math.random(8) == 1,
    is_watched = math.random(3) == 1,
  }
  scenario.culprits = kind == "mismatch" and ranks == 2 and { 0, 1 } or { scenario.victim }
  if fault == "deaths" then
    scenario.on_doubles = false
    for _ = 1, math.random(0, math.min(ranks - 2, 3)) do
      local last = scenario.culprits[#scenario.culprits]
      table.insert(scenario.culprits, (last + 1) % ranks)
    end
  elseif kind == "deadlock" then
    scenario.culprits = {}
    for rank = 0, ranks - 1 do
      -- Gloo does not let a rank wait for itself.
      local is_partner = python and rank == (scenario.victim + 1) % ranks
      if rank == scenario.victim or is_partner or math.random(2) == 1 then
        table.insert(scenario.culprits, rank)
      end
    end
  end
  if has_nodes then
    scenario.hosts, scenario.on_doubles = draw_hosts(ranks), false
  end
  scenario.is_behind = not python and math.random(3) == 1
  return scenario
end

local function list(folder)
  local names = {}
  for name in uv.fs_scandir_next, (assert(uv.fs_scandir(folder))) do
    names[#names + 1] = name
  end
  table.sort(names)
  return names
end

local function run(scenario, folder)
  local env = scenario.on_doubles and doubles.env(scenario.ranks) or { CUDA_VISIBLE_DEVICES = "" }
  env.TMPDIR, env.HOME, env.PYTHON_EXEC = folder, folder, python
  env.TORCHINDUCTOR_CACHE_DIR = folder -- DDP would make that folder.
  local arguments = {
    "--notice=" .. (scenario.is_watched and "1ms" or "0"), -- so that ranks are asked where they are
    "--report=report.json",
    "--nproc=" .. scenario.ranks,
    helper.root .. (python and "/tests/stress_job.py" or "/tests/stress_job.lua"),
    dist.json.encode(scenario),
  }
  if python then
    table.insert(arguments, 1, "--timeout=" .. scenario.timeout)
  end
  if scenario.fault == "deaths" then
    table.insert(arguments, 1, "--keep-going")
  end
  if scenario.is_behind then
    table.insert(arguments, 1, "--checks=behind")
  end
  if scenario.is_behind and not scenario.hosts and not scenario.on_doubles then
    table.insert(arguments, 1, "--backend=gloo") -- The shm backend is always checked before.
  end
  if scenario.hosts then
    arguments = helper.join(nodes.on(scenario.hosts), arguments)
  end
  local load = scenario.is_loaded and helper.start_code(4, "repeat until false", "--device=cpu")
  local ok, job = pcall(helper.run, arguments, { env = env, cwd = folder })
  if load then
    load:signal("sigkill"):finish(2)
  end
  return ok and job or error(job, 0)
end

local function check(scenario)
  helper.in_folder(function(folder)
    local new_files = leftovers.watch()
    local job = run(scenario, folder)
    assert.equal(scenario.status, job.code, job.stderr)
    -- A rank that got wrong data, or whose faulty call succeeded, raises an error of its own.
    assert.is_nil(job.stderr:gsub("[^\n]*the fault\n", ""):find "raised a", job.stderr)
    assert.equal(
      scenario.kind and 1 or 0,
      helper.count(job.stderr, "distrun: job failed"),
      job.stderr
    )
    if scenario.kind then
      local cause = dist.json.decode(helper.read(folder .. "/report.json")).cause
      if scenario.fault == "deaths" then -- Any of them may have been the first.
        assert.equal(
          scenario.ranks - #scenario.culprits,
          helper.count(job.stdout, "survived"),
          job.stderr
        )
        scenario.culprits = { lists.index_of(scenario.culprits, cause.ranks[1]) and cause.ranks[1] }
      end
      assert.same({ scenario.kind, scenario.culprits }, { cause.kind, cause.ranks }, job.stderr)
    end
    assert.same({ "report.json" }, list(folder))
    -- The OpenMP library that PyTorch loads keeps a file for each process, even a killed one.
    for _, path in ipairs(new_files()) do
      assert.matches("^/dev/shm/__KMP_REGISTERED_LIB_", path)
    end
  end)
end

-- Gloo takes the first caller at a port for its peer, and a rank of another worker's job may still be
-- calling a dead rank that had that port. So each worker has a network of its own, where that is allowed.
if has_nodes and dist.world_size() > 1 then
  local ffi, CLONE_NEWNET = require "ffi", 0x40000000
  ffi.cdef "int unshare(int flags);"
  if ffi.C.unshare(CLONE_NEWNET) == 0 then
    helper.expect(helper.shell "ip link set lo up", 0)
  elseif dist.rank() == 0 then
    io.stderr:write "The jobs share one network, so Gloo may now and then refuse a connection.\n"
  end
end

local ran, wrong = { 0, 0 }, 0
for seed = first_seed + dist.rank(), first_seed + count - 1, dist.world_size() do
  for index, faults in ipairs { FAULTS, HEALTHY } do
    local scenario = draw(seed, faults)
    local ok, problem = pcall(check, scenario)
    ran[index], wrong = ran[index] + 1, wrong + (ok and 0 or 1)
    if not ok then
      print(("WRONG: %s\n%s"):format(dist.json.encode(scenario), tostring(problem)))
    end
    if require("distrun.native").is_terminal(0) and dist.rank() == 0 then
      io.stderr:write(("\r%d of %d"):format(seed - first_seed + 1, count))
    end
  end
end
local totals = dist.all_reduce(dist.tensor { ran[1], ran[2], wrong }):tolist()
if dist.rank() == 0 then
  print(("%d faulty and %d healthy jobs, of which %d ended wrongly"):format(unpack(totals)))
  os.exit(totals[3] == 0 and 0 or 1)
end
