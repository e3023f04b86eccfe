-- The environment variables that ranks get. Most have the names and meanings that torchrun gives them.
local lazy = require "distrun.util.lazy"
local mpi = require "distrun.plan.mpi"
local programs = require "distrun.plan.program"

local fault = lazy "distrun.process.fault_injection"

local rank_environment = {}

---Planning looks at these variables of each node, since the user's value wins over our default.
rank_environment.INHERITED = {
  "TORCH_NCCL_ASYNC_ERROR_HANDLING",
  "OMP_NUM_THREADS",
  "GLOO_SOCKET_IFNAME",
  "HCCL_SOCKET_IFNAME",
  "CUDA_VISIBLE_DEVICES",
  "TMPDIR",
  "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE",
  unpack(mpi.INHERITED),
}

---NCCL refuses two ranks of one host on the same GPU. So with --share-devices each rank poses as a
---host of its own, through NCCL_HOSTID, and these variables make the ranks talk over loopback.
rank_environment.FOR_SHARED_DEVICES =
  { NCCL_SOCKET_IFNAME = "lo", NCCL_IB_DISABLE = 1, NCCL_NVLS_ENABLE = 0, NCCL_RAS_ENABLE = 0 }

---@param variables table
---@param more table
local function add_all(variables, more)
  for name, value in next, more do
    variables[name] = value
  end
end

---By themselves Gloo and HCCL choose an interface by the host's name, which often means loopback.
---NCCL prefers the fabric and obeys the site's nccl.conf, so only --iface overrides its choice.
---@param plan distrun.Plan
---@param inventory distrun.Inventory
---@return table<string, string>
local function interface_variables(plan, inventory)
  local named, inherited = plan.options.iface, inventory.variables
  local used = plan.layout.node_count > 1 and inventory.interfaces[inventory.address] or nil
  if named then
    return {
      GLOO_SOCKET_IFNAME = named,
      NCCL_SOCKET_IFNAME = "=" .. named,
      HCCL_SOCKET_IFNAME = "=" .. named,
    }
  elseif used then
    return {
      GLOO_SOCKET_IFNAME = inherited.GLOO_SOCKET_IFNAME or used,
      HCCL_SOCKET_IFNAME = inherited.HCCL_SOCKET_IFNAME or ("=" .. used),
    }
  end
  return {}
end

---What all ranks of this node get. A value of false removes the variable.
---@param plan distrun.Plan
---@param inventory distrun.Inventory this node's
---@param shares_devices boolean
---@return table<string, string|number|false>
function rank_environment.of_node(plan, inventory, shares_devices)
  local layout, inherited = plan.layout, inventory.variables
  local run_id = plan.options.rdzv_id or plan.id
  local variables = {
    WORLD_SIZE = #plan.ranks,
    LOCAL_WORLD_SIZE = #plan.own_ranks,
    GROUP_WORLD_SIZE = layout.node_count,
    MASTER_ADDR = layout.master_addr,
    MASTER_PORT = layout.master_port,
    TORCHELASTIC_RUN_ID = run_id,
    TORCHELASTIC_RESTART_COUNT = plan.attempt,
    TORCHELASTIC_MAX_RESTARTS = plan.options.max_restarts or 0,
    TORCHELASTIC_USE_AGENT_STORE = "False",
    TORCH_NCCL_ASYNC_ERROR_HANDLING = inherited.TORCH_NCCL_ASYNC_ERROR_HANDLING or 1,
    OMP_NUM_THREADS = inherited.OMP_NUM_THREADS
      or #plan.own_ranks > 1 and not plan.options.is_named_mpirun and 1,
    -- This tells a distrun that a Lua rank starts that these variables are not meant for it.
    DISTRUN_INSIDE_JOB = not plan.program.is_command and run_id,
  }
  if plan.program.is_command then
    variables.TORCHELASTIC_SIGNALS_TO_HANDLE = plan.options.signals_to_handle
      or "SIGTERM,SIGINT,SIGHUP,SIGQUIT"
  end
  if programs.has_standbys(plan.options, plan.program) then -- src/base/standby.c reads this.
    variables.DISTRUN_STANDBY = plan.has_restarts and "wanted"
  end
  if shares_devices then
    add_all(variables, rank_environment.FOR_SHARED_DEVICES)
  end
  if mpi.is_offered(plan) then
    add_all(variables, mpi.variables_of_node(plan, inherited))
  end
  add_all(variables, interface_variables(plan, inventory))
  add_all(variables, plan.options.env or {})
  return variables
