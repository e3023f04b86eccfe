-- Recognising who has started this process, from its variables.
local lazy = require "distrun.util.lazy"

local environment = lazy "distrun.util.environment"
local slurm = lazy "distrun.rendezvous.slurm"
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

-- Between them, these tell one launch from another.
local MARKS = { "TORCHELASTIC_RUN_ID", "MASTER_PORT", "PMIX_NAMESPACE", "PMI_FD", "SLURM_STEP_ID" }

---@param name string
---@return integer?
local function number(name)
  local value = os.getenv(name)
  return value and environment.number(name)
end

---What a rank puts in DISTRUN_INSIDE_JOB, so that a distrun which it starts is a new job.
---@return string
function detect.mark()
  local values = {}
  for i, name in ipairs(MARKS) do
    values[i] = os.getenv(name) or ""
  end
  return table.concat(values, "/")
end

---@return boolean
local function is_inside_job()
  local mark = os.getenv "DISTRUN_INSIDE_JOB"
  return mark ~= nil and (mark == os.getenv "TORCHELASTIC_RUN_ID" or mark == detect.mark())
end

---A batch shell has SLURM_NTASKS too, but is one process; only a step has a count of its own.
---@return integer? tasks
function detect.slurm_step()
  return (number "SLURM_STEP_ID" or math.huge) < 0xfffffff0 and number "SLURM_STEP_NUM_TASKS" or nil
end

---@param name string
---@param rank string the variables that hold these
---@param world_size string
---@param local_rank string
---@param local_world_size string
---@return distrun.Launcher?
local function read(name, rank, world_size, local_rank, local_world_size)
  local found = { name = name, rank = number(rank), world_size = number(world_size) }
  found.local_rank, found.local_world_size = number(local_rank), number(local_world_size)
  return found.rank and found.world_size and found or nil
end

---@return boolean
local function has_pmi()
  local descriptor = number "PMI_FD"
  return descriptor ~= nil and (uv.fs_fstat(descriptor) or {}).type == "socket"
end

---The innermost launcher, since the outer ones' variables stay visible.
---@return distrun.Launcher?
function detect.launcher()
  if is_inside_job() then
    return nil
  end
  local by_hand = os.getenv "MASTER_ADDR"
    and read("env", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
  if by_hand then
    by_hand.name = os.getenv "TORCHELASTIC_RUN_ID" and "torchrun" or "env"
    by_hand.node_rank, by_hand.node_count = number "GROUP_RANK", number "GROUP_WORLD_SIZE"
  end
  local step = (detect.slurm_step() or 0) > 1 and slurm.launcher()
  local ompi = "OMPI_COMM_WORLD_"
  return by_hand and (by_hand.name == "torchrun" or by_hand.local_rank) and by_hand
    or read("openmpi", ompi .. "RANK", ompi .. "SIZE", ompi .. "LOCAL_RANK", ompi .. "LOCAL_SIZE")
    or has_pmi() and read("pmi", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
    or step
    or by_hand
    or nil
end

---Kubeflow's pods have their number and count where ranks would.
---@param values table
local function add_pod(values)
  if
    values.nproc_per_node
    and not values.nnodes
    and not values.standalone
    and os.getenv "MASTER_ADDR"
  then
    values.nnodes = os.getenv "WORLD_SIZE"
  end
  for name, variable in
    next,
    values.nnodes and {
      node_rank = "RANK",
      master_addr = "MASTER_ADDR",
      master_port = "MASTER_PORT",
    } or {}
  do
    values[name] = values[name] or os.getenv(variable)
  end
end

---Adds what PET_ variables or a Slurm step say about this node, unless the options say it.
---@param options distrun.JobOptions
---@return string? refusal
function detect.add_node_options(options)
  if os.getenv "TORCHELASTIC_RUN_ID" or is_inside_job() then
    return nil -- they were meant for whoever has started us
  end
  if
    os.getenv "PET_NNODES"
    or os.getenv "PET_NPROC_PER_NODE"
    or options.nnodes
    or options.nproc_per_node
  then
    local schema, values = require "distrun.plan.options", {}
    for _, option in ipairs(schema.SCHEMA) do
      local value = option.is_torchruns
          and (os.getenv("PET_" .. option.name:upper()) or ""):match ".+"
        or nil
      if value and not option.value then
        value = value ~= "0"
      end
      values[option.name] = value
    end
    add_pod(values)
    local given, refusal = schema.parse(values, function(option)
      return "PET_" .. option.name:upper()
    end)
    for name, value in next, given or {} do
      local is_settled = options[name] ~= nil or name == "nproc_per_node" and options.nproc
      options[name] = not is_settled and value or options[name]
    end
    if refusal then
      return refusal
    end
  end
  if options.nproc_per_node and (detect.slurm_step() or 0) > 1 then
    return slurm.add_node_options(options)
  end
  return nil
end

return detect
