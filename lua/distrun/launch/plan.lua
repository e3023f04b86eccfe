-- From options to a plan: plain data that says what runs where.
local backend = require "distrun.backend"
local device = require "distrun.device"
local native = require "distrun.native"

local plan = {}

---@class distrun.Program
---@field arguments string[] a command; or for Lua ranks, what process lists show
---@field is_command? boolean

---@class distrun.RankPlan
---@field rank integer
---@field local_rank integer
---@field node_rank integer
---@field host string
---@field device string
---@field cpus? integer[]
---@field shown boolean
---@field log? string

---@class distrun.Plan
---@field program distrun.Program
---@field options distrun.JobOptions
---@field role string
---@field attempt integer
---@field backend string
---@field cores integer
---@field ranks distrun.RankPlan[]
---@field variables table<string, string|number|false> what all ranks get

---@param options distrun.JobOptions
---@param kind string
---@param cores integer
---@return integer? count
---@return string? refusal
local function count_ranks(options, kind, cores)
  local automatic = math.min(kind == "cpu" and cores or device.count(kind), native.node_rank_limit)
  local total = options.nproc == "auto" and automatic or options.nproc
  local per_node = options.nproc_per_node == "auto" and automatic or options.nproc_per_node
  if total and per_node and total ~= per_node then
    return nil, ("%d ranks do not fit one node of %d ranks"):format(total, per_node)
  end
  local count = total or per_node or 1 ---@cast count integer
  for rank in pairs(options.show or {}) do
    if rank >= count then
      return nil, ("cannot show rank %d: the last rank is %d"):format(rank, count - 1)
    end
  end
  return count
end

---torchrun's variables, but for those that differ between ranks.
---@param made distrun.Plan
---@param port integer
---@return table<string, string|number|false>
local function shared_variables(made, port)
  local size, id = #made.ranks, native.random_id()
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
    TORCHELASTIC_MAX_RESTARTS = 0,
    TORCHELASTIC_USE_AGENT_STORE = "False",
    TORCH_NCCL_ASYNC_ERROR_HANDLING = os.getenv "TORCH_NCCL_ASYNC_ERROR_HANDLING" or 1,
    OMP_NUM_THREADS = os.getenv "OMP_NUM_THREADS" or size > 1 and 1,
    -- Tells a distrun inside a Lua rank that these variables are not meant for it.
    DISTRUN_INSIDE_JOB = not made.program.is_command and id,
  }
  for name, value in next, made.options.env or {} do
    variables[name] = value
  end
  return variables
end

---The variables that differ between ranks.
---@param rank distrun.RankPlan
---@return table<string, integer>
function plan.variables_of(rank)
  return {
    RANK = rank.rank,
    ROLE_RANK = rank.rank,
    LOCAL_RANK = rank.local_rank,
    GROUP_RANK = rank.node_rank,
  }
end

---@param options distrun.JobOptions
---@param program distrun.Program
---@return distrun.Plan? plan
---@return string? refusal
function plan.make(options, program)
  local refusal = backend.refusal(options)
  if refusal then
    return nil, refusal
  end
  local kind, cores = device.resolve(options.device), native.usable_cores()
  local count, miscount = count_ranks(options, kind, cores)
  if not count then
    return nil, miscount
  end
  local port, reason = native.probe_port(options.master_port or 0)
  if not port then
    return nil, ("cannot use port %d: %s"):format(options.master_port or 0, reason)
  end
  local cpus = {}
  if options.bind == "core" or options.bind == "numa" then
    cpus = require("distrun.launch.binding").assign(options.bind, count, native.allowed_cpus())
  end
  local made =
    { program = program, options = options, role = "main", attempt = 0, cores = cores, ranks = {} }
  local logs = options.log_dir
    and ("%s/%s/attempt-%d"):format(options.log_dir, made.role, made.attempt)
  for rank = 0, count - 1 do
    made.ranks[rank + 1] = {
      rank = rank,
      local_rank = rank,
      node_rank = 0,
      host = native.hostname(),
      device = kind,
      cpus = cpus[rank + 1],
      shown = not options.show or options.show[rank] == true,
      log = logs and ("%s/rank-%d.log"):format(logs, rank),
    }
  end
  made.backend = backend.resolve(options)
  made.variables = shared_variables(made, port)
  return made
end

return plan
