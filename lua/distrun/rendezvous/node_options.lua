-- The options that the environment gives a distrun which is one node of a job: torchrun's PET_
-- variables, those of Kubeflow's pods, and those of a Slurm step.
local detect = require "distrun.rendezvous.detect_launcher"
local job_options = require "distrun.plan.options"
local lazy = require "distrun.util.lazy"

local slurm = lazy "distrun.rendezvous.slurm_variables"

local node_options = {}

---@param option distrun.Option
---@return string
local function variable_of(option)
  return "PET_" .. option.name:upper()
end

---@return table values by the names of the options
local function read_pet_variables()
  local values = {}
  for _, option in ipairs(job_options.SCHEMA) do
    local text = option.has_pet_variable and os.getenv(variable_of(option)) or ""
    if text ~= "" and option.value then
      values[option.name] = text
    elseif text ~= "" then
      values[option.name] = text ~= "0"
    end
  end
  return values
end

---Kubeflow gives each pod its number and the number of pods, in the variables that ranks would use.
---@param values table
local function add_pod_variables(values)
  if values.nproc_per_node and not values.standalone and os.getenv "MASTER_ADDR" then
    values.nnodes = values.nnodes or os.getenv "WORLD_SIZE"
  end
  if values.nnodes then
    values.node_rank = values.node_rank or os.getenv "RANK"
    values.master_addr = values.master_addr or os.getenv "MASTER_ADDR"
    values.master_port = values.master_port or os.getenv "MASTER_PORT"
  end
end

---Adds to the options, and changes none that the command line has given.
---@param options distrun.JobOptions
---@return string? err
function node_options.add(options)
  local values = read_pet_variables()
  add_pod_variables(values)
  local given, err = job_options.parse(values, variable_of)
  if not given then
    return err
  end
  if options.nproc then
    given.nproc_per_node = nil
  end
  for name, value in next, given do
    if options[name] == nil then
      options[name] = value
    end
  end
  if options.nproc_per_node and (detect.slurm_step() or 0) > 1 then
    return slurm.add_node_options(options)
  end
  return nil
end

return node_options
