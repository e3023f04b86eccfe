-- Recognising the launcher that started this process, from its variables.

---@class distrun.Launcher
---@field name string
---@field world_size integer

---@param name string
---@return integer?
local function number(name)
  return tonumber((os.getenv(name) or ""):match "^%d+$") --[[@as integer?]]
end

---@return distrun.Launcher?
return function()
  if
    os.getenv "DISTRUN_INSIDE_JOB"
    and os.getenv "DISTRUN_INSIDE_JOB" == os.getenv "TORCHELASTIC_RUN_ID"
  then
    return nil -- the variables belong to the Lua rank that started us, and this is a new job
  end
  local by_hand = number "RANK" and os.getenv "MASTER_ADDR" and number "WORLD_SIZE"
  -- A batch shell has SLURM_NTASKS too, but is one process; only a step has a count of its own.
  local is_step = (number "SLURM_STEP_ID" or math.huge) < 0xfffffff0
  local candidates = {
    { "torchrun", os.getenv "TORCHELASTIC_RUN_ID" and by_hand },
    { "openmpi", number "OMPI_COMM_WORLD_SIZE" },
    { "pmi", os.getenv "PMI_FD" and number "PMI_SIZE" },
    { "slurm", is_step and number "SLURM_STEP_NUM_TASKS" },
    { "env", by_hand },
  }
  for _, candidate in ipairs(candidates) do
    if candidate[2] then
      return { name = candidate[1], world_size = candidate[2] }
    end
  end
  return nil
end
