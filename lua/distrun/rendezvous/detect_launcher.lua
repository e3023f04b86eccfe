-- Recognising, from its variables, which launcher has started this process.
local lazy = require "distrun.util.lazy"

local environment = lazy "distrun.util.environment"
local file = lazy "distrun.util.file"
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
---@param is_for_all_ranks? boolean leave out what may differ between the ranks of the launch
---@return string
function detect.launch_id(is_for_all_ranks)
  local values = {}
  for i, name in ipairs(LAUNCH_VARIABLES) do
    values[i] = not (is_for_all_ranks and name == "PMI_FD") and os.getenv(name) or ""
  end
  return table.concat(values, "/")
end

---Whether the launcher's variables were meant for a rank that has started this process.
---@return boolean
local function is_inside_job()
  local id = os.getenv "DISTRUN_INSIDE_JOB"
  return id ~= nil and (id == os.getenv "TORCHELASTIC_RUN_ID" or id == detect.launch_id())
end

---Whether the user has typed our command into the shell of `srun --pty`. An srun that is typed there
---passes SLURM_PTY_PORT on to its own tasks, but gives them no terminal.
---@return boolean
function detect.is_in_slurm_shell()
  if not os.getenv "SLURM_PTY_PORT" then
    return false
  end
  local terminal = io.open "/dev/tty"
  if terminal then
    terminal:close()
  end
  -- With `srun --pty distrun`, we lead the terminal's session ourselves, and all tasks run distrun.
  local stat = file.read_text "/proc/self/stat" or ""
  local pid, session = stat:match "^(%d+) .*%) %S+ %d+ %d+ (%d+)"
  return terminal ~= nil and pid ~= session
end

---Whether a rank has started this process, so that torchrun's variables were meant for its launcher.
---@return boolean
function detect.is_nested()
  return os.getenv "TORCHELASTIC_RUN_ID" ~= nil or is_inside_job()
end

---Whether this distrun is started once on each node, so that node_options.lua may add to its options.
---@param options distrun.JobOptions
---@return boolean
function detect.is_node_launch(options)
  if detect.is_nested() then
    return false
  end
  local per_node = options.nproc_per_node or os.getenv "PET_NPROC_PER_NODE"
  return (per_node or options.nnodes or os.getenv "PET_NNODES") ~= nil
end

---The number of tasks of this Slurm step. A batch shell has SLURM_NTASKS too, but is one process. So is
---the shell of `srun --pty bash`, whose step's other tasks have no terminal and end at once.
---@return integer? tasks
function detect.slurm_step()
  local step = number "SLURM_STEP_ID"
  if not step or step >= FIRST_SPECIAL_STEP or detect.is_in_slurm_shell() then
    return nil
  end
  return number "SLURM_STEP_NUM_TASKS"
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

-- The variables in which other launchers give a process its rank, and the number of ranks.
local UNKNOWN_LAUNCHERS = {
  { "PMI_RANK", "PMI_SIZE" },
  { "PMI_ID" },
  { "PMIX_RANK" },
  { "PALS_RANKID" },
  { "ALPS_APP_PE" },
  { "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE" },
  { "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE" },
  { "FLUX_TASK_RANK", "FLUX_JOB_SIZE" },
  { "MP_CHILD", "MP_PROCS" },
}

---@return boolean
function detect.is_process_of_unknown_launcher()
  for _, names in ipairs(UNKNOWN_LAUNCHERS) do
    if os.getenv(names[1]) then
      return true
    end
  end
  return false
end

---A sign that this is one of several processes of a launcher that we cannot join. Without a count, only
---a rank above 0 shows that there are several.
---@return string? variable like "PALS_RANKID=3"
function detect.unknown_launcher()
  for _, names in ipairs(UNKNOWN_LAUNCHERS) do
    local rank = number(names[1])
    local size = rank and names[2] and number(names[2])
    if
      rank
      and (size or rank + 1) > 1
      and not is_inside_job()
      and not os.getenv "TORCHELASTIC_RUN_ID"
    then
      return names[1] .. "=" .. rank
    end
  end
  return nil
end

return detect
