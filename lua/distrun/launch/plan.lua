-- From options to a plan: plain data that says what runs where.
local backend = require "distrun.backend"
local device = require "distrun.device"
local native = require "distrun.native"
local runtime = require "distrun.runtime"

local plan = {}

---@class distrun.Role
---@field name string
---@field options distrun.JobOptions its own, over the job's
---@field request? distrun.Request what its ranks run, if they are Lua

---@class distrun.Program
---@field arguments string[] a command; or for Lua ranks, what process lists show
---@field title string what `distrun ps` shows
---@field is_command? boolean
---@field roles? distrun.Role[] by default one, called main, that has the job's options
---@field name? string of a world that belongs to one role
---@field is_suite? boolean a lone script that runs tests
---@field is_daemon? boolean
---@field others? distrun.Program[] further worlds of the same job
---@field is_console? boolean its ranks wait for entries, so the input is not theirs
---@field is_lone? boolean a script that runs as it would without a supervisor, and may spawn

---@class distrun.RankPlan
---@field rank integer
---@field local_rank integer
---@field node_rank integer
---@field host string
---@field role distrun.Role
---@field device string like "cuda:1" or "cpu"
---@field variables table<string, any> what this rank alone gets
---@field cpus? integer[]
---@field shown boolean
---@field log? string

---@class distrun.Plan
---@field program distrun.Program
---@field options distrun.JobOptions
---@field roles {name: string, first: integer, count: integer}[]
---@field others distrun.Plan[] the job's further worlds
---@field has_company boolean the job has several worlds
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

local MAIN_ROLE = { name = "main", options = {} }

-- NCCL refuses two ranks of a host on one GPU. So each poses as a host, and they talk over loopback.
local SHARING =
  { NCCL_SOCKET_IFNAME = "lo", NCCL_IB_DISABLE = 1, NCCL_NVLS_ENABLE = 0, NCCL_RAS_ENABLE = 0 }

