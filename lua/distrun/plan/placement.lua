-- Which host each rank of a world runs on.
local backend = require "distrun.process.backend"
local device = require "distrun.process.device"
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local ranks = require "distrun.util.ranks"

local job_options = lazy "distrun.plan.options"

local layout = {}

---All that the nodes of a world must agree on. It is plain data that names nothing to run.
---@class distrun.Layout
---@field id string
---@field attempt integer
---@field names string[] the cluster's for the nodes, in the order of their first ranks
---@field hosts string[] what reports call them
---@field homes integer[] each rank's node
---@field counts integer[] each role's ranks
---@field pids? integer[] of the ranks, if another launcher has started them
---@field master_addr string
---@field master_port integer

---@class distrun.Inventory
---@field accelerators integer
---@field cores integer
---@field per_node? integer|"auto" what that node's own command line asks for

local HERE = { { name = "" } }

layout.MAIN_ROLE = { name = "main", options = {} }

---@param options distrun.JobOptions
---@param role distrun.Role
---@return distrun.JobOptions
function layout.options_of(options, role)
  return next(role.options) and job_options.merge(options, role.options) or options
end

---@param options distrun.JobOptions
---@return distrun.Inventory? inventory
---@return string? refusal
function layout.take_inventory(options)
  local kind, refusal = backend.choose_device(options)
  return kind and {
    accelerators = kind ~= "cpu" and #device.discover(kind, options.env) or 0,
    cores = native.usable_cores(),
    per_node = options.nproc_per_node,
  },
    refusal
end

---@param wanted? integer
---@return integer? port
---@return string? refusal
function layout.find_port(wanted)
  local port, reason = native.probe_port(wanted or 0)
  return port, not port and ("cannot use port %d: %s"):format(wanted or 0, reason) or nil
end

---@param hosts distrun.Host[]
---@return string[]
local function names_of(hosts)
  local names = {}
  for i, host in ipairs(hosts) do
    names[i] = host.name
  end
  return names
end

---@param options distrun.JobOptions
---@param hosts distrun.Host[]
---@param cluster? distrun.Cluster nil where all hosts are taken to be like this one
---@return table<string, distrun.Inventory> inventories
---@return string? refusal
local function survey(options, hosts, cluster)
  local inventories, refusal = {}, nil
  if cluster then
    inventories, refusal = cluster:ask(names_of(hosts), function()
      return { kind = "inventory", options = options }
    end)
  end
  for _, host in ipairs(hosts) do
    if not refusal and not inventories[host.name] then
      inventories[host.name], refusal = layout.take_inventory(options)
    end
  end
  return inventories, refusal
end

