-- What Slurm's variables say about an allocation, and about a step.
local detect = require "distrun.rendezvous.detect"
local environment = require "distrun.util.environment"
local host_list = require "distrun.util.host_list"
local lazy = require "distrun.util.lazy"

local deadlines = lazy "distrun.net.deadline"
local native = lazy "distrun.native"

local number = environment.number

local slurm = {}

-- Below the ports that the kernel hands out.
local FIRST_PORT, PORTS = 20011, 9473

---@param variable string
---@return distrun.Host[]
local function read_hosts(variable)
  local list, refusal = host_list.parse(os.getenv(variable) or "")
  return list or deadlines.fail("error", "%s: %s", variable, refusal) --[[@as any]]
end

---The nodes on which srun is to start a job; nil if the job stays here.
---@param options distrun.JobOptions
---@return distrun.Host[]?
function slurm.allocation(options)
  local stays = options.launcher == "none"
    or options.standalone
    or options.nnodes
    or detect.slurm_step()
  if
    stays
    or not os.getenv "SLURM_JOB_ID"
    or os.getenv "DISTRUN_INSIDE_JOB"
    or os.getenv "TORCHELASTIC_RUN_ID"
  then
    return nil
  end
  local list = read_hosts "SLURM_JOB_NODELIST"
  -- The shell of salloc may be on a login node.
  return (
    list[2]
    or not os.getenv "SLURMD_NODENAME" and list[1].name ~= native.hostname():match "^[^.]*"
  )
      and list
    or nil
end

---@param node integer
---@return integer? count from a list like "2(x3),1"
local function tasks_on(node)
  for count, times in (os.getenv "SLURM_STEP_TASKS_PER_NODE" or ""):gmatch "(%d+)%(?x?(%d*)" do
    node = node - (tonumber(times) or 1)
    if node < 0 then
      return tonumber(count) --[[@as integer]]
    end
  end
  return nil
end

---@return distrun.Launcher?
function slurm.launcher()
  local node = number "SLURM_NODEID"
  return number "SLURM_PROCID"
    and {
      name = "slurm",
      rank = number "SLURM_PROCID",
      world_size = detect.slurm_step(),
      local_rank = number "SLURM_LOCALID",
      local_world_size = node and tasks_on(node),
      node_rank = node,
      node_count = number "SLURM_STEP_NUM_NODES",
    }
end

---Where a step meets: on its first node, at a port that follows from its ids.
---@return string host
---@return integer port
---@return string id
function slurm.venue()
  local job, step = number "SLURM_JOB_ID" or 0, number "SLURM_STEP_ID" or 0
  local host = os.getenv "MASTER_ADDR"
    or os.getenv "SLURM_STEP_NODELIST" and read_hosts("SLURM_STEP_NODELIST")[1].name
  return host or "127.0.0.1",
    number "MASTER_PORT" or FIRST_PORT + (job * 101 + step) % PORTS,
    job .. "." .. step
end

---Makes each task of a step one node of a job.
---@param options distrun.JobOptions
---@return string? refusal
function slurm.add_node_options(options)
  local tasks = detect.slurm_step()
  if options.standalone or options.hosts or options.nnodes and options.nnodes ~= tasks then
    return nil
  elseif tasks ~= (number "SLURM_STEP_NUM_NODES" or tasks) then
    return "--nproc-per-node needs one task on each node; give srun --ntasks-per-node=1"
  end
  local host, port, id = slurm.venue()
  options.nnodes, options.rdzv_id = tasks, options.rdzv_id or id
  if not options.rdzv_endpoint then
    options.node_rank = options.node_rank or number "SLURM_PROCID"
    options.master_addr, options.master_port =
      options.master_addr or host, options.master_port or port
  end
  return nil
end

return slurm
