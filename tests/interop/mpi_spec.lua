-- Unmodified MPI programs, with distrun as their launcher.
local conformance = require "support.conformance"
local dist = require "distrun"
local helper = require "support.helper"
local hosts = require "support.hosts"
local leftovers = require "support.leftovers"

local SOURCES, FOLDER = helper.root .. "/tests/interop/mpi/", "/run/hosts/mpi/"
local MPIRUN = helper.build .. "/compat/mpirun"
local OPEN_MPI = " --allow-run-as-root --oversubscribe --bind-to none --mca mpi_yield_when_idle 1"
-- The libraries do not spend their start looking for fabrics.
local ENV = {
  UCX_TLS = "tcp,sm,self",
  OMPI_MCA_pml = "ob1",
  OMPI_MCA_osc = "^ucx",
  OMPI_MCA_btl = "^ofi,uct,openib,smcuda",
}

local function with_prefix(name)
  local prefix = hosts.tools .. "/" .. name
  return ("cc -I%s/include -L%s/lib -Wl,-rpath,%s/lib -Wl,--no-as-needed -lmpi"):format(
    prefix,
    prefix,
    prefix
  )
end

-- stylua: ignore
local PROGRAMS = {
  { name = "openmpi4", source = "program.c", compiler = "mpicc.openmpi", launcher = "mpirun.openmpi" .. OPEN_MPI },
  { name = "openmpi5", source = "program.c", compiler = with_prefix "openmpi",
    launcher = hosts.tools .. "/openmpi/bin/mpirun --prefix " .. hosts.tools .. "/openmpi" .. OPEN_MPI },
  { name = "mpich", source = "program.c", compiler = with_prefix "mpich",
    launcher = hosts.tools .. "/mpich/bin/mpiexec" },
  { name = "fortran", source = "program.f90", compiler = "mpif90.openmpi", launcher = "mpirun.openmpi" .. OPEN_MPI },
  { name = "mpi4py", source = "program.py", launcher = "mpirun.openmpi" .. OPEN_MPI },
}

local function command_of(program)
  return program.compiler and { FOLDER .. program.name }
    or { "/usr/bin/python3", SOURCES .. program.source }
end

-- Like "program.c:35", for the line that ends with this comment.
local function line_of(program, comment)
  local before = helper.read(SOURCES .. program.source):match("^(.-)[/!#] " .. comment .. "\n")
  return ("%s:%d"):format(program.source, helper.count(before, "\n") + 1)
end

-- Runs a command line, and checks that it leaves no file behind.
local function run(...)
  local new_files = leftovers.watch()
  local job = hosts.run(helper.join(...), { env = ENV })
  hosts.expect_nothing_left()
  assert.same({}, new_files())
  return job
end

local function results_of(...)
  return helper.sorted_lines(helper.expect(run(...), 0).stdout)
end

setup(function()
  hosts.must { "mkdir", "-p", FOLDER }
  for _, program in ipairs(PROGRAMS) do
    if program.compiler then
      hosts.must(
        helper.join(
          helper.words(program.compiler),
          { "-g", SOURCES .. program.source, "-o", FOLDER .. program.name }
        )
      )
    end
  end
end)

local PLACES = { ["one node"] = "-n 3", ["three hosts"] = "-n 4 -host node1:2,node2:1,node3:1" }