---Slots are filled in order, and the hosts without any share the rest evenly.
---@param total integer
---@param hosts distrun.Host[]
---@param used table<string, integer>
---@return integer[]? counts
---@return string? refusal
local function spread(total, hosts, used)
  local counts, left, open = {}, total, {}
  for i, host in ipairs(hosts) do
    counts[i] = math.max(math.min((host.slots or 0) - (used[host.name] or 0), left), 0)
    left, open[#open + 1] = left - counts[i], not host.slots and i or nil
  end
  if left > 0 and not open[1] then
    return nil, ("%d ranks do not fit the %d free slots of the hosts"):format(total, total - left)
  end
  for place, i in ipairs(open) do
    counts[i] = math.floor(left / #open) + (place <= left % #open and 1 or 0)
  end
  return counts
end

---@param options distrun.JobOptions
---@param hosts distrun.Host[]
---@param inventories table<string, distrun.Inventory>
---@param used table<string, integer> by earlier roles
---@param taken table<string, integer> the accelerators that those have
---@return integer[]? counts for each host
---@return string? refusal
local function count_ranks(options, hosts, inventories, used, taken)
  local total, counts, sum = tonumber(options.nproc), {}, 0
  if total and not options.nproc_per_node then
    return spread(total --[[@as integer]], hosts, used)
  end
  for i, host in ipairs(hosts) do
    local has = inventories[host.name] or {}
    local count = has.per_node or options.nproc_per_node or options.nproc or host.slots or 1
    if count == "auto" then
      count = has.accelerators > 0 and math.max(has.accelerators - (taken[host.name] or 0), 1)
        or has.cores
      count = math.min(count, not options.nproc_per_node and host.slots or native.node_rank_limit)
    end
    ---@cast count integer
    counts[i] = hosts[2] and math.min(count, (total or math.huge) - sum) or count
    sum = sum + counts[i]
  end
  if total and total ~= sum then
    local nodes = hosts[2] and #hosts .. " nodes" or "one node"
    return nil, ("%d ranks do not fit %s of %d ranks"):format(total, nodes, sum)
  end
  return counts
end

---@param options distrun.JobOptions
---@param roles distrun.Role[]
---@return boolean
local function any_is_automatic(options, roles)
  for _, role in ipairs(roles) do
    local own = layout.options_of(options, role)
    if own.nproc == "auto" or own.nproc_per_node == "auto" then
      return true
    end
  end
  return false
end

---@param options distrun.JobOptions
---@param program distrun.Program
---@param cluster? distrun.Cluster
---@return string[]? homes each rank's host
---@return integer[]|string counts_or_refusal
local function place_roles(options, program, cluster)
  local roles, homes, sizes, used, taken = program.roles or { layout.MAIN_ROLE }, {}, {}, {}, {}
  local surveys = any_is_automatic(options, roles) or cluster and cluster.kind == "met"
  for index, role in ipairs(roles) do
    local own = layout.options_of(options, role)
    local hosts = own.hosts or cluster and cluster.hosts or HERE
    local inventories, refusal, counts = {}, nil, nil
    if surveys then
      inventories, refusal = survey(own, hosts, not options.is_dry and cluster or nil)
    end
    if not refusal then
      counts, refusal = count_ranks(own, hosts, inventories, used, taken)
    end
    sizes[index] = 0
    for i, count in ipairs(counts or {}) do
      local name = hosts[i].name
      used[name], sizes[index] = (used[name] or 0) + count, sizes[index] + count
      taken[name] = (taken[name] or 0)
        + (surveys and inventories[name].accelerators > 0 and count or 0)
      if used[name] > native.node_rank_limit then
        return nil,
          ("%d ranks are over the limit of %d on one node"):format(
            used[name],
            native.node_rank_limit
          )
      elseif #homes + count > ranks.WORLD_LIMIT then
        return nil, ("the ranks are over the limit of %d in a world"):format(ranks.WORLD_LIMIT)
      end
      for _ = 1, count do
        homes[#homes + 1] = name
      end
    end
    if refusal then
      return nil, program.roles and ("role %s: %s"):format(role.name, refusal) or refusal
    end
  end
  return homes, sizes
end

---The address and the port at which PyTorch's rank 0 may listen.
---@param made distrun.Layout
---@param options distrun.JobOptions
---@param cluster? distrun.Cluster
---@return string? refusal
local function choose_master(made, options, cluster)
  local is_users = not cluster or cluster.is_led -- otherwise the nodes have met there
  local first, wanted = made.names[1], is_users and options.master_port or nil
  local port, refusal
  if cluster and not options.is_dry then
    cluster:gather(made.names)
  end
  if cluster and not options.is_dry and not cluster:is_own(first) then
    local answers
    answers, refusal = cluster:ask({ first }, function()
      return { kind = "port", port = wanted }
    end)
    port = answers[first].port
  else
    port, refusal = layout.find_port(wanted)
  end
  made.master_port = port --[[@as integer]]
  made.master_addr = is_users and options.master_addr
    or cluster and made.names[2] and not options.is_dry and cluster:address_of(first)
    or "127.0.0.1"
  return refusal
end

---@param plan distrun.Plan one that has no ranks yet
---@return distrun.Layout? layout
---@return string? refusal
function layout.make(plan)
  local cluster = plan.cluster
  local guests = cluster and cluster.guests
  local homes, counts
  if guests then
    homes, counts = guests.homes, { #guests.homes }
  else
    homes, counts = place_roles(plan.options, plan.program, cluster)
  end
  if not homes then
    return nil, counts --[[@as string]]
  end
  local made =
    { id = plan.id, attempt = plan.attempt, names = {}, hosts = {}, homes = {}, counts = counts }
  made.pids = guests and guests.are_ranks and guests.pids or nil
  local nodes = {}
  for i, name in ipairs(homes) do
    name = cluster and cluster:is_own(name) and cluster.own or name
    if not nodes[name] then
      nodes[name], made.names[#made.names + 1] = #made.names, name
    end
    made.homes[i] = nodes[name]
  end
  local refusal = choose_master(made, plan.options, cluster)
  for i, name in ipairs(made.names) do
    made.hosts[i] = cluster and name ~= "" and cluster:host_of(name) or native.hostname()
  end
  return not refusal and made or nil, refusal
end

return layout
