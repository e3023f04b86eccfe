-- The links called mpirun and mpiexec, and mpirun's ways to map and bind. No MPI library is needed.
local affinity = require "distrun.plan.affinity"
local helper = require "support.helper"
local mpi = require "distrun.plan.mpi"
local nodes = require "support.nodes"
local plans = require "support.plans"

local function mpirun(line, name)
  local words = helper.words(line:gsub("HOSTS", "--launcher-exec " .. nodes.ssh .. " -iface lo -H"))
  for i, word in ipairs(words) do
    words[i] = word:gsub("~", " ")
  end
  local run = helper.run(
    words,
    { program = helper.build .. "/compat/" .. (name or "mpirun"), env = { MINE = "m" } }
  )
  run.lines = table.concat(helper.sorted_lines(run.stdout), "|")
  return run
end

describe("mpirun", function()
  -- stylua: ignore
  for _, case in ipairs {
    { "--allow-run-as-root --oversubscribe -np 2 printenv OMPI_COMM_WORLD_RANK", "0|1" },
    { "-n 2 --mca btl self,vader -genv A 1 -x B=2 sh -c echo~$OMPI_MCA_btl~$A$B", "self,vader 12|self,vader 12" },
    { "-n 1 -wdir /usr sh -c pwd~-P;printenv~PWD~OMPI_COMM_WORLD_SIZE", "/usr|/usr|1" },
    { "-n 1 printenv A B : -n 1 -genv A=1 -genv B 2 true", "1|2" },
    { "-n 2 sh -c test~-t~1&&echo~x$OMP_NUM_THREADS", "x|x" },
    { "-n 1 echo a : -n 2 -env A 1 sh -c echo~b$A$PMI_RANK$PMI_SIZE", "a|b113|b123" },
    { "HOSTS a:2,b:1 -x MINE sh -c echo~$RANK$GROUP_RANK$MINE", "00m|10m|21m" },
    { "HOSTS a,b -ppn 2 -n 3 -genvlist MINE,X sh -c echo~$RANK$GROUP_RANK$MINE", "00m|10m|21m" },
    { "HOSTS a:2,b:2 --map-by node -n 3 sh -c echo~$RANK$GROUP_RANK", "00|11|20" },
    { "HOSTS a:1,b:1 --map-by slot:OVERSUBSCRIBE -n 3 sh -c echo~$RANK$GROUP_RANK", "00|10|21" },
    { "HOSTS a,b -n 1 sh -c echo~$GROUP_RANK : -n 1 sh -c echo~$GROUP_RANK", "0|1" },
    { "HOSTS a,b -n 1 sh -c echo~$GROUP_RANK : -n 3 sh -c echo~$GROUP_RANK", "0|0|1|1" },
    { "HOSTS a,b --map-by ppr:2:node sh -c echo~$RANK$GROUP_RANK", "00|10|21|31" },
    { "-n 2 --tag-output echo -n~x", "[0] -n x|[1] -n x" },
  } do
    it("runs " .. case[1], function()
      assert.equal(case[2], helper.expect(mpirun(case[1]), 0).lines)
    end)
  end

  -- stylua: ignore
  for _, case in ipairs {
    { "-n 1 --timeout 0.1 sleep 9", 124, "time limit" },
    { "-n 1 --report-bindings --bind-to hwthread true", 0, "rank 0: host" },
    { "-H a:1 -n 2 true", 2, "--oversubscribe allows that" },
    { "-n 1 true : -n 1", 2, "each side of a ':' needs a program" },
    { "--mca a", 2, "'--mca' needs two values" },
    { "-wdir /nowhere true", 2, "-wdir /nowhere: ENOENT" },
    { "-wdir /usr true : -wdir /tmp true", 2, "give it only once" },
    { "--rank-by core true", 2, "unknown option '--rank-by'" },
  } do
    it("answers " .. case[1], function()
      helper.expect(mpirun(case[1], "mpiexec"), case[2], case[3])
    end)
  end
end)

describe("a mapping", function()
  local CORES = { { 0, 4 }, { 1, 5 }, { 2, 6 }, { 3, 7 } }
  local SOCKETS = { { 0, 1, 4, 5 }, { 2, 3, 6, 7 } }

  -- stylua: ignore
  for _, case in ipairs {
    { "socket", CORES, SOCKETS, "0,4 2,6 1,5" },
    { "socket", SOCKETS, SOCKETS, "0,1,4,5 2,3,6,7 0,1,4,5" },
    { "core", SOCKETS, CORES, "0,1,4,5 0,1,4,5 2,3,6,7" },
    { "ppr:2:socket", CORES, SOCKETS, "0,4 1,5 2,6" },
    { "node:PE=2", CORES, nil, "0,1,4,5 2,3,6,7 0,1,4,5" },
  } do
    it(("by %s gives %s"):format(case[1], case[4]), function()
      local cpus = affinity.map(plans.options({ map_by = case[1] }).map_by, 3, case[2], case[3])
      for i, own in ipairs(cpus) do
        cpus[i] = table.concat(own, ",")
      end
      assert.equal(case[4], table.concat(cpus, " "))
    end)
  end

  it("with more ranks than cores has them yield, unless the user has said otherwise", function()
    local function yields(count, variables)
      local program = { arguments = { "a" }, title = "a", is_command = true }
      local case = {
        options = { nproc = count },
        program = program,
        hosts = { [""] = { variables = variables } },
      }
      return plans.make(case).variables.OMPI_MCA_mpi_yield_when_idle
    end
    assert.same(
      { nil, 1, "0" },
      { yields(2), yields(3), yields(3, { OMPI_MCA_mpi_yield_when_idle = "0" }) }
    )
  end)

  it("is put into PMI-1's words", function()
    assert.equal("(vector,(0,2,2))", mpi.process_mapping { 0, 0, 1, 1 })
    assert.equal("(vector,(0,1,3),(1,1,1))", mpi.process_mapping { 0, 0, 0, 1 })
    assert.equal("(vector,(0,2,1))", mpi.process_mapping { 0, 1, 0, 1 })
    assert.equal("(vector,(0,2,1),(0,2,1),(0,1,1))", mpi.process_mapping { 0, 1, 0, 1, 0 })
  end)
end)
