-- What Slurm's variables say about an allocation, and about a step.
local detect = require "distrun.rendezvous.detect_launcher"
local environment = require "distrun.util.environment"
local host_list = require "distrun.util.host_list"
local lazy = require "distrun.util.lazy"

local failure = lazy "distrun.util.failure"
local native = lazy "distrun.native"

local number = environment.number

local slurm = {}

-- The ports of steps lie below those that the kernel hands out by itself.
local FIRST_PORT, PORTS = 20011, 9473

---@param variable string
---@return distrun.Host[]
local function read_hosts(variable)
  local list, err = host_list.parse(os.getenv(variable) or "")
  return list or failure.raise("error", "%s: %s", variable, err) --[[@as any]]
end

---The nodes of all components of a heterogeneous job.
---@param count integer
---@return distrun.Host[]
local function read_components(count)
  local hosts, is_listed = {}, {}
  for component = 0, count - 1 do
    for _, host in ipairs(read_hosts("SLURM_JOB_NODELIST_HET_GROUP_" .. component)) do
      if not is_listed[host.name] then
        hosts[#hosts + 1], is_listed[host.name] = { name = host.name, component = component }, true
      end
    end
  end
  return hosts
end

---The nodes on which srun is to start a job; nil if the job stays here.
---@return distrun.Host[]?
function slurm.allocation()
  if detect.slurm_step() then
    return nil
  elseif (number "SLURM_HET_SIZE" or 1) > 1 and os.getenv "SLURM_JOB_NODELIST_HET_GROUP_0" then
    return read_components(number "SLURM_HET_SIZE" --[[@as integer]])
  elseif not os.getenv "SLURM_JOB_NODELIST" then
    return nil
  end
  local hosts = read_hosts "SLURM_JOB_NODELIST"
  -- The shell of salloc may be on a login node, so even a single node may need srun.
  local is_here = os.getenv "SLURMD_NODENAME" or hosts[1].name == native.hostname():match "^[^.]*"
  if #hosts == 1 and is_here then
    return nil
  end
  return hosts
end

---Where a step meets: on its first node, at a port that follows from its ids.
---@return string host
---@return integer port
---@return string id
function slurm.step_endpoint()
  local job, step = number "SLURM_JOB_ID" or 0, number "SLURM_STEP_ID" or 0
  local host = os.getenv "MASTER_ADDR"
    or os.getenv "SLURM_STEP_NODELIST" and read_hosts("SLURM_STEP_NODELIST")[1].name
  return host or "127.0.0.1",
    number "MASTER_PORT" or FIRST_PORT + (job * 101 + step) % PORTS,
    job .. "." .. step
end

---Makes each task of a step one node of a job.
---@param options distrun.JobOptions
---@return string? err
function slurm.add_node_options(options)
  local tasks = detect.slurm_step()
  if options.standalone or options.hosts or options.nnodes and options.nnodes ~= tasks then
    return nil
  elseif tasks ~= (number "SLURM_STEP_NUM_NODES" or tasks) then
    return "--nproc-per-node needs one task on each node; give srun --ntasks-per-node=1"
  end
  local host, port, id = slurm.step_endpoint()
  options.nnodes, options.rdzv_id = tasks, options.rdzv_id or id
  if not options.rdzv_endpoint then
    options.node_rank = options.node_rank or number "SLURM_PROCID"
    options.master_addr, options.master_port =
      options.master_addr or host, options.master_port or port
  end
  return nil
end

return slurm
