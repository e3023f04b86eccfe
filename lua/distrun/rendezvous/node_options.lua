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

---A variable is not even parsed if the command line overrides it.
---@param options distrun.JobOptions
---@return table values by the names of the options
local function read_pet_variables(options)
  local values = {}
  for _, option in ipairs(job_options.SCHEMA) do
    local is_open = option.is_torchruns and options[option.target or option.name] == nil
    local text = is_open and os.getenv(variable_of(option)) or ""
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
---@param options distrun.JobOptions
local function add_pod_variables(values, options)
  local is_pod = os.getenv "PET_NPROC_PER_NODE" and os.getenv "MASTER_ADDR"
  if is_pod and not values.standalone then
    values.nnodes = values.nnodes or os.getenv "WORLD_SIZE"
  end
  if values.nnodes or options.nnodes and os.getenv "PET_NNODES" then
    values.node_rank = values.node_rank or os.getenv "RANK"
    values.master_addr = values.master_addr or os.getenv "MASTER_ADDR"
    values.master_port = values.master_port or os.getenv "MASTER_PORT"
  end
end

---@param options distrun.JobOptions
---@param values table
---@return string? err
local function fill_in(options, values)
  if options.nproc then
    values.nproc_per_node = nil
  end
  if options.nnodes then
    values.nnodes = nil
  end
  local given, err = job_options.parse(values, variable_of)
  for name, value in next, given or {} do
    if options[name] == nil then
      options[name] = value
    end
  end
  return err
end

---Adds what the PET_ variables say, and changes no option that the command line has given.
---@param options distrun.JobOptions
---@return string? err
function node_options.add_pet_variables(options)
  return fill_in(options, read_pet_variables(options))
end

---The same, with what a pod's or a step's variables say about this node.
---@param options distrun.JobOptions
---@return string? err
function node_options.add(options)
  local values = read_pet_variables(options)
  add_pod_variables(values, options)
  local err = fill_in(options, values)
  local is_for_each_node = options.nproc_per_node or options.nnodes and not options.nproc
  if not err and is_for_each_node and (detect.slurm_step() or 0) > 1 then
    return slurm.add_node_options(options)
  end
  return err
end

return node_options