for _, program in ipairs(PROGRAMS) do
  describe("a program of " .. program.name, function()
    local command = command_of(program)

    for name, place in pairs(PLACES) do
      it("gives the same results as under its own launcher, on " .. name, function()
        local own = hosts.must(
          helper.join(helper.words(program.launcher .. " " .. place), command),
          { env = ENV }
        )
        assert.matches("rank 2", own)
        assert.same(
          helper.sorted_lines(own),
          results_of({ helper.binary }, helper.words(place), { "exec" }, command)
        )
      end)

      it("that deadlocks on " .. name .. " ends with each rank's call and line", function()
        local job = run(
          { helper.binary },
          helper.words(place),
          { "--stall-timeout=2", "exec" },
          command,
          { "deadlock" }
        )
        helper.expect(job, 1, "no rank has made a call or written output for 2 s")
        assert.matches(
          "rank 1 +blocked in MPI_Recv%(%)  %S*" .. line_of(program, "deadlock") .. " ",
          job.stderr
        )
        assert.matches(
          "ranks 0,2%S* +blocked in MPI_[AB]%a+%(%)  %S*" .. line_of(program, "barrier") .. "\n",
          job.stderr
        )
      end)
    end

    if program.source ~= "program.c" then
      return
    end

    -- stylua: ignore
    for fault, expected in pairs {
      abort = { 42, "rank 1 aborted MPI with the code 42" },
      leave = { 1, "rank 1 exited without calling MPI_Finalize" },
      crash = { 134, "rank 1 was killed by SIGABRT" },
      spawn = { 1, "rank 1 called MPI_Comm_spawn, but distrun cannot" },
    } do
      it("ends at " .. fault .. ", and names the rank", function()
        for _, place in ipairs { "-n3", "--hosts=node1,node2:2" } do
          local job = run({ helper.binary, place, "exec" }, command, { fault })
          helper.expect(job, expected[1], "job failed: " .. expected[2])
        end
      end)
    end

    it("fails at a service that distrun lacks", function()
      local job = run({ helper.binary, "-n2", "exec" }, command, { "publish" })
      assert.matches("job failed: rank 1 ", job.stderr)
    end)

    it("ends if a rank never calls MPI_Init", function()
      local script = '[ $RANK = 1 ] && exec $1; exec "$0"'
      local function run_without(instead)
        return run(
          { helper.binary, "-n3", "--notice=0.5", "--timeout=1.5", "exec", "sh", "-c", script },
          command,
          { instead }
        )
      end
      helper.expect(run_without "true", 1, "job failed: rank 1 exited without calling MPI_Init")
      helper.expect(
        run_without "sleep 100",
        1,
        "still waiting: rank",
        "job failed: rank 1 did not call MPI_Init within 1.5 s of ranks 0,2"
      )
    end)

    it("is one world with another program, with ranks dealt out by node", function()
      assert.same(
        {
          "rank 0 of 4: sum 10, 2 on the node, from 3, app 0",
          "rank 1 of 4: sum 10, 2 on the node, from 0, app 0",
          "rank 2 of 4: sum 10, 2 on the node, from 1, app 1",
          "rank 3 of 4: sum 10, 2 on the node, from 2, app 1",
        },
        results_of(
          { MPIRUN },
          helper.words "--host node1:2,node2:2 --map-by node -np 2",
          command,
          { ":", "-np", 2 },
          command
        )
      )
    end)

    it("runs twice in one script, inside Slurm", function()
      local lines = results_of(
        helper.words "salloc --quiet -N2",
        { helper.binary, "-n2", "exec", "sh", "-c", '"$0" && "$0"' },
        command
      )
      assert.same({ 4, "rank 1 of 2: sum 3, 1 on the node, from 0, app 0" }, { #lines, lines[4] })
    end)

    it("is a world of one under mpirun, also inside another world", function()
      assert.same(
        { "rank 0 of 1: sum 1, 1 on the node, from 0, app 0" },
        results_of({ helper.binary, "-n2", "--show=1", "exec", MPIRUN, "-n", 1 }, command)
      )
    end)

    it("runs alone with --pmi none", function()
      local job = hosts.must(
        helper.join({ helper.binary, "-n2", "--pmi=none", "exec" }, command),
        { env = ENV }
      )
      assert.equal(2, helper.count(job, "rank 0 of 1"))
    end)
  end)
end

local PROGRAM = FOLDER .. "openmpi4"

it("without libpmix, a program of Open MPI gets an error and does not run", function()
  local job = run { "env", "DISTRUN_PMIX_LIBRARY=/nowhere", helper.binary, "-n2", "exec", PROGRAM }
  assert.equal("", helper.expect(job, 1, "needs libpmix (the package libpmix2").stdout)
end)

it("a newer libpmix serves both versions of Open MPI", function()
  for _, name in ipairs { "openmpi4", "openmpi5" } do
    local library = "DISTRUN_PMIX_LIBRARY=" .. hosts.tools .. "/openmpi/lib/libpmix.so.2"
    assert.matches(
      "^rank 0 of 3",
      results_of({ "env", library, helper.binary, "--hosts=node1:2,node2", "exec", FOLDER .. name })[1]
    )
  end
end)

it("tasks of srun form one MPI world, and so do the commands of a role", function()
  assert.matches(
    "^rank 0 of 4: sum 10, 2",
    results_of(helper.words "srun -N2 --ntasks-per-node=2", { helper.binary, "exec", PROGRAM })[1]
  )
  local code =
    "dist.launch { { name = 'a', nprocs = 2, command = { ... } }, { name = 'b', nprocs = 3, command = { ... } } }"
  local lines = table.concat(results_of { helper.binary, "-e", code, PROGRAM })
  assert.same({ 2, 3 }, { helper.count(lines, "of 2"), helper.count(lines, "of 3") })
end)

it("a hung job gets a notice and a status, and goes on", function()
  local job = hosts.start(
    { helper.binary, "-n3", "--notice=1", "exec", PROGRAM, "sleep" },
    { env = ENV }
  )
  job:expect(
    "ranks 0,2 are in MPI\n.*rank 1 +blocked in sleep%(%)  " .. line_of(PROGRAMS[1], "sleep"),
    1,
    "stderr"
  )
  local status = dist.json.decode(hosts.must { helper.binary, "status", "--json", job.pid })
  assert.equal(line_of(PROGRAMS[1], "barrier"), status.ranks[1].location)
  helper.expect(job:signal("sigterm"):finish(5), 143)
end)

describe("--backend mpi needs no other launcher", function()
  for name, library in pairs {
    ["Open MPI"] = "libmpi.so.40",
    MPICH = hosts.tools .. "/mpich/lib/libmpi.so.12",
  } do
    it("with " .. name, function()
      local options =
        { env = { DISTRUN_MPI_LIBRARY = library, UCX_TLS = ENV.UCX_TLS }, patience = 5 }
      local new_files = leftovers.watch()
      conformance.expect(100, { "-n3" }, "mpi", { "random", 1, 200 }, options)
      conformance.expect(
        100,
        { "--hosts=node1:2,node2", "--checks=behind" },
        "mpi",
        { "random", 2, 200 },
        options
      )
      assert.same({}, new_files())
    end)
  end

  it("and refuses a library with the standard ABI", function()
    local library = "DISTRUN_MPI_LIBRARY=" .. hosts.tools .. "/mpich/lib/libmpi_abi.so"
    helper.expect(
      run { "env", library, helper.binary, "-n2", "--backend=mpi", "-e", "" },
      1,
      "has the standard ABI"
    )
  end)
end)
