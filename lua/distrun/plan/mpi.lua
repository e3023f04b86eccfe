-- What the plan of a world says to MPI libraries. The supervisor serves their protocols.
local lazy = require "distrun.util.lazy"

local node_map = lazy "distrun.plan.node_map"

local mpi = {}

-- PMI-1's limit on a value. Without a mapping, MPICH compares the names of the hosts.
local VALUE_LIMIT = 1024

-- These make a rank that waits give up its core. MPICH would otherwise spin through its time slice.
local FOR_YIELDING = {
  OMPI_MCA_mpi_yield_when_idle = 1,
  MPIR_CVAR_CH4_PROGRESS_THROTTLE = 1,
  MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT = 16,
}

---Planning looks at these variables of each node, since the user's value wins over our default.
---@type string[]
mpi.INHERITED = {}
for name in next, FOR_YIELDING do
  table.insert(mpi.INHERITED, name)
end

---Whether the ranks are offered PMI-1 and PMIx. A program that runs alone is right to be a world of
---one, and may then spawn processes by itself. But mpirun always makes a world.
---@param plan distrun.Plan
---@return boolean
function mpi.is_offered(plan)
  local is_possible = (#plan.ranks > 1 or plan.options.is_named_mpirun == true)
    and not plan.mode.has_external_ranks
  return is_possible
    and plan.options.pmi ~= "none"
    and (plan.program.is_command or plan.options.backend == "mpi")
end

---@param plan distrun.Plan
---@param inherited table<string, string> this node's variables
---@return table<string, string|number>
function mpi.variables_of_node(plan, inherited)
  local variables = {
    PMI_SIZE = #plan.ranks,
    MPI_LOCALNRANKS = #plan.own_ranks,
    MPIR_CVAR_PMI_VERSION = 1, -- MPICH refuses to choose between the two protocols itself.
    OMPI_MCA_schizo = "ompi", -- Open MPI 4 would otherwise not look for PMIx, and run alone.
  }
  if #plan.own_ranks > plan.cores then -- A rank that spins keeps the core from the one that it awaits.
    for name, value in next, FOR_YIELDING do
      variables[name] = inherited[name] or value
    end
  end
  if plan.options.is_named_mpirun then -- Wrapper scripts read these.
    variables.OMPI_COMM_WORLD_SIZE, variables.OMPI_COMM_WORLD_LOCAL_SIZE =
      #plan.ranks, #plan.own_ranks
  end
  return variables
end

---@param plan distrun.Plan
---@param rank distrun.RankPlan
---@return table<string, string|number>
function mpi.variables_of_rank(plan, rank)
  local variables =
    { PMI_RANK = rank.rank, PMIX_RANK = rank.rank, MPI_LOCALRANKID = rank.local_rank }
  if plan.options.is_named_mpirun then
    variables.OMPI_COMM_WORLD_RANK = rank.rank
    variables.OMPI_COMM_WORLD_LOCAL_RANK, variables.OMPI_COMM_WORLD_NODE_RANK =
      rank.local_rank, rank.local_rank
  end
  return variables
end

---Says which rank is on which node, like "(vector,(0,2,4))" for 4 ranks on each of 2 nodes from node 0.
---A library starts the list again when it runs out.
---@param node_of_rank integer[]
---@return string?
function mpi.process_mapping(node_of_rank)
  local ranges, blocks = node_map.to_ranges(node_of_rank), {}
  for _, range in ipairs(ranges) do
    local block = (",(%d,%d,%d)"):format(range.first_node, range.node_count, range.ranks_per_node)
    blocks[#blocks + 1] = block:rep(#ranges == 1 and 1 or math.min(range.rounds, VALUE_LIMIT))
  end
  local mapping = ("(vector%s)"):format(table.concat(blocks))
  return #mapping < VALUE_LIMIT and mapping or nil
end

return mpi
