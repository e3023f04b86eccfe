-- Discovery, the first step of a job: asking the nodes what they have. It may start their agents.
local inventories = require "distrun.job.inventory"
local lazy = require "distrun.util.lazy"
local lists = require "distrun.util.lists"
local net_address = require "distrun.net.address"
local placement = require "distrun.plan.placement"
local programs = require "distrun.plan.program"

local agent_rpc = lazy "distrun.cluster.agent_rpc"
local differences = lazy "distrun.cluster.differences"

local discover = {}

local PORT_TRIES = 100

---Which nodes must be asked, and about which roles.
---@class distrun.DiscoveryTargets
---@field names string[]
---@field roles table<string, distrun.Role[]> by node name, without their requests
---@field first_names string[] for each world, the node of its rank 0

---@param worlds distrun.World[]
---@param discovery distrun.Discovery
---@return distrun.DiscoveryTargets? targets
---@return string? err
local function find_targets(worlds, discovery)
  local targets = { names = {}, roles = {}, first_names = {} }
  for index, world in ipairs(worlds) do
    local candidates, err = placement.candidates(world, discovery)
    if not candidates then
      return nil, err
    end
    targets.first_names[index] = candidates[1][1]
    for i, role in ipairs(programs.roles_of(world.program)) do
      local described = { name = role.name, options = role.options }
      described.command = world.program.is_command and world.program.arguments[1] or nil
      for _, name in ipairs(candidates[i]) do
        if not targets.roles[name] then
          targets.roles[name] = {}
          table.insert(targets.names, name)
        end
        local roles = targets.roles[name]
        if roles[#roles] ~= described then
          roles[#roles + 1] = described
        end
      end
    end
  end
  return targets
end

---@param options distrun.JobOptions
---@param targets distrun.DiscoveryTargets
---@param discovery distrun.Discovery
---@param cluster? distrun.Cluster
---@return string? err
local function ask_nodes(options, targets, discovery, cluster)
  local own_roles, err = targets.roles[discovery.own_name], nil
  if cluster then
    discovery.inventories, err = agent_rpc.query_inventories(cluster, options, targets)
  end
  if own_roles and options.iface and not err then
    err = select(2, net_address.address_of(options.iface))
  end
  if own_roles and not err then
    discovery.inventories[discovery.own_name], err =
      inventories.take(options, own_roles, discovery.mode)
  end
  return err
end

---For --dry-run, every node is taken to be like this one.
---@param options distrun.JobOptions
---@param targets distrun.DiscoveryTargets
---@param discovery distrun.Discovery
---@return string? err
local function assume_nodes(options, targets, discovery)
  for _, name in ipairs(targets.names) do
    local inventory, err = inventories.take(options, targets.roles[name], discovery.mode)
    if not inventory then
      return err
    end
    discovery.inventories[name] = inventory
  end
  return nil
end

---No rank listens on the ports of the other worlds yet, so the kernel may offer one of them again.
---@param cluster? distrun.Cluster nil if the node is this one
---@param name string of the node
---@param wanted? integer
---@param taken integer[] the ports of the other worlds
---@return integer? port
---@return string? err
local function find_port(cluster, name, wanted, taken)
  for _ = 1, PORT_TRIES do
    local port, err
    if cluster then
      port, err = agent_rpc.find_port(cluster, name, wanted)
    else
      port, err = net_address.find_port(wanted)
    end
    if not port or wanted or not lists.index_of(taken, port) then
      return port, err
    end
  end
  return nil, "there are too few free ports to give each world its own MASTER_PORT"
end

---@param options distrun.JobOptions
---@param program distrun.Program
---@param mode distrun.LaunchMode
---@param cluster? distrun.Cluster
---@param is_dry_run? boolean contact no other node
---@return distrun.Discovery? discovery
---@return string? err
function discover.run(options, program, mode, cluster, is_dry_run)
  local discovery = { mode = mode, own_name = "", inventories = {}, master_ports = {} }
  if cluster then
    discovery.own_name, discovery.hosts = cluster.own_name, cluster.hosts
    discovery.external = cluster.external and cluster.external.placement
    discovery.shared_endpoint = cluster.shares_port and assert(cluster.listener).endpoint or nil
  end
  local worlds = programs.worlds_of(options, program)
  local targets, err = find_targets(worlds, discovery)
  if not targets then
    return nil, err
  end
  err = (is_dry_run and assume_nodes or ask_nodes)(options, targets, discovery, cluster)
  if err then
    return nil, err
  end
  if cluster and not is_dry_run and mode.owner_starts_nodes then
    differences.warn(cluster, targets, discovery.inventories)
  end
  if cluster then
    for name, inventory in next, discovery.inventories do
      inventory.host, inventory.address = cluster:host_of(name), cluster:address_of(name)
    end
  end
  for index, name in ipairs(targets.first_names) do
    -- Where the user starts the nodes, --master-port is where they meet, so only a program gets it.
    local wanted = mode.owner_starts_nodes and worlds[index].options.master_port or nil
    if discovery.shared_endpoint then
      discovery.master_ports[index] = discovery.shared_endpoint.port
    else
      local is_own = is_dry_run or name == discovery.own_name
      discovery.master_ports[index], err =
        find_port(not is_own and assert(cluster) or nil, name, wanted, discovery.master_ports)
    end
    if err then
      return nil, err
    end
  end
  return discovery
end

return discover
