-- The static launch mode: the user or a scheduler starts one distrun on each node, with torchrun's
-- flags. One of them becomes the owner, and the others become its agents.
local Cluster = require "distrun.cluster"
local Listener = require "distrun.net.listener"
local endpoints = require "distrun.net.endpoint"
local launch_mode = require "distrun.plan.launch_mode"
local lazy = require "distrun.util.lazy"
local net_address = require "distrun.net.address"

local agent = lazy "distrun.cluster.agent"

local static_rendezvous = {}

-- torchrun's default for --master-port.
local MASTER_PORT = 29500

---Where the nodes meet.
---@param options distrun.JobOptions
---@return distrun.Endpoint? endpoint
---@return string? err
function static_rendezvous.find_endpoint(options)
  local host, port = options.master_addr or "127.0.0.1", options.master_port or MASTER_PORT
  if options.rdzv_endpoint then
    local named, number = net_address.split_endpoint(options.rdzv_endpoint)
    host, port = assert(named), number or endpoints.RENDEZVOUS_PORT
  end
  local count = options.nnodes --[[@as integer]]
  if (options.node_rank or 0) >= count then
    local err = "--node-rank is %d, but the last of %d nodes is %d"
    return nil, err:format(options.node_rank, count, count - 1)
  elseif port == 0 or options.hosts then
    return nil, "--nnodes needs a port that all nodes know, and takes no list of hosts"
  end
  return endpoints.public(host, port, options.rdzv_id or "none")
end

---@param options distrun.JobOptions
---@param listener? distrun.Listener nil for a dry run
---@return distrun.Cluster
function static_rendezvous.new_cluster(options, listener)
  local hosts, nodes = { { name = "0" } }, {}
  for node = 1, options.nnodes - 1 do
    hosts[node + 1] = { name = tostring(node) }
    nodes[tostring(node)] = {}
  end
  return Cluster.new {
    mode = launch_mode.MODES.static,
    options = options,
    own_name = "0",
    hosts = hosts,
    nodes = nodes,
    listener = listener,
  }
end

---The owner is node 0. Without --node-rank, it is whichever process on the endpoint's host gets the
---port.
---@param options distrun.JobOptions
---@param endpoint distrun.Endpoint
---@return distrun.Cluster? cluster nil, without an error, if another process is the owner
---@return string? err
function static_rendezvous.try_to_own(options, endpoint)
  local node = options.node_rank
  if node ~= 0 and (node or not net_address.is_own(endpoint.addresses[1])) then
    return nil
  end
  local socket, err = endpoints.listen(endpoint)
  if socket then
    local listener = Listener.new(socket, endpoint)
    return (static_rendezvous.new_cluster(options, listener))
  end
  return nil, node == 0 and err or nil
end

---@param options distrun.JobOptions
---@param endpoint distrun.Endpoint
---@param workload distrun.Workload
---@return integer status
function static_rendezvous.run_agent(options, endpoint, workload)
  return agent.run {
    mode = launch_mode.MODES.static,
    endpoint = endpoint,
    name = options.node_rank and tostring(options.node_rank),
    options = options,
    workload = workload,
    prints_report = true,
  }
end

return static_rendezvous
