-- The static launch mode: the user or a scheduler starts one distrun on each node, with torchrun's
-- flags. One of them becomes the owner, and the others become its agents.
local Cluster = require "distrun.cluster"
local Listener = require "distrun.net.listener"
local endpoints = require "distrun.net.endpoint"
local deadlines = require "distrun.net.deadline"
local launch_mode = require "distrun.plan.launch_mode"
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local net_address = require "distrun.net.address"

local agent = lazy "distrun.cluster.agent"
local file = lazy "distrun.util.file"
local uv = lazy "luv"

local static_rendezvous = {}

-- torchrun's default for --master-port.
local MASTER_PORT = 29500
-- With c10d, a node on the endpoint's host leaves the port to one with --node-rank 0 for this long.
local NODE_0_HEAD_START = 3
local POLL_INTERVAL = 0.1

---Where the nodes meet.
---@param options distrun.JobOptions
---@return distrun.Endpoint? endpoint
---@return string? err
function static_rendezvous.find_endpoint(options)
  local count, id = options.nnodes, options.rdzv_id or "none"
  if (options.node_rank or 0) >= count and options.rdzv_backend ~= "c10d" then
    local err = "--node-rank is %d, but the last of %d nodes is %d"
    return nil, err:format(options.node_rank, count, count - 1)
  elseif (options.rdzv_conf or {}).uses_file then
    local path = options.rdzv_endpoint
      and ("%s.distrun-%s"):format(options.rdzv_endpoint, native.digest(id))
    return path and { path = path, secret = "" },
      not path and "store_type=file needs a path as --rdzv-endpoint" or nil
  end
  if not options.master_addr and not options.rdzv_endpoint and os.getenv "SLURM_JOB_ID" then
    io.stderr:write(
      "distrun: warning: --nnodes waits for a distrun on each node, here at 127.0.0.1; ",
      "without it, one distrun uses all nodes of the allocation\n"
    )
  end
  local host, port = options.master_addr or "127.0.0.1", options.master_port or MASTER_PORT
  if options.rdzv_endpoint then
    local named, number = net_address.split_endpoint(options.rdzv_endpoint)
    if not named then
      return nil, "--rdzv-endpoint is a path, which needs --rdzv-conf store_type=file"
    end
    host, port = named, number or endpoints.RENDEZVOUS_PORT
  end
  if port == 0 or options.hosts then
    return nil, "--nnodes needs a port that all nodes know, and takes no list of hosts"
  end
  return endpoints.public(host, port, id)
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
    places = hosts,
    nodes = nodes,
    listener = listener,
  }
end

---The first node to post its endpoint in the file is the owner. Any other reads the endpoint from there.
---@param options distrun.JobOptions
---@param endpoint distrun.Endpoint which is filled in
---@return distrun.Link? socket nil, without an error, if another process is the owner
---@return string? err
local function race_for_file(options, endpoint)
  local path = assert(endpoint.path)
  local socket, own = endpoints.listen_privately(options.iface)
  if not socket then
    return nil, own --[[@as string]]
  end
  local draft = path .. "." .. native.random_id()
  local err = file.write(draft, endpoints.format(own --[[@as distrun.Endpoint]]), true)
  local is_first, link_err = uv.fs_link(draft, path)
  os.remove(draft)
  local posted = endpoints.parse((file.read_text(path)))
  if not is_first then
    socket:close()
  end
  if not posted then
    return nil, err or ("cannot meet in %s: %s"):format(path, link_err)
  end
  endpoint.addresses, endpoint.port, endpoint.secret = posted.addresses, posted.port, posted.secret
  return is_first and socket or nil
end

---A name may begin to resolve only after its host has started, as that of a pod does.
---@param options distrun.JobOptions
---@param host string
local function wait_for_name(options, host)
  local check_deadline = deadlines.for_setup(options, function()
    return ("the name %s to resolve"):format(host)
  end)
  while host ~= native.hostname() and not uv.getaddrinfo(host) do
    check_deadline()
    native.sleep(POLL_INTERVAL)
  end
end

---@param endpoint distrun.Endpoint
---@return boolean has_come
local function wait_for_node_0(endpoint)
  local deadline = native.now() + NODE_0_HEAD_START
  while native.now() < deadline do
    local link = native.connect(endpoint.addresses, endpoint.port, deadline)
    if link then
      link:close()
      return true
    end
    native.sleep(POLL_INTERVAL)
  end
  return false
end

---Whether this node is to listen. Without a --node-rank, and with c10d, that is a node on the endpoint's
---host.
---@param options distrun.JobOptions
---@param endpoint distrun.Endpoint
---@return "must"|"may"|"no"
local function decide_to_listen(options, endpoint)
  local node, is_host = options.node_rank, (options.rdzv_conf or {}).is_host
  if node and options.rdzv_backend ~= "c10d" then
    return node == 0 and "must" or "no"
  elseif is_host ~= nil then
    return is_host and "must" or "no"
  end
  wait_for_name(options, endpoint.addresses[1])
  if not net_address.is_own(endpoint.addresses[1]) then
    return "no"
  end
  return (node or 0) > 0 and wait_for_node_0(endpoint) and "no" or "may"
end

---@param options distrun.JobOptions
---@param endpoint distrun.Endpoint
---@param is_program boolean
---@return distrun.Cluster? cluster nil, without an error, if another process is the owner
---@return string? err
function static_rendezvous.try_to_own(options, endpoint, is_program)
  -- torchrun's users often write localhost on the first node, and its address on the others. A
  -- program's store listens everywhere in any case.
  endpoint.is_everywhere = is_program or not endpoint.is_unauthenticated
  local duty = endpoint.path and "must" or decide_to_listen(options, endpoint)
  local socket, err
  if endpoint.path then
    socket, err = race_for_file(options, endpoint)
  elseif duty ~= "no" then
    socket, err = endpoints.listen(endpoint)
  end
  if socket then
    local cluster = static_rendezvous.new_cluster(options, Listener.new(socket, endpoint))
    -- Nodes without fixed numbers may come at any time, and need the port for that.
    local has_fixed_nodes = options.node_rank
      and options.rdzv_backend ~= "c10d"
      and not options.min_nodes
    cluster.shares_port = is_program and not endpoint.path and has_fixed_nodes or false
    return cluster
  end
  return nil, duty == "must" and err or nil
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
