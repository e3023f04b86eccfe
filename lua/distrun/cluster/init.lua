-- The other nodes of a job, as its owner sees them. Each has an agent (agent.lua), with an encrypted
-- link to the owner. This file starts and admits the agents; agent_rpc.lua sends them requests.
local Listener = require "distrun.net.listener"
local deadlines = require "distrun.net.deadline"
local defaults = require "distrun.util.defaults"
local endpoints = require "distrun.net.endpoint"
local exit_status = require "distrun.util.exit_status"
local failure = require "distrun.util.failure"
local job_options = require "distrun.plan.options"
local lazy = require "distrun.util.lazy"
local lists = require "distrun.util.lists"
local native = require "distrun.native"
local net_address = require "distrun.net.address"
local protocol = require "distrun.net.protocol"
local ranks = require "distrun.util.ranks"

local remote_start = lazy "distrun.cluster.remote_start"
local report_files = lazy "distrun.report.files"

---@class distrun.Node
---@field link? distrun.Link to its agent, once that has joined
---@field host? string what the node calls itself
---@field address? string
---@field remote_command? distrun.RemoteCommand the ssh or srun that runs its agent

---A node's name is its host's name where the owner starts the nodes, and otherwise its number.
---@class distrun.Cluster
---@field mode distrun.LaunchMode
---@field options distrun.JobOptions
---@field own_name string the name of the owner's node
---@field hosts? distrun.Host[] for a job that names none
---@field places? distrun.Host[] all that nodes of the user may take; an elastic job has only some as `hosts`
---@field spare_nodes distrun.Node[] the nodes of the user that wait for a place
---@field join_timeout? number in place of the options', while a host that does not join can be replaced
---@field host_of_name? table<string, distrun.Host> where the owner starts the nodes
---@field nodes table<string, distrun.Node> the others, by name
---@field listener? distrun.Listener
---@field shares_port? boolean a program gets the listener's port as MASTER_PORT, for as long as it runs
---@field external? distrun.ExternalRanks
---@field address? string at which the other nodes reach the owner
---@field supervisor_links table<string, distrun.Link|false> by token; false while one is awaited
---@field abandoned_remote_commands distrun.RemoteCommand[] those of dropped nodes that are still to be reaped
---@field blamed? string[] the nodes that the latest error was about
---@field interruption? string why every wait for nodes is to fail
---@field has_waited? boolean
---@field last_report? string of the latest job that has failed
local Cluster = {}
Cluster.__index = Cluster

-- How long ssh or srun gets to end by itself once the job is over.
local SHUTDOWN_TIMEOUT = 2
local NAMES_SHOWN = 20

---@param fields table `mode`, `options`, `own_name`, and those of the optional fields that are known
---@return distrun.Cluster
function Cluster.new(fields)
  fields.nodes, fields.spare_nodes = fields.nodes or {}, {}
  fields.supervisor_links, fields.abandoned_remote_commands = {}, {}
  return setmetatable(fields, Cluster)
end

---What reports call a node.
---@param name string
---@return string
function Cluster:host_of(name)
  if self.mode.owner_starts_nodes and name ~= "" then
    return name
  elseif name == self.own_name then
    return native.hostname()
  end
  return self.nodes[name].host or ("node " .. name)
end

