-- From options to a plan: plain data that says what runs where.
local backend = require "distrun.process.backend"
local device = require "distrun.process.device"
local identity = require "distrun.process.identity"
local layouts = require "distrun.plan.placement"
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local runtime = require "distrun.process.runtime"
local settings = require "distrun.process.settings"

local Cluster = lazy "distrun.cluster"
local agent_rpc = lazy "distrun.cluster.agent_rpc"
local job_options = lazy "distrun.plan.options"
local net_address = lazy "distrun.net.address"
local slurm = lazy "distrun.rendezvous.slurm"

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
---@field variables table<string, any> what this rank alone gets; this and the rest only on its node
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
---@field layout distrun.Layout
---@field cluster? distrun.Cluster in the job's owner
---@field guests? distrun.Guests
---@field node? integer this one, if it has ranks
---@field address? string at which the other nodes reach it
---@field ranks distrun.RankPlan[]
---@field own_ranks distrun.RankPlan[] those of this node
---@field variables table<string, string|number|false> what all ranks get

-- NCCL refuses two ranks of a host on one GPU. So each poses as a host, and they talk over loopback.
plan.SHARING =
  { NCCL_SOCKET_IFNAME = "lo", NCCL_IB_DISABLE = 1, NCCL_NVLS_ENABLE = 0, NCCL_RAS_ENABLE = 0 }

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
  return nil
end

---torchrun's variables, but for those that differ between ranks.
---@param made distrun.Plan
---@return table<string, string|number|false>
local function shared_variables(made)
  local layout, id = made.layout, made.options.rdzv_id or made.id
  local variables = {
    WORLD_SIZE = #made.ranks,
    LOCAL_WORLD_SIZE = #made.own_ranks,
    GROUP_WORLD_SIZE = #layout.names,
    MASTER_ADDR = layout.master_addr,
    MASTER_PORT = layout.master_port,
    TORCHELASTIC_RUN_ID = id,
    TORCHELASTIC_RESTART_COUNT = made.attempt,
    TORCHELASTIC_MAX_RESTARTS = made.options.max_restarts or 0,
    TORCHELASTIC_USE_AGENT_STORE = "False",
    TORCH_NCCL_ASYNC_ERROR_HANDLING = os.getenv "TORCH_NCCL_ASYNC_ERROR_HANDLING" or 1,
    OMP_NUM_THREADS = os.getenv "OMP_NUM_THREADS" or #made.own_ranks > 1 and 1,
    -- Tells a distrun inside a Lua rank that these variables are not meant for it.
    DISTRUN_INSIDE_JOB = not made.program.is_command and id,
  }
  for name, value in next, made.shares_devices and plan.SHARING or {} do
    variables[name] = value
  end
  -- By themselves the libraries go by the host's name, which often means loopback.
  local iface = made.options.iface
    or layout.names[2] and net_address.interface_of(made.address or "")
  if iface then
    for name, value in
      next,
      {
        GLOO_SOCKET_IFNAME = iface,
        NCCL_SOCKET_IFNAME = "=" .. iface,
        HCCL_SOCKET_IFNAME = "=" .. iface,
      }
    do
      variables[name] = not made.options.iface and os.getenv(name) or value
    end
  end
  for name, value in next, made.options.env or {} do
    variables[name] = value
  end
  return variables
end

---@param made distrun.Plan
---@param addresses table<integer, string> of the ranks' accelerators, by local rank + 1
local function bind_ranks(made, addresses)
  local how = made.options.bind or "auto"
  if how == "none" or how == "auto" and not next(addresses) then
    return
  end
  local binding, allowed = require "distrun.plan.affinity", native.allowed_cpus()
  local assigned = how ~= "auto" and binding.assign(how, #made.own_ranks, allowed)
  for i, rank in ipairs(made.own_ranks) do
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
  local first_attempt = options.max_restarts == settings.options.max_restarts and identity.attempt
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
    own_ranks = {},
    variables = {},
  }
end

