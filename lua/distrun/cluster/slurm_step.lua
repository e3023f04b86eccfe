-- The srun command with which an owner starts its agents inside a Slurm allocation.
local slurm_step = {}

-- srun takes these from the environment as requests for each task. One task would then get one task's
-- share of its node.
-- stylua: ignore
local PER_TASK_VARIABLES = {
  "SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_GPUS_PER_TASK",
  "SLURM_NTASKS_PER_GPU", "SLURM_NTASKS_PER_TRES", "SLURM_NTASKS_PER_CORE", "SLURM_NTASKS_PER_SOCKET",
  "SLURM_CPUS_PER_GPU", "SLURM_GPU_BIND", "SLURM_TRES_BIND", "SLURM_GPUS",
}

---The start of a command that runs one task on each of these nodes, with all that the job has there.
---@param names string[]
---@param component? integer of a heterogeneous job
---@return string[] command
---@return table<string, string> hidden the variables that it keeps from srun, but which ranks may want
function slurm_step.command(names, component)
  local command, hidden = { "env" }, {}
  for _, name in ipairs(PER_TASK_VARIABLES) do
    hidden[name] = os.getenv(name)
    command[#command + 1] = hidden[name] and "--unset=" .. name
  end
  -- stylua: ignore
  local srun = {
    "srun", "--nodes=" .. #names, "--ntasks=" .. #names, "--ntasks-per-node=1",
    "--nodelist=" .. table.concat(names, ","), "--overlap", "--whole", "--cpu-bind=none",
    "--mpi=none", "--kill-on-bad-exit=0", "--wait=0", "--export=ALL", "--quiet",
    component and "--het-group=" .. component,
  }
  return table.move(srun, 1, #srun, #command + 1, command), hidden
end

return slurm_step