---What errors call some nodes.
---@param names string[]
---@return string
function Cluster:describe(names)
  if self.mode.owner_starts_nodes then
    local listed = table.concat(names, ", ", 1, math.min(#names, NAMES_SHOWN))
    return #names > NAMES_SHOWN and ("%s and %d more"):format(listed, #names - NAMES_SHOWN)
      or listed
  elseif #names == 1 then
    local host = self.nodes[names[1]].host
    return "node " .. names[1] .. (host and " (" .. host .. ")" or "")
  end
  local numbers = {}
  for i, name in ipairs(names) do
    numbers[i] = tonumber(name)
  end
  table.sort(numbers)
  return "nodes " .. ranks.format(numbers)
end

---The address at which the other nodes reach a node.
---@param name string
---@return string
function Cluster:address_of(name)
  if self.options.iface and not self.address then
    self.address = net_address.address_of(self.options.iface)
  end
  local own = self.address or "127.0.0.1"
  local address = self.nodes[name] and self.nodes[name].address
  -- A node on the owner's host may have called over loopback, which other hosts cannot use.
  if not address or net_address.is_loopback(address) and not net_address.is_loopback(own) then
    return own
  end
  return address
end

---@param name? string
---@return boolean is_vacant the job has such a node, and its agent has not joined or has gone since
function Cluster:is_vacant(name)
  local node = self.nodes[name]
  return node ~= nil and (not node.link or node.link:is_broken())
end

---@return string? name of the first node that is vacant
function Cluster:find_vacancy()
  for _, host in ipairs(self.places or {}) do
    if self:is_vacant(host.name) then
      return host.name
    end
  end
  return nil
end

---Gives the vacant places to the spares that have waited longest.
function Cluster:seat_spares()
  while self.spare_nodes[1] and self:find_vacancy() do
    local name = self:find_vacancy() --[[@as string]]
    self:drop(name)
    self.nodes[name] = table.remove(self.spare_nodes, 1)
  end
end

---@return string[]? hosts those that the latest error was about
function Cluster:blamed_hosts()
  local hosts = self.blamed and {}
  for i, name in ipairs(self.blamed or {}) do
    hosts[i] = self:host_of(name)
  end
  return hosts
end

---@return boolean whether a node that the user starts now has missed the first attempt
function Cluster:is_elastic_and_running()
  return self.places ~= nil and self.has_waited == true and self.options.min_nodes ~= nil
end

---@param join distrun.Message a join_node
---@return string? name nil, without an error, for a spare
---@return string? err
function Cluster:assign_name(join)
  if self.places and join.node_count ~= #self.places then
    return nil, ("node 0 has --nnodes %d, and this node another number"):format(#self.places)
  elseif self:is_elastic_and_running() and (self.options.max_restarts or 0) == 0 then
    return nil, "the job has begun without this node, and has no --max-restarts to take it in"
  elseif self:is_vacant(join.name) then
    return join.name
  elseif join.name and self.options.rdzv_backend ~= "c10d" then -- c10d needs no numbers.
    return nil, ("the job has its node %s already"):format(join.name)
  end
  local name = self:find_vacancy()
  return name,
    not name and (self.options.max_restarts or 0) == 0 and "the job has all its nodes already"
      or nil
end

---@param link distrun.Link
---@param hello distrun.Message
---@param join distrun.Message
function Cluster:on_join(link, hello, join)
  if join.kind == "join_supervisor" and self.supervisor_links[join.token] == false then
    self.supervisor_links[join.token] = link
    return
  end
  local name, err
  if join.kind == "join_node" then
    name, err = self:assign_name(join)
  end
  if err or join.kind ~= "join_node" then
    local text = ("distrun: %s\n"):format(err or "the job has begun without this process")
    return protocol.send_result(link, { status = exit_status.USAGE, text = text })
  end
  local node = self.nodes[name] or {}
  if node.link then
    node.link:close()
  elseif not name then
    table.insert(self.spare_nodes, node)
  end
  node.link, node.host, node.address = link, hello.host, hello.address
  link:set_heartbeat(self.options.heartbeat or defaults.HEARTBEAT)
  link:send("node_admitted", {
    options = job_options.select(self.options, "from_owner"),
    is_spare = not name or self:is_elastic_and_running(),
  })
  if not self.options.iface and (not self.address or net_address.is_loopback(self.address)) then
    self.address = link:ends()
  end
end

function Cluster:check_interruption()
  if self.interruption then
    self.blamed = nil
    failure.raise("error", "%s", self.interruption)
  end
end

---Admits callers until `is_ready` holds for all of these nodes. It raises a failure at the timeout.
---@param names string[]
---@param describe fun(nodes: string): string says what is awaited of the nodes that are not ready
---@param is_ready fun(name: string): any
function Cluster:await(names, describe, is_ready)
  if #names == 0 then
    return
  end
  local limits = self.join_timeout
    and job_options.merge(self.options, { rdzv_conf = { timeout = self.join_timeout } })
  local check_deadline = deadlines.for_setup(limits or self.options, function()
    self.blamed = names
    return describe(self:describe(names))
  end)
  local function is_done()
    self:check_interruption()
    local missing, links = {}, {}
    for _, name in ipairs(names) do
      if not is_ready(name) then
        missing[#missing + 1] = name
        links[#links + 1] = self.nodes[name].link
      end
    end
    names = missing
    return #missing == 0, links
  end
  assert(self.listener):admit_until(is_done, check_deadline, function(link, hello, join)
    self:on_join(link, hello, join)
  end)
  self.blamed = nil
end

---Listens for the agents that the owner is about to start.
---@return distrun.Listener
function Cluster:listen()
  local host, port = net_address.split_endpoint(self.options.rdzv_endpoint or "")
  local iface = self.options.iface
  if iface and not net_address.address_of(iface) then -- A login node may lack that interface.
    iface = nil
  end
  local socket, endpoint = endpoints.listen_privately(iface, port)
  if not socket then
    failure.raise("error", "%s", endpoint)
  end
  ---@cast endpoint distrun.Endpoint
  if host then
    endpoint.addresses = { host }
  end
  return Listener.new(assert(socket), endpoint)
end

---Takes the port back from the ranks of an attempt that has ended.
function Cluster:listen_again()
  local endpoint = assert(self.listener).endpoint
  self.listener:close()
  local socket, err = endpoints.listen(endpoint)
  if not socket then
    failure.raise("error", "%s", err)
  end
  self.listener = Listener.new(assert(socket), endpoint)
end

---Starts an agent on each of these nodes, unless one is already starting there.
---@param names string[]
function Cluster:start_agents(names)
  names = lists.filter(names, function(name)
    local remote_command = self.nodes[name] and self.nodes[name].remote_command
    return not (remote_command and remote_command.pid)
  end)
  if #names == 0 then
    return
  end
  self.listener = self.listener or self:listen()
  local endpoint = self.listener.endpoint
  local hosts = {}
  for i, name in ipairs(names) do
    hosts[i] = self.host_of_name[name]
  end
  local start = self.mode.name == "srun" and remote_start.srun or remote_start.ssh
  for name, remote_command in next, start(hosts, self.options, endpoint) do
    self.nodes[name] = { remote_command = remote_command }
  end
end

---Raises a failure if the ssh or srun of a node has ended, though its agent has not joined.
---@param name string
function Cluster:check_remote_command(name)
  local remote_command = self.nodes[name].remote_command
  local status = remote_command and remote_start.poll(remote_command)
  if not remote_command or not status then
    return
  end
  self.blamed = { name }
  local err = ("cannot start distrun on %s: %s exited with status %d"):format(
    name,
    remote_command.program,
    status
  )
  if status == exit_status.NOT_FOUND then
    err = err .. "; if distrun is elsewhere on that host, --remote-distrun names it"
  end
  failure.raise("error", "%s", err)
end

---Where the user starts the nodes, a node that was cut off during the wait for others may be replaced.
---@param names string[] nodes that have joined
---@return string[] dropped
function Cluster:drop_cut_off(names)
  if self.mode.name ~= "static" then
    return {}
  end
  local dropped = lists.filter(names, function(name)
    local link = assert(self.nodes[name].link)
    return link:is_broken() and link:was_silent()
  end)
  for _, name in ipairs(dropped) do
    self:drop(name)
  end
  return dropped
end

---Makes sure that each of these nodes, but for the owner's, has an agent that has joined.
---@param names string[]
---@return string[] others the names without the owner's
function Cluster:wait_for_agents(names)
  local others = lists.filter(names, function(name)
    return name ~= self.own_name
  end)
  local absent = lists.filter(others, function(name)
    return not (self.nodes[name] and self.nodes[name].link)
  end)
  if #absent > 0 and self.options.report and not self.has_waited then
    -- The wait may be long, and an earlier job's report must not pass for this one's meanwhile.
    report_files.begin { report = self.options.report }
  end
  self.has_waited = true
  if self.mode.owner_starts_nodes then
    self:start_agents(absent)
  end
  while #absent > 0 do
    self:await(absent, function(nodes)
      local copying = lists.filter(assert(self.blamed), function(name)
        return (self.nodes[name].remote_command or {}).has_begun_copy
      end)
      local hint = "; distrun was missing on %s, and its copy over ssh may be slow"
      return ("%s to join %s%s"):format(
        nodes,
        endpoints.describe(self.listener.endpoint),
        copying[1] and hint:format(self:describe(copying)) or ""
      )
    end, function(name)
      if not self.nodes[name].link then
        self:check_remote_command(name)
      end
      return self.nodes[name].link
    end)
    absent = self:drop_cut_off(others)
  end
  return others
end

---Forgets a node that is lost, so that a restart starts or awaits its agent anew.
---@param name string
function Cluster:drop(name)
  local node = self.nodes[name]
  if node.link then
    node.link:close()
    node.link = nil
  end
  if self.mode.name == "ssh" and node.remote_command then
    remote_start.finish(node.remote_command, 0)
  elseif node.remote_command then -- One srun serves several nodes, so it must go on until the job ends.
    table.insert(self.abandoned_remote_commands, node.remote_command)
    node.remote_command = nil
  end
end

---Lets a node go, so that another can take its place in a restart.
---@param name string
---@param reason string what has happened to the node
function Cluster:dismiss(name, reason)
  local link = self.nodes[name] and self.nodes[name].link
  if link then
    protocol.send_result(link, {
      status = exit_status.of_signal(native.signals.TERM),
      text = ("distrun: this node %s and has left the job, which goes on without it\n"):format(
        reason
      ),
    })
    self:drop(name)
  end
end

---Drops the nodes that the latest error was about.
---@return table<string, true>? names nil if it was about none
function Cluster:drop_blamed()
  local names = {}
  for _, name in ipairs(self.blamed or {}) do
    names[name] = true
    if self.nodes[name] then
      self:drop(name)
    end
  end
  self.blamed = nil
  return next(names) and names
end

---Tells every node how the job has ended, and waits for the processes that the owner has started.
---@param result distrun.JobResult
function Cluster:shutdown(result)
  if result.status ~= 0 and not result.text then
    result.text = self.last_report
  end
  for _, node in next, self.nodes do
    if node.link then
      -- Nobody watches an agent that the owner has started, so it ends quietly.
      protocol.send_result(node.link, self.mode.owner_starts_nodes and { status = 0 } or result)
    end
  end
  for _, node in ipairs(self.spare_nodes) do
    protocol.send_result(node.link, result)
  end
  if self.listener then
    self.listener:close()
  end
  if self.listener and self.listener.endpoint.path then
    os.remove(self.listener.endpoint.path)
  end
  local deadline = native.now() + SHUTDOWN_TIMEOUT
  for _, node in next, self.nodes do
    if node.remote_command then
      local will_end = node.link or self.mode.name == "srun"
      remote_start.finish(node.remote_command, will_end and deadline or 0)
    end
  end
  for _, remote_command in ipairs(self.abandoned_remote_commands) do
    remote_start.finish(remote_command, deadline)
  end
  if self.external then
    self.external:shutdown(result)
  end
end

return Cluster
