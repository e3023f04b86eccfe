-- The requests that a job's owner sends to the agents of its other nodes.
local bundle = require "distrun.rank.bundle"
local failure = require "distrun.util.failure"
local job_options = require "distrun.plan.options"
local lazy = require "distrun.util.lazy"
local logs = require "distrun.job.logs"
local native = require "distrun.native"
local node_plan = require "distrun.plan.node_plan"
local protocol = require "distrun.net.protocol"
local script = require "distrun.rank.script"

local uv = lazy "luv"

local agent_rpc = {}

local KEY_BYTES = 32

---Takes a message from a node's agent if one has come. It raises a failure if the agent has gone.
---@param cluster distrun.Cluster
---@param name string
---@return distrun.Message?
local function poll_agent(cluster, name)
  local message, reason = protocol.receive(cluster.nodes[name].link, 0)
  if reason == "closed" then
    cluster:drop(name)
    cluster.blamed = { name }
    failure.raise("peer_failed", "%s has left the job before it began", cluster:describe { name })
  end
  return message
end

---Sends a request to each of these nodes but the owner's, and waits for all answers.
---@param cluster distrun.Cluster
---@param names string[]
---@param kind string
---@param fields_for fun(name: string): table
---@return table<string, distrun.Message> answers by name
---@return string? err that of the first node whose request has failed
local function call(cluster, names, kind, fields_for)
  local others, answers = cluster:wait_for_agents(names), {}
  for _, name in ipairs(others) do
    cluster.nodes[name].link:send(kind, fields_for(name))
  end
  cluster:await(others, function(nodes)
    return "an answer from " .. nodes
  end, function(name)
    answers[name] = poll_agent(cluster, name)
    return answers[name]
  end)
  for _, name in ipairs(others) do
    if answers[name].kind == "request_failed" then
      cluster.blamed = { name }
      return {}, ("on %s: %s"):format(cluster:describe { name }, answers[name].reason)
    end
  end
  return answers
end

---A node with a command line of its own may be a stranger's, and --env may hold a credential.
---@param mode distrun.LaunchMode
---@param options distrun.JobOptions
---@return distrun.JobOptions
local function options_for_agents(mode, options)
  if mode.owner_starts_nodes then
    return node_plan.pack_options(options)
  end
  return job_options.select(options, "from_owner")
end

---@param cluster distrun.Cluster
---@param options distrun.JobOptions
---@param targets distrun.DiscoveryTargets
---@return table<string, distrun.Inventory> inventories by name, without the owner's
---@return string? err
function agent_rpc.query_inventories(cluster, options, targets)
  local answers, err = call(cluster, targets.names, "query_inventory", function(name)
    return {
      options = options_for_agents(cluster.mode, options),
      roles = cluster.mode.owner_starts_nodes and node_plan.pack_roles(targets.roles[name]) or {},
      run_time = logs.run_time(),
    }
  end)
  local inventories = {}
  for name, answer in next, answers do
    inventories[name] = answer.inventory
    inventories[name].label = cluster:describe { name }
  end
  return inventories, err
end

---@param cluster distrun.Cluster
---@param name string
---@param wanted? integer
---@return integer? port
---@return string? err
function agent_rpc.find_port(cluster, name, wanted)
  local answers, err = call(cluster, { name }, "find_port", function()
    return { port = wanted }
  end)
  return answers[name] and answers[name].port, err
end

---The wall clock less the monotonic clock. The nodes' traces are aligned by it.
---@return number microseconds
function agent_rpc.clock_base()
  local seconds, microseconds = uv.gettimeofday()
  return seconds * 1e6 + microseconds - native.now() * 1e6
end

---Lets ranks on another host require what they could require here.
---@param plan distrun.Plan
---@param request? distrun.Request
---@return distrun.SearchPaths
local function bundle_search_paths(plan, request)
  local source = request and request.script
  local sources = { source or { text = script.current.text or "" } }
  for _, role in ipairs(plan.program.roles or {}) do
    if role.request and role.request.script then
      table.insert(sources, role.request.script)
    end
  end
  local paths = script.search_paths()
  paths.folder = source and source.folder or paths.folder
  paths.modules = bundle(sources)
  return paths
end

---The fields of start_node that are the same for all nodes.
---@param plan distrun.Plan
---@param request? distrun.Request
---@return table
local function describe_world(plan, request)
  local fields = { options = options_for_agents(plan.mode, plan.options), has_terminal = false }
  if plan.mode.owner_starts_nodes then
    fields.program = node_plan.pack_program(plan.program)
    fields.request = request
    fields.search_paths = bundle_search_paths(plan, request)
    fields.has_terminal, fields.terminal_size = native.is_terminal(1), native.terminal_size()
  elseif request and request.call then -- Such a node has its own script, and takes no code.
    fields.request = request
  end
  return fields
end

---Has each agent start its node's part of a world. An agent answers by calling the owner once more,
---and both sides hand that second link to their supervisors.
---@param cluster distrun.Cluster
---@param plan distrun.Plan
---@param request? distrun.Request
---@return distrun.PeerLinks
function agent_rpc.start_nodes(cluster, plan, request)
  local names, layouts = plan.layout.names, node_plan.pack_layouts(plan.layout)
  local others, fields, tokens = cluster:wait_for_agents(names), describe_world(plan, request), {}
  fields.hub_node, fields.key = plan.node or #names, assert(uv.random(KEY_BYTES))
  for index, name in ipairs(names) do
    if name ~= cluster.own_name then
      tokens[name] = native.random_id()
      cluster.supervisor_links[tokens[name]] = false
      fields.token, fields.node, fields.address = tokens[name], index - 1, cluster:address_of(name)
      fields.layout, fields.clock_base_us = layouts[index], agent_rpc.clock_base()
      cluster.nodes[name].link:send("start_node", fields)
    end
  end
  cluster:await(others, function(nodes)
    return nodes .. " to start"
  end, function(name)
    local link, token = assert(cluster.nodes[name].link), tokens[name]
    if cluster.supervisor_links[token] then
      return true
    elseif not plan.has_restarts then
      poll_agent(cluster, name)
    elseif protocol.has_closed(link) then
      -- The hub finds this link closed too, and so the attempt fails as for any node that is lost.
      cluster.supervisor_links[token] = link
    end
    return cluster.supervisor_links[token]
  end)
  local links = {}
  for index, name in ipairs(names) do
    links[index - 1] = tokens[name] and cluster.supervisor_links[tokens[name]]
  end
  cluster.supervisor_links = {}
  if plan.mode.has_external_ranks then
    -- External ranks run only once, and the next job of the same launch may want this port.
    cluster.listener:close()
    cluster.external:note_start(plan)
  elseif cluster.shares_port then
    cluster.listener:close()
  end
  return {
    links = links,
    hub_node = fields.hub_node,
    key = fields.key,
    is_unauthenticated = cluster.listener and cluster.listener.endpoint.is_unauthenticated,
    on_node_lost = function(node)
      cluster:drop(names[node + 1])
    end,
  }
end

return agent_rpc
