-- From options to a plan: plain data that says what runs where.
local backend = require "distrun.backend"
local device = require "distrun.device"
local native = require "distrun.native"
local runtime = require "distrun.runtime"

local plan = {}

---@class distrun.Program
---@field arguments string[] a command; or for Lua ranks, what process lists show
---@field title string what `distrun ps` shows
---@field is_command? boolean
---@field is_console? boolean its ranks wait for entries, so the input is not theirs
---@field is_lone? boolean a script that runs as it would without a supervisor, and may spawn

---@class distrun.RankPlan
---@field rank integer
---@field local_rank integer
---@field node_rank integer
---@field host string
---@field device string like "cuda:1" or "cpu"
---@field variables table<string, any> what this rank alone gets
---@field cpus? integer[]
---@field shown boolean
---@field log? string

---@class distrun.Plan
---@field program distrun.Program
---@field options distrun.JobOptions
---@field role string
---@field attempt integer
---@field id string
---@field started number when its first attempt did
---@field deadline? number
---@field time_limit number the seconds that led to it
---@field device string the type
---@field backend string
---@field shares_devices boolean
---@field cores integer
---@field ranks distrun.RankPlan[]
---@field variables table<string, string|number|false> what all ranks get

-- NCCL refuses two ranks of a host on one GPU. So each poses as a host, and they talk over loopback.
local SHARING =
  { NCCL_SOCKET_IFNAME = "lo", NCCL_IB_DISABLE = 1, NCCL_NVLS_ENABLE = 0, NCCL_RAS_ENABLE = 0 }

