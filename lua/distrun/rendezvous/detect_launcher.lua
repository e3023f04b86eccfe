-- Recognising, from its variables, which launcher has started this process.
local lazy = require "distrun.util.lazy"

local environment = lazy "distrun.util.environment"
local uv = lazy "luv"

local detect = {}

---@class distrun.Launcher
---@field name string
---@field rank integer
---@field world_size integer
---@field local_rank? integer
---@field local_world_size? integer
---@field node_rank? integer
---@field node_count? integer

-- Together, these variables tell one launch from another.
local LAUNCH_VARIABLES =
  { "TORCHELASTIC_RUN_ID", "MASTER_PORT", "PMIX_NAMESPACE", "PMI_FD", "SLURM_STEP_ID" }
-- Slurm numbers its batch, extern and interactive steps from here.
local FIRST_SPECIAL_STEP = 0xfffffff0

---@param name string
---@return integer?
local function number(name)
  return os.getenv(name) and environment.number(name) or nil
end

---A rank puts this in DISTRUN_INSIDE_JOB, so that a distrun which it starts is a new job.
---@return string
function detect.launch_id()
  local values = {}
  for i, name in ipairs(LAUNCH_VARIABLES) do
    values[i] = os.getenv(name) or ""
  end
  return table.concat(values, "/")
end

---Whether the launcher's variables were meant for a rank that has started this process.
---@return boolean
local function is_inside_job()
  local id = os.getenv "DISTRUN_INSIDE_JOB"
  return id ~= nil and (id == os.getenv "TORCHELASTIC_RUN_ID" or id == detect.launch_id())
end

---Whether this distrun is started once on each node, so that node_options.lua may add to its options.
---@param options distrun.JobOptions
---@return boolean
function detect.is_node_launch(options)
  if os.getenv "TORCHELASTIC_RUN_ID" or is_inside_job() then
    return false -- The variables were meant for whoever has started us.
  end
  local per_node = options.nproc_per_node or os.getenv "PET_NPROC_PER_NODE"
  return (per_node or options.nnodes or os.getenv "PET_NNODES") ~= nil
end

---The number of tasks of this Slurm step. A batch shell has SLURM_NTASKS too, but is one process.
---@return integer? tasks
function detect.slurm_step()
  local step = number "SLURM_STEP_ID"
  return step and step < FIRST_SPECIAL_STEP and number "SLURM_STEP_NUM_TASKS" or nil
end

---@param name string
---@param rank string the variable that holds it, as for the next three
---@param world_size string
---@param local_rank string
---@param local_world_size string
---@return distrun.Launcher?
local function read(name, rank, world_size, local_rank, local_world_size)
  local found = { name = name, rank = number(rank), world_size = number(world_size) }
  found.local_rank, found.local_world_size = number(local_rank), number(local_world_size)
  return found.rank and found.world_size and found or nil
end

---torchrun, or a user or a scheduler that sets the same variables.
---@return distrun.Launcher?
local function read_torch_variables()
  local name = os.getenv "TORCHELASTIC_RUN_ID" and "torchrun" or "env"
  local found = read(name, "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
  if not found or not os.getenv "MASTER_ADDR" then
    return nil
  end
  found.node_rank, found.node_count = number "GROUP_RANK", number "GROUP_WORLD_SIZE"
  return found
end

---@return distrun.Launcher?
local function read_openmpi()
  local prefix = "OMPI_COMM_WORLD_"
  return read(
    "openmpi",
    prefix .. "RANK",
    prefix .. "SIZE",
    prefix .. "LOCAL_RANK",
    prefix .. "LOCAL_SIZE"
  )
end

---@return distrun.Launcher?
local function read_pmi()
  local descriptor = number "PMI_FD"
  if not descriptor or (uv.fs_fstat(descriptor) or {}).type ~= "socket" then
    return nil
  end
  return read("pmi", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
end

---@param node integer
---@return integer? count from a list like "2(x3),1"
local function slurm_tasks_on(node)
  for count, times in (os.getenv "SLURM_STEP_TASKS_PER_NODE" or ""):gmatch "(%d+)%(?x?(%d*)" do
    node = node - (tonumber(times) or 1)
    if node < 0 then
      return tonumber(count) --[[@as integer]]
    end
  end
  return nil
end

---@return distrun.Launcher?
local function read_slurm()
  local tasks, rank, node = detect.slurm_step(), number "SLURM_PROCID", number "SLURM_NODEID"
  if not rank or (tasks or 0) <= 1 then
    return nil
  end
  return {
    name = "slurm",
    rank = rank,
    world_size = tasks,
    local_rank = number "SLURM_LOCALID",
    local_world_size = node and slurm_tasks_on(node),
    node_rank = node,
    node_count = number "SLURM_STEP_NUM_NODES",
  }
end

---The innermost launcher. The variables of outer ones stay visible, so the order of the tests matters.
---@return distrun.Launcher?
function detect.launcher()
  if is_inside_job() then
    return nil
  end
  local torch = read_torch_variables()
  if torch and (torch.name == "torchrun" or torch.local_rank) then
    return torch
  end
  return read_openmpi() or read_pmi() or read_slurm() or torch
end

return detect
