-- The hosts that a scheduler has given to the batch job or the shell in which distrun is started.
local lazy = require "distrun.util.lazy"

local detect = lazy "distrun.rendezvous.detect_launcher"
local failure = lazy "distrun.util.failure"
local host_list = lazy "distrun.util.host_list"
local net_address = lazy "distrun.net.address"
local slurm = lazy "distrun.rendezvous.slurm_variables"

local allocations = {}

---@class distrun.Allocation
---@field hosts distrun.Host[]
---@field is_slurm boolean

-- The variables that name the host files of PBS, LSF and Grid Engine.
local HOST_FILES = { "PBS_NODEFILE", "LSB_DJOB_HOSTFILE", "PE_HOSTFILE" }

---@return distrun.Allocation?
local function read_host_file()
  for _, variable in ipairs(HOST_FILES) do
    local path = os.getenv(variable)
    -- Each process of the scheduler's own mpiexec has the variable too, but is not to use all hosts.
    if
      path
      and path ~= ""
      and not detect.launcher()
      and not detect.is_process_of_unknown_launcher()
    then
      local hosts, err = host_list.read(path)
      if not hosts then
        failure.raise("error", "%s: %s; --standalone keeps the job on this host", variable, err)
      end
      return #hosts > 1 and { hosts = hosts, is_slurm = false } or nil
    end
  end
  return nil
end

---Ranks that are to meet at loopback must be on one host, as they would be under torchrun.
---@param options distrun.JobOptions
---@param program distrun.Program
---@return boolean
local function meets_at_loopback(options, program)
  local host = options.rdzv_endpoint and net_address.split_endpoint(options.rdzv_endpoint)
    or program.is_command and options.master_addr
  return host and net_address.is_loopback(host) or false
end

---@param options distrun.JobOptions
---@param program distrun.Program
---@return distrun.Allocation? allocation nil if the job stays on this host
function allocations.find(options, program)
  local is_inside_job = os.getenv "DISTRUN_INSIDE_JOB" or os.getenv "TORCHELASTIC_RUN_ID"
  if options.launcher == "none" or options.standalone or options.nnodes or is_inside_job then
    return nil
  elseif meets_at_loopback(options, program) then
    return nil
  elseif not os.getenv "SLURM_JOB_ID" and not os.getenv "SLURM_HET_SIZE" then
    return read_host_file()
  end
  local hosts = slurm.allocation()
  return hosts and { hosts = hosts, is_slurm = true }
end

return allocations
