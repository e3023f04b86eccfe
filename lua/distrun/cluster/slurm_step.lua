-- The steps with which an owner starts its agents inside a Slurm allocation. Each has one task on each
-- of its nodes, and that task must get all that the job has there.
local environment = require "distrun.util.environment"
local host_list = require "distrun.util.host_list"
local uv = require "luv"

local slurm_step = {}

---@class distrun.SlurmStep
---@field names string[] of its nodes
---@field component? integer of a heterogeneous job
---@field gpus? integer on each node, unless srun gives them all by itself
---@field has_extra_gpus? boolean its one node has more than others of the job
---@field command string[] srun and its options
---@field hidden table<string, string> variables that are kept from srun, but that ranks may want

-- srun takes these variables as requests for each task, or for the whole step. For each, this says
-- whether it is about GPUs.
local REQUESTS = {
  SLURM_CPUS_PER_TASK = false,
  SRUN_CPUS_PER_TASK = false,
  SLURM_NTASKS_PER_CORE = false,
  SLURM_NTASKS_PER_SOCKET = false,
  SLURM_CPUS_PER_GPU = false,
  SLURM_GPU_BIND = false,
  SLURM_TRES_BIND = false,
  SLURM_TRES_PER_TASK = false,
  SLURM_GPUS = true,
  SLURM_GPUS_PER_TASK = true,
  SLURM_GPUS_PER_SOCKET = true,
  SLURM_NTASKS_PER_GPU = true,
  SLURM_NTASKS_PER_TRES = true,
}

---@return table<string, string> variables
---@return boolean is_about_gpus
local function read_requests()
  local variables, is_about_gpus = {}, false
  for name, value in next, uv.os_environ() do
    local counts_gpus = REQUESTS[name:gsub("_HET_GROUP_%d+$", "")]
    if counts_gpus ~= nil then
      variables[name] = value
      is_about_gpus = is_about_gpus or counts_gpus or value:find "gpu" ~= nil
    end
  end
  return variables, is_about_gpus
end

---No variable says how many GPUs a job has on each node, so this asks Slurm's controller.
---@return table<string, integer> counts by the name of the node; empty if there is no answer
local function count_gpus()
  local id = environment.number "SLURM_JOB_ID_HET_GROUP_0" or environment.number "SLURM_JOB_ID" or 0
  local answer, counts = assert(io.popen(("scontrol --details show job %d"):format(id))), {}
  for names, resources in answer:read("*a"):gmatch "%sNodes=(%S+) CPU_IDs=[^\n]- GRES=(%S*)" do
    local count = 0
    for number in resources:gmatch "%f[%w]gpu[^(,]-:(%d+)%(" do -- like gpu:a100:4(IDX:0-3)
      count = count + number
    end
    for _, host in ipairs(count > 0 and host_list.parse(names) or {}) do
      counts[host.name] = count
    end
  end
  answer:close()
  return counts
end

---@param step distrun.SlurmStep
---@return string[]
local function make_command(step)
  local command, count = { "env" }, #step.names
  for name in next, step.hidden do
    command[#command + 1] = "--unset=" .. name
  end
  -- stylua: ignore
  local srun = {
    "srun", "--nodes=" .. count, "--ntasks=" .. count, "--ntasks-per-node=1",
    "--nodelist=" .. table.concat(step.names, ","), "--overlap", "--whole", "--cpu-bind=none",
    "--mpi=none", "--kill-on-bad-exit=0", "--wait=0", "--export=ALL", "--quiet",
  }
  if step.component then
    srun[#srun + 1] = "--het-group=" .. step.component
  end
  if step.gpus then
    table.insert(srun, (step.has_extra_gpus and "--gpus=" or "--gpus-per-node=") .. step.gpus)
    table.insert(srun, "--gpu-bind=none")
  end
  return table.move(srun, 1, #srun, #command + 1, command)
end

---The nodes of a component share a step. But Slurm refuses a step more GPUs on each node than the job
---has on all of them, so a node with more than the others gets a step of its own.
---@param hosts distrun.Host[]
---@return distrun.SlurmStep[]
function slurm_step.plan(hosts)
  local hidden, is_about_gpus = read_requests()
  local gpus, steps, step_of_kind = is_about_gpus and count_gpus() or {}, {}, {}
  local fewest = {}
  for _, host in ipairs(hosts) do
    local component = host.component or 0
    fewest[component] = math.min(fewest[component] or math.huge, gpus[host.name] or 0)
  end
  for _, host in ipairs(hosts) do
    local component = host.component or 0
    local has_extra_gpus = (gpus[host.name] or 0) > fewest[component]
    local kind = has_extra_gpus and host.name or component
    if not step_of_kind[kind] then
      step_of_kind[kind] = {
        names = {},
        component = host.component,
        gpus = gpus[host.name],
        hidden = hidden,
        has_extra_gpus = has_extra_gpus,
      }
      steps[#steps + 1] = step_of_kind[kind]
    end
    table.insert(step_of_kind[kind].names, host.name)
  end
  for _, step in ipairs(steps) do
    step.command = make_command(step)
  end
  return steps
end

return slurm_step