---@param made distrun.Plan
---@param role distrun.Role
---@param count integer
---@param on_node table<integer, integer> how many ranks each has so far
---@return distrun.RankPlan[] own those on this node
local function add_ranks(made, role, count, on_node)
  local own, folder = {}, made.options.log_dir
  table.insert(made.roles, { name = role.name, first = #made.ranks, count = count })
  for rank = #made.ranks, #made.ranks + count - 1 do
    local node = made.layout.homes[rank + 1]
    on_node[node] = (on_node[node] or 0) + 1
    local added = {
      rank = rank,
      local_rank = on_node[node] - 1,
      node_rank = node,
      host = made.layout.hosts[node + 1],
      role = role,
      device = "cpu",
      variables = {},
      shown = not made.options.show or made.options.show[rank] == true,
      log = folder
        and ("%s/%s/attempt-%d/rank-%d.log"):format(folder, role.name, made.attempt, rank),
    }
    made.ranks[rank + 1] = added
    if node == made.node then
      own[#own + 1], made.own_ranks[#made.own_ranks + 1] = added, added
    end
  end
  return own
end

---The accelerators go to the ranks that use one, in order. Another launcher's choose their own.
---@param made distrun.Plan
---@param own distrun.RankPlan[] the latest role's ranks on this node
---@param addresses table<integer, string> gains those of its accelerators, by local rank + 1
---@return string? refusal
local function equip_ranks(made, own, addresses)
  local role, span = own[1].role, made.roles[#made.roles]
  local options, taken = layouts.options_of(made.options, role), 0
  local kind, refusal = backend.choose_device(options)
  if not kind then
    return refusal
  end
  local accelerators = kind ~= "cpu" and not made.layout.pids and device.discover(kind, options.env)
    or {}
  for _ in next, addresses do
    taken = taken + 1
  end
  if
    accelerators[1]
    and taken + #own > #accelerators
    and (not options.share_devices or kind == "npu")
  then
    refusal = "%d ranks need a device each, but only %d %s device%s visible; "
      .. (kind == "npu" and "HCCL cannot share one" or "--share-devices lets them share")
      .. ", and --device cpu runs them on the CPU"
    return refusal:format(
      taken + #own,
      #accelerators,
      kind,
      #accelerators == 1 and " is" or "s are"
    )
  elseif kind ~= "cpu" then
    made.device, made.shares_devices = kind, taken + #own > 1 and options.share_devices == true
  end
  for i, rank in ipairs(own) do
    local accelerator = accelerators[1] and accelerators[(taken + i - 1) % #accelerators + 1]
    rank.device = accelerator and kind .. ":" .. accelerator.index or kind
    addresses[rank.local_rank + 1] = accelerator and (accelerator.pci or "")
    rank.variables = {
      RANK = rank.rank,
      LOCAL_RANK = rank.local_rank,
      GROUP_RANK = rank.node_rank,
      ROLE_NAME = role.name,
      ROLE_RANK = rank.rank - span.first,
      ROLE_WORLD_SIZE = span.count,
      NCCL_HOSTID = accelerator and options.share_devices and made.id .. "-" .. rank.rank or nil,
    }
    for name, value in next, options.env or {} do
      if rank.variables[name] or (role.options.env or {})[name] ~= nil then
        rank.variables[name] = value
      end
    end
  end
  return nil
end

---Lists all ranks of its layout, and equips those of its node.
---@param made distrun.Plan
---@return string? refusal
local function fill_world(made)
  local addresses, on_node = {}, {}
  for index, role in ipairs(made.program.roles or { layouts.MAIN_ROLE }) do
    local own = add_ranks(made, role, made.layout.counts[index], on_node)
    local refusal = own[1] and equip_ranks(made, own, addresses)
    if refusal then
      return made.program.roles and ("role %s: %s"):format(role.name, refusal) or refusal
    end
  end
  bind_ranks(made, addresses)
  made.variables = shared_variables(made)
  return check_named_ranks(made.options, #made.ranks)
end

---The plan of a node that is not the owner.
---@param options distrun.JobOptions
---@param program distrun.Program
---@param layout distrun.Layout
---@param own {node: integer, address: string?, has_company: boolean?, guests: distrun.Guests?}
---@return distrun.Plan? plan
---@return string? refusal
function plan.for_node(options, program, layout, own)
  local made = begin(options, program)
  made.id, made.attempt, made.layout = layout.id, math.floor(layout.attempt), layout
  made.node, made.address, made.has_company = own.node, own.address, own.has_company == true
  made.guests, layout.master_port = own.guests, math.floor(layout.master_port)
  layout.pids = own.guests and own.guests.are_ranks and layout.pids or nil
  local refusal = fill_world(made)
  return not refusal and made or nil, refusal
end

---In a dry run, every host is taken to be like this one.
---@param made distrun.Plan
---@return string? refusal
local function imagine_other_nodes(made)
  for node = 0, #made.layout.names - 1 do
    local imagined, refusal =
      plan.for_node(made.options, made.program, made.layout, { node = node })
    if not imagined then
      return refusal
    end
    for _, rank in ipairs(imagined.own_ranks) do
      made.ranks[rank.rank + 1] = rank
    end
    made.device = imagined.device
  end
  return nil
end

---@param made distrun.Plan
---@param cluster? distrun.Cluster
---@return string? refusal
local function plan_world(made, cluster)
  made.cluster, made.guests = cluster, cluster and cluster.guests
  made.id = made.guests and made.guests.id or made.id
  local layout, refusal = layouts.make(made)
  if not layout then
    return refusal
  end
  made.layout = layout
  for index, name in ipairs(layout.names) do
    made.node = (not cluster or cluster:is_own(name)) and index - 1 or made.node
  end
  if made.options.iface and made.node and not made.options.is_dry then
    made.address, refusal = net_address.address_of(made.options.iface)
  end
  made.address = made.address or cluster and cluster.address
  refusal = refusal
    or backend.refuse_for_world(
      made.options.backend,
      #layout.homes,
      #layout.names,
      layout.pids ~= nil
    )
    or fill_world(made)
  if not refusal and cluster then
    refusal = (made.options.is_dry and imagine_other_nodes or agent_rpc.check)(made)
  end
  made.backend = backend.name_for(made.device, made.options.backend, #layout.names)
  return refusal
end

---The nodes that the options or a Slurm allocation name; nil for this one alone.
---@param options distrun.JobOptions
---@param program distrun.Program
---@return distrun.Cluster?
local function find_cluster(options, program)
  local has_hosts = options.hosts ~= nil
  for _, world in ipairs { program, unpack(program.others or {}) } do
    for _, role in ipairs(world.roles or {}) do
      has_hosts = has_hosts or role.options.hosts ~= nil
    end
  end
  local allocation = not has_hosts and os.getenv "SLURM_JOB_NODELIST" and slurm.allocation(options)
  return runtime.cluster
    or (has_hosts or allocation) and Cluster.new {
      kind = has_hosts and "ssh" or "srun",
      options = options,
      hosts = allocation,
    }
    or nil
end

---It may start the other nodes' agents, and raises a failure if they do not come.
---@param options distrun.JobOptions
---@param program distrun.Program
---@param previous? distrun.Plan the attempt before this one
---@return distrun.Plan? plan
---@return string? refusal
function plan.make(options, program, previous)
  local made = begin(options, program, previous)
  if program.is_lone then -- it sees to its own device and variables
    made.node, made.layout = 0, { names = { "" }, hosts = { native.hostname() }, homes = { 0 } } --[[@as any]]
    add_ranks(made, layouts.MAIN_ROLE, 1, {})[1].shown = true
    return made
  elseif program.is_command and (options.inject or options.trace and not program.roles) then
    local refusal = "--%s needs a Lua script, whose collectives we see"
    return nil, refusal:format(options.inject and "inject" or "trace")
  end
  local cluster = find_cluster(options, program)
  local refusal = plan_world(made, cluster)
  for i, other in ipairs(program.others or {}) do
    local own = job_options.merge(options, {})
    own.inject, own.trace, own.show, own.master_port = nil, nil, nil, nil
    made.others[i] = begin(own, other, previous and previous.others[i])
    made.has_company, made.others[i].has_company = true, true
    refusal = refusal or plan_world(made.others[i], cluster)
  end
  return not refusal and made or nil, refusal
end

return plan