---@param options distrun.JobOptions
---@param accelerators distrun.DeviceInfo[] none on the CPU
---@param cores integer
---@param taken integer how many of them earlier roles have
---@return integer? count
---@return string? refusal
local function count_ranks(options, accelerators, cores, taken)
  local automatic = math.min(
    accelerators[1] and math.max(#accelerators - taken, 1) or cores,
    native.node_rank_limit
  )
  local total = options.nproc == "auto" and automatic or options.nproc
  local per_node = options.nproc_per_node == "auto" and automatic or options.nproc_per_node
  if total and per_node and total ~= per_node then
    return nil, ("%d ranks do not fit one node of %d ranks"):format(total, per_node)
  end
  local count = total or per_node or 1 ---@cast count integer
  if accelerators[1] and taken + count > #accelerators and not options.share_devices then
    local refusal = "%d ranks need a device each, but only %d %s device%s visible; "
      .. "--share-devices lets them share, and --device cpu runs them on the CPU"
    local plural = #accelerators == 1 and " is" or "s are"
    return nil, refusal:format(taken + count, #accelerators, accelerators[1].type, plural)
  end
  return count
end

---Options that name ranks mean those of the job's first world.
---@param options distrun.JobOptions
---@param count integer
---@return string? refusal
local function check_named_ranks(options, count)
  for rank in pairs(options.show or {}) do
    if rank >= count then
      return ("cannot show rank %d: the last rank is %d"):format(rank, count - 1)
    end
  end
  for _, fault in ipairs(options.inject or {}) do
    if fault.rank >= count then
      return ("cannot inject a fault in rank %d: the last rank is %d"):format(fault.rank, count - 1)
    end
  end
  local limit = native.node_rank_limit
  return count > limit and ("%d ranks are over the limit of %d on one node"):format(count, limit)
    or nil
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
    GROUP_WORLD_SIZE = 1,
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

---@param made distrun.Plan
---@param addresses table<integer, string> of the ranks' accelerators, by rank + 1
local function bind_ranks(made, addresses)
  local how = made.options.bind or "auto"
  if how == "none" or how == "auto" and not next(addresses) then
    return
  end
  local binding, allowed = require "distrun.launch.binding", native.allowed_cpus()
  local assigned = how ~= "auto" and binding.assign(how, #made.ranks, allowed)
  for i, rank in ipairs(made.ranks) do
    rank.cpus = assigned and assigned[i] or addresses[i] and binding.near(addresses[i], allowed)
  end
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
    roles = {},
    others = {},
    has_company = false,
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
---@param role distrun.Role
---@return distrun.RankPlan
local function add_rank(made, role)
  local rank, folder = #made.ranks, made.options.log_dir
  made.ranks[rank + 1] = {
    rank = rank,
    local_rank = rank,
    node_rank = 0,
    host = native.hostname(),
    role = role,
    device = "cpu",
    variables = {},
    shown = true,
    log = folder and ("%s/%s/attempt-%d/rank-%d.log"):format(folder, role.name, made.attempt, rank),
  }
  return made.ranks[rank + 1]
end

---The accelerators go to the ranks that use one, in order.
---@param made distrun.Plan
---@param role distrun.Role
---@param addresses table<integer, string> gains those of its accelerators, by rank + 1
---@return string? refusal
local function add_role(made, role, addresses)
  local options = next(role.options)
      and require("distrun.launch.options").merge(made.options, role.options)
    or made.options
  local kind, refusal = backend.choose_device(options)
  local accelerators, taken = kind and kind ~= "cpu" and device.discover(kind, options.env) or {}, 0
  for _ in next, addresses do
    taken = taken + 1
  end
  local count, miscount = count_ranks(options, accelerators, made.cores, taken)
  if not kind or not count then
    return refusal or miscount
  elseif kind ~= "cpu" then
    made.device, made.backend = kind, backend.name(kind)
    made.shares_devices = taken + count > 1 and options.share_devices == true
  end
  table.insert(made.roles, { name = role.name, first = #made.ranks, count = count })
  for i = 0, count - 1 do
    local added = add_rank(made, role)
    local accelerator = accelerators[1] and accelerators[(taken + i) % #accelerators + 1]
    added.device = accelerator and kind .. ":" .. accelerator.index or kind
    added.shown = not options.show or options.show[added.rank] == true
    addresses[added.rank + 1] = accelerator and accelerator.pci
    added.variables = {
      RANK = added.rank,
      LOCAL_RANK = added.rank,
      GROUP_RANK = 0,
      ROLE_NAME = role.name,
      ROLE_RANK = i,
      ROLE_WORLD_SIZE = count,
      NCCL_HOSTID = accelerator and options.share_devices and made.id .. "-" .. added.rank or nil,
    }
    for name, value in next, options.env or {} do
      if added.variables[name] or (role.options.env or {})[name] ~= nil then
        added.variables[name] = value
      end
    end
  end
  return nil
end

---@param made distrun.Plan
---@return string? refusal
local function fill_world(made)
  local options, addresses = made.options, {}
  for _, role in ipairs(made.program.roles or { MAIN_ROLE }) do
    local refusal = add_role(made, role, addresses)
    if refusal then
      return made.program.roles and ("role %s: %s"):format(role.name, refusal) or refusal
    end
  end
  local port, reason = native.probe_port(options.master_port or 0)
  if not port then
    return ("cannot use port %d: %s"):format(options.master_port or 0, reason)
  end
  bind_ranks(made, addresses)
  made.variables = shared_variables(made, port)
  return check_named_ranks(options, #made.ranks)
end

---@param options distrun.JobOptions
---@param program distrun.Program
---@param previous? distrun.Plan the attempt before this one
---@return distrun.Plan? plan
---@return string? refusal
function plan.make(options, program, previous)
  local made = begin(options, program, previous)
  if program.is_lone then -- it sees to its own device and variables
    add_rank(made, MAIN_ROLE)
    return made
  elseif program.is_command and (options.inject or options.trace and not program.roles) then
    local refusal = "--%s needs a Lua script, whose collectives we see"
    return nil, refusal:format(options.inject and "inject" or "trace")
  end
  local refusal = fill_world(made)
  for i, other in ipairs(program.others or {}) do
    local own = require("distrun.launch.options").merge(options, {})
    own.inject, own.trace, own.show, own.master_port = nil, nil, nil, nil
    made.others[i] = begin(own, other, previous and previous.others[i])
    made.has_company, made.others[i].has_company = true, true
    refusal = refusal or fill_world(made.others[i])
  end
  return not refusal and made or nil, refusal
end

return plan