end

---What one rank gets on top of its node's variables.
---@param plan distrun.Plan
---@param rank distrun.RankPlan
---@param span distrun.RoleSpan its role's
---@param options distrun.JobOptions its role's
---@param shares_devices? boolean
---@return table<string, string|number|false>
function rank_environment.of_rank(plan, rank, span, options, shares_devices)
  ---@type table<string, string|number|false>
  local variables = {
    RANK = rank.rank,
    LOCAL_RANK = rank.local_rank,
    GROUP_RANK = rank.node_rank,
    ROLE_NAME = not plan.program.roles and options.role or span.name,
    ROLE_RANK = rank.rank - span.first,
    ROLE_WORLD_SIZE = span.count,
  }
  if mpi.is_offered(plan) then
    add_all(variables, mpi.variables_of_rank(plan, rank))
  end
  -- Posing as a host gives up NVLink. A Lua rank with a GPU of its own does so only if it takes another.
  if options.share_devices and rank.device:find ":" then
    local is_needed = shares_devices or plan.program.is_command
    variables[is_needed and "NCCL_HOSTID" or "DISTRUN_SPARE_HOSTID"] = plan.id .. "-" .. rank.rank
  end
  if plan.program.is_command and plan.options.inject then
    local faults = fault.select(plan.options.inject, rank.rank, plan.attempt)
    variables.DISTRUN_FAULTS = fault.format_for_python(faults)
  end
  -- The job's --env is among the node's variables, and is repeated only where it overrides ours.
  local of_role = rank.role.options.env or {}
  for name, value in next, options.env or {} do
    if variables[name] or of_role[name] ~= nil then
      variables[name] = value
    end
  end
  return variables
end

---@param plan distrun.Plan
---@param inventory distrun.Inventory
---@return string[]? names nil if CUDA_VISIBLE_DEVICES hides no device
local function list_visible_devices(plan, inventory)
  local listed = (plan.options.env or {}).CUDA_VISIBLE_DEVICES
  if listed == nil then
    listed = inventory.variables.CUDA_VISIBLE_DEVICES
  end
  if not listed then
    return nil
  end
  local names = {}
  for name in (listed .. ","):gmatch "%s*(.-)%s*," do
    names[#names + 1] = name
  end
  return names
end

---Whether another launcher has given each task one GPU, which its rank then inherits.
---@param plan distrun.Plan
---@param visible? string[] to the node's first task
---@return boolean
local function has_device_for_each_task(plan, visible)
  return plan.mode.has_node_daemons == true and visible ~= nil and #visible == 1
end

---@param plan distrun.Plan
---@param count integer the ranks of a node
---@param inventory distrun.Inventory that node's
---@return string? err
function rank_environment.check_visible_devices(plan, count, inventory)
  local visible = plan.options.virtual_local_rank and list_visible_devices(plan, inventory)
  if visible and count > #visible and not has_device_for_each_task(plan, visible) then
    local err =
      "--virtual-local-rank needs a GPU for each of %d ranks, but CUDA_VISIBLE_DEVICES is '%s'"
    return err:format(count, table.concat(visible, ","))
  end
  return nil
end

---With --virtual-local-rank, lets a rank see only its own GPU.
---@param plan distrun.Plan
---@param rank distrun.RankPlan whose variables are changed
---@param inventory distrun.Inventory
function rank_environment.isolate_device(plan, rank, inventory)
  if plan.options.virtual_local_rank then
    local visible = list_visible_devices(plan, inventory)
    if not has_device_for_each_task(plan, visible) then
      rank.variables.CUDA_VISIBLE_DEVICES = visible and visible[rank.local_rank + 1]
        or rank.local_rank
    end
    rank.variables.LOCAL_RANK = 0
  end
end

return rank_environment