---@param options distrun.JobOptions
---@param accelerators distrun.DeviceInfo[] none in a CPU job
---@param cores integer
---@return integer? count
---@return string? refusal
local function count_ranks(options, accelerators, cores)
  local automatic = math.min(accelerators[1] and #accelerators or cores, native.node_rank_limit)
  local total = options.nproc == "auto" and automatic or options.nproc
  local per_node = options.nproc_per_node == "auto" and automatic or options.nproc_per_node
  if total and per_node and total ~= per_node then
    return nil, ("%d ranks do not fit one node of %d ranks"):format(total, per_node)
  end
  local count = total or per_node or 1 ---@cast count integer
  if accelerators[1] and count > #accelerators and not options.share_devices then
    local refusal = "%d ranks need a device each, but only %d %s device%s visible; "
      .. "--share-devices lets them share, and --device cpu runs them on the CPU"
    local plural = #accelerators == 1 and " is" or "s are"
    return nil, refusal:format(count, #accelerators, accelerators[1].type, plural)
  end
  for rank in pairs(options.show or {}) do
    if rank >= count then
      return nil, ("cannot show rank %d: the last rank is %d"):format(rank, count - 1)
    end
  end
  for _, fault in ipairs(options.inject or {}) do
    if fault.rank >= count then
      return nil,
        ("cannot inject a fault in rank %d: the last rank is %d"):format(fault.rank, count - 1)
    end
  end
  return count
end

---torchrun's variables, but for those that differ between ranks.
---@param made distrun.Plan
---@param port integer
---@return table<string, string|number|false>
local function shared_variables(made, port)
  local size, id = #made.ranks, made.id
  local variables = {
    WORLD_SIZE = size,
    LOCAL_WORLD_SIZE = size,
    ROLE_WORLD_SIZE = size,
    GROUP_WORLD_SIZE = 1,
    ROLE_NAME = made.role,
    MASTER_ADDR = made.options.master_addr or "127.0.0.1",
    MASTER_PORT = port,
    TORCHELASTIC_RUN_ID = id,
    TORCHELASTIC_RESTART_COUNT = made.attempt,
    TORCHELASTIC_MAX_RESTARTS = made.options.max_restarts or 0,
    TORCHELASTIC_USE_AGENT_STORE = "False",
    TORCH_NCCL_ASYNC_ERROR_HANDLING = os.getenv "TORCH_NCCL_ASYNC_ERROR_HANDLING" or 1,
    OMP_NUM_THREADS = os.getenv "OMP_NUM_THREADS" or size > 1 and 1,
    -- Tells a distrun inside a Lua rank that these variables are not meant for it.
    DISTRUN_INSIDE_JOB = not made.program.is_command and id,
  }
  for name, value in next, made.shares_devices and SHARING or {} do
    variables[name] = value
  end
  for name, value in next, made.options.env or {} do
    variables[name] = value
  end
  return variables
end

---@param options distrun.JobOptions
---@param count integer
---@param accelerators distrun.DeviceInfo[]
---@return integer[][] cpus by local rank + 1; nil for a rank that is not bound
local function bind_ranks(options, count, accelerators)
  local how = options.bind or "auto"
  if how == "none" or how == "auto" and not accelerators[1] then
    return {}
  end
  local binding = require "distrun.launch.binding"
  if how ~= "auto" then
    return binding.assign(how, count, native.allowed_cpus())
  end
  local cpus = {}
  for rank = 0, count - 1 do
    cpus[rank + 1] = binding.near(accelerators[rank % #accelerators + 1].pci, native.allowed_cpus())
  end
  return cpus
end

---All that does not depend on the ranks.
---@param options distrun.JobOptions
---@param program distrun.Program
---@param previous? distrun.Plan
---@return distrun.Plan
local function begin(options, program, previous)
  local started = previous and previous.started or native.now()
  local limit = (options.time_limit or 0) > 0 and options.time_limit or math.huge
  local deadline = started + limit
  if runtime.deadline and runtime.deadline < deadline then -- that of the script that spawns
    deadline, limit = runtime.deadline, assert(runtime.time_limit)
  end
  -- A spawn shares the restarts that the command line gives its script.
  local first_attempt = options.max_restarts == runtime.options.max_restarts and runtime.attempt
    or 0
  return {
    program = program,
    options = options,
    id = previous and previous.id or native.random_id(),
    role = "main",
    attempt = previous and previous.attempt + 1 or first_attempt,
    started = started,
    deadline = deadline < math.huge and deadline or nil,
    time_limit = limit,
    device = "cpu",
    backend = "shm",
    shares_devices = false,
    cores = native.usable_cores(),
    ranks = {},
    variables = {},
  }
end

---@param made distrun.Plan
---@return distrun.RankPlan
local function add_rank(made)
  local rank, folder = #made.ranks, made.options.log_dir
  made.ranks[rank + 1] = {
    rank = rank,
    local_rank = rank,
    node_rank = 0,
    host = native.hostname(),
    device = made.device,
    variables = {},
    shown = true,
    log = folder and ("%s/%s/attempt-%d/rank-%d.log"):format(folder, made.role, made.attempt, rank),
  }
  return made.ranks[rank + 1]
end

---@param options distrun.JobOptions
---@param program distrun.Program
---@param previous? distrun.Plan the attempt before this one
---@return distrun.Plan? plan
---@return string? refusal
function plan.make(options, program, previous)
  local made = begin(options, program, previous)
  if program.is_lone then -- it sees to its own device and variables
    add_rank(made)
    return made
  elseif program.is_command and (options.inject or options.trace) then
    return nil,
      ("--%s needs a Lua script, whose collectives we see"):format(
        options.inject and "inject" or "trace"
      )
  end
  local kind, refusal = backend.choose_device(options)
  if not kind then
    return nil, refusal
  end
  local accelerators = kind == "cpu" and {} or device.discover(kind, options.env)
  local count, miscount = count_ranks(options, accelerators, made.cores)
  if not count then
    return nil, miscount
  end
  local port, reason = native.probe_port(options.master_port or 0)
  if not port then
    return nil, ("cannot use port %d: %s"):format(options.master_port or 0, reason)
  end
  made.device, made.backend = kind, backend.name(kind)
  made.shares_devices = kind ~= "cpu" and count > 1 and options.share_devices == true
  local cpus = bind_ranks(options, count, accelerators)
  for rank = 0, count - 1 do
    local added = add_rank(made)
    added.device = kind == "cpu" and kind or kind .. ":" .. rank % #accelerators
    added.cpus, added.shown = cpus[rank + 1], not options.show or options.show[rank] == true
    added.variables = {
      RANK = rank,
      ROLE_RANK = rank,
      LOCAL_RANK = rank,
      GROUP_RANK = 0,
      NCCL_HOSTID = made.shares_devices and made.id .. "-" .. rank or nil,
    }
  end
  made.variables = shared_variables(made, port)
  return made
end

return plan
