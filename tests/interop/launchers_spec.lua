-- Being a rank under torchrun, Open MPI, MPICH and Slurm.
local conformance = require "support.conformance"
local helper = require "support.helper"
local hosts = require "support.hosts"

local words = helper.words

local OPEN_MPI = "mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none -n 6"
local MPICH = hosts.tools .. "/mpich/bin/mpiexec -genv UCX_TLS tcp,sm,self -n 6"
local TORCHRUN = hosts.python .. " -m torch.distributed.run --no-python"

-- Six ranks each. Where there are several nodes, the launcher deals the ranks out in turn.
local LAUNCHES = {
  { "distrun", 1, "", { "-n", "6" } },
  { "distrun", 3, "", { "--hosts", "node[1-3]:2" } },
  { "openmpi", 1, OPEN_MPI, has_mpi = true },
  { "openmpi", 2, OPEN_MPI .. " --host node1:3,node2:3 --map-by node", has_mpi = true },
  { "pmi", 1, MPICH, has_mpi = true },
  { "pmi", 3, MPICH .. " -hosts node1,node2,node3" },
  { "slurm", 3, "srun -N3 -n6 --distribution=cyclic --exclusive --quiet" },
  { "pmi", 2, "srun -N2 -n6 --mpi=pmi2 --exclusive --quiet" },
  { "distrun", 3, "srun -N3 --quiet", { "--nproc-per-node=2" }, is_for_each_node = true },
  { "distrun", 3, "salloc -N3 --quiet", { "-n", "6" } },
  { "torchrun", 1, TORCHRUN .. " --standalone --nproc-per-node 6" },
}

local function expect_answer(output, launcher, nodes)
  assert.equal(("%s %d nodes: 21 0,1,2,3,4,5 abab\n"):format(launcher, nodes):rep(6), output)
end

after_each(function()
  hosts.expect_nothing_left()
end)

for _, launch in ipairs(LAUNCHES) do
  local start = helper.join(words(launch[3]), { helper.binary }, launch[4] or {})

  describe(table.concat(start, " "):gsub("%S*/", "") .. "", function()
    it("gives the same answer", function()
      expect_answer(
        hosts.must(helper.join(start, { "tests/interop/answer.lua" })),
        launch[1],
        launch[2]
      )
    end)

    it("reports a mismatch", function()
      local code = "dist.all_reduce(dist.ones(dist.rank() == 4 and 2 or 3))"
      local run = hosts.run(helper.join(start, { "-e", code }))
      assert.are_not.equal(0, run.code)
      local reports =
        helper.count(run.stderr, "job failed: ranks disagree.-rank 4 +all_reduce%(2 x")
      assert.equal(launch.is_for_each_node and launch[2] or 1, reports, run.stderr)
    end)

    if launch.has_mpi then
      it("conforms on mpi", function()
        local options, rest = { program = start[1] }, { unpack(start, 2) }
        -- mpirun can exit before its ssh clients, which are all that the helper sees of such a job.
        options.patience = launch[2] > 1 and 5 or nil
        rest[require("distrun.util.lists").index_of(rest, "6")] = "3" -- MPI's ranks spin
        conformance.expect(2500, rest, "mpi", { "matrix" }, options)
        conformance.expect(100, rest, "mpi", { "random", 1, 200 }, options)
        rest[#rest + 1] = "--checks=behind"
        conformance.expect(100, rest, "mpi", { "random", 2, 200 }, options)
      end)
    end
  end)
end

it("torchrun on two nodes gives the same answer", function()
  local jobs, output = {}, ""
  for node = 1, 2 do
    local flags = ("--nnodes 2 --nproc-per-node 3 --master-addr node1 --node-rank %d"):format(
      node - 1
    )
    local command = words(("on-host node%d %s %s"):format(node, TORCHRUN, flags))
    jobs[node] = hosts.start(helper.join(command, { helper.binary, "tests/interop/answer.lua" }))
  end
  for node = 1, 2 do
    output = output .. helper.expect(jobs[node]:finish(5), 0).stdout
  end
  expect_answer(output, "torchrun", 2)
end)

it("large objects and tensors share a group on mpi", function()
  local code = [[local rank, size = dist.rank(), dist.world_size()
    local function text_of(member) return tostring(member):rep(300000 * member + 1) end
    assert(dist.broadcast_object(text_of(rank), { root = 5 }) == text_of(5))
    assert(dist.all_reduce(dist.ones(100000)):min() == size)
    local texts = dist.all_gather_object(text_of(rank))
    local gathered = dist.gather_object(text_of(rank)) or texts
    for member = 0, size - 1 do
      assert(texts[member + 1] == text_of(member) and gathered[member + 1] == text_of(member))
    end
    assert(dist.scatter_object(texts) == text_of(rank))]]
  local start = words(OPEN_MPI .. " --host node1:3,node2:3 --mca mpi_yield_when_idle 1")
  hosts.must(helper.join(start, { helper.binary, "--backend=mpi", "-e", code }))
end)

describe("checks behind on mpi", function()
  local function run(code)
    local start = helper.join(words(OPEN_MPI:gsub("6", "2")), { helper.binary })
    code = "local t = dist.broadcast(dist.ones(4)) " .. code
    return hosts
      .start(helper.join(start, { "--backend=mpi", "--checks=behind", "--grace=1", "-e", code }))
      :finish(5)
  end

  it("report the mismatch, and not the error that MPI makes of it", function()
    local job = run "print(pcall(dist.broadcast, dist.ones(8 - 4 * dist.rank()))) dist.barrier()"
    helper.expect(job, 1, "job failed: ranks disagree on call 2 of group world")
    assert.not_matches("false", job.stdout)
  end)

  it("name a late rank, though MPI cannot abort", function()
    local job = run "dist.sleep(dist.rank() * 60) dist.all_reduce(t, { timeout = 1 })"
    helper.expect(job, 1, "call 2 of group world, timed out after 1 s waiting for rank 1")
  end)

  it("fail a job whose root has finished a call that another rank never made", function()
    local job = run "if dist.rank() == 0 then dist.broadcast(t) end dist.store:add('end', 1)"
    helper.expect(job, 1, "call 2 of group world, needs rank 1, which has already finished")
  end)
end)

it("mpirun runs a suite and a benchmark", function()
  local start = helper.join(words(OPEN_MPI), { helper.binary })
  assert.matches(
    "\nok %d+ %- averaging",
    hosts.must(helper.join(start, words "test -C examples -o TAP"))
  )
  assert.matches("\n +1024 ", hosts.must(helper.join(start, words "bench -b 1K -e 1K --iters 2")))
end)

it("an sbatch script is one process, whose spawn uses the allocation", function()
  local code = "print(dist.world_size(), unpack(dist.spawn(dist.hostname, { nproc_per_node = 1 })))"
  local wrap = ("'%s' -e '%s' >/run/hosts/batch.out 2>&1"):format(helper.binary, code)
  hosts.must { "sbatch", "-N2", "-n4", "--nodelist=node[1-2]", "--output=/dev/null", "--wrap", wrap }
  helper.wait_until(function()
    return (helper.read "/run/hosts/batch.out" or ""):find "\n"
  end, "the batch job")
  assert.equal("1\tnode1\tnode2\n", helper.read "/run/hosts/batch.out")
end)
