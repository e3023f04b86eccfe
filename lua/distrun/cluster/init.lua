-- The nodes of a job, as its owner sees them. Each other node has an agent (agent.lua), with which the
-- owner plans. To run a plan, each agent calls once more, and both sides hand that link, the tie, to
-- their supervisors.
local deadlines = require "distrun.net.deadline"
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local net_address = require "distrun.net.address"
local ranks = require "distrun.util.ranks"
local remote_start = require "distrun.cluster.remote_start"
local runtime = require "distrun.process.runtime"
local secure_link = require "distrun.net.secure_link"

local report_files = lazy "distrun.report.files"

---@class distrun.Node
---@field link? distrun.Link to its agent
---@field host? string what it calls itself
---@field address? string
---@field starter? distrun.Starter

---@class distrun.Cluster
---@field kind "ssh"|"srun"|"met"|"launched" met nodes were started by the user; see meeting.lua
---@field is_led boolean we start the agents, which take all from us
---@field options distrun.JobOptions
---@field hosts? distrun.Host[] those of a job that names none
---@field own? string this host's name among them
---@field address? string ours
---@field nodes table<string, distrun.Node> by name
---@field door? distrun.Door
---@field invitation? distrun.Invitation
---@field ties table<string, distrun.Link|false> by the token that each was given
---@field guests? distrun.Guests the processes of another launcher
---@field blamed? string[] the nodes that the latest failure or refusal was about
---@field has_gathered? boolean
---@field report? string of the latest job
local Cluster = {}
Cluster.__index = Cluster

local PARTING_SECONDS, LOOK_SECONDS = 2, 0.05

---Makes it the cluster of this process, until it is dismissed.
---@param fields table
---@return distrun.Cluster
function Cluster.new(fields)
  fields.nodes, fields.ties = fields.nodes or {}, {}
  fields.is_led = fields.kind == "ssh" or fields.kind == "srun"
  runtime.cluster = setmetatable(fields, Cluster)
  return runtime.cluster
end

---@param name string
---@return boolean
function Cluster:is_own(name)
  if self.kind == "ssh" and not self.own and not self.options.ssh then
    local host = native.hostname()
    self.own = (
      name == host
      or name == host:match "^[^.]*"
      or name == "localhost"
      or name == "127.0.0.1"
    )
        and name
      or nil
  end
  return name == self.own or name == "" -- a role without hosts, in a job without any
end

---What reports call a node.
---@param name string
---@return string
function Cluster:host_of(name)
  return self.is_led and name
    or name == self.own and native.hostname()
    or (self.nodes[name] or {}).host
    or "node " .. name
end

---@param names string[]
---@return string
function Cluster:describe(names)
  if self.is_led then
    return table.concat(names, ", ", 1, math.min(#names, 20))
      .. (#names > 20 and (" and %d more"):format(#names - 20) or "")
  end
  local numbers = {}
  for i, name in ipairs(names) do
    numbers[i] = tonumber(name)
  end
  table.sort(numbers)
  local host = #names == 1 and (self.nodes[names[1]] or {}).host
  return (#names == 1 and "node " or "nodes ")
    .. ranks.format(numbers)
    .. (host and " (" .. host .. ")" or "")
end

---A node that is on our own host may have called over loopback, which the others cannot.
---@param name string
---@return string
function Cluster:address_of(name)
  self.address = self.address or self.options.iface and net_address.address_of(self.options.iface)
  local address = not self:is_own(name) and self.nodes[name].address
  return address
      and not (net_address.is_loopback(address) and not net_address.is_loopback(
        self.address or "::1"
      ))
      and address
    or self.address
    or "127.0.0.1"
end

---@param link distrun.Link
---@param status integer
---@param text? string
function Cluster.turn_away(link, status, text)
  secure_link.send(link, { kind = "verdict", status = status, text = text })
  link:close()
end

---@param greeting table
---@return string? name
---@return string? refusal
function Cluster:seat(greeting)
  if self.kind == "met" and greeting.node_count ~= #self.hosts then
    return nil, ("node 0 has --nnodes %d, and this node another number"):format(#self.hosts)
  end
  for i = 2, not greeting.name and #(self.hosts or {}) or 0 do
    greeting.name = greeting.name
      or not (self.nodes[self.hosts[i].name] or {}).link and self.hosts[i].name
      or nil
  end
  local node = self.nodes[greeting.name]
  if not node or node.link and select(2, secure_link.receive(node.link, 0)) ~= "closed" then
    return nil,
      greeting.name and ("the job has its node %s already"):format(greeting.name)
        or "the job has all its nodes already"
  end
  return greeting.name
end

---@param link distrun.Link
---@param greeting table
function Cluster:admit(link, greeting)
  if greeting.version ~= native.version then
    local refusal = "%s runs distrun %s, but %s runs %s; all nodes need the same version"
    refusal = refusal:format(greeting.host, greeting.version, native.hostname(), native.version)
    Cluster.turn_away(link, 1, "distrun: " .. refusal .. "\n")
    self.blamed = { greeting.name }
    deadlines.fail("error", "%s", refusal)
  elseif greeting.token and self.ties[greeting.token] == false then
    self.ties[greeting.token] = link
    return
  end
  local name, refusal
  if greeting.purpose == "node" then
    name, refusal = self:seat(greeting)
  end
  if not name then
    refusal = refusal or "the job has begun without this process"
    return Cluster.turn_away(link, 2, ("distrun: %s\n"):format(refusal))
  end
  local node, own = self.nodes[name], link:ends()
  node.link, node.host, node.address = link, tostring(greeting.host), tostring(greeting.address)
  if not self.options.iface and (not self.address or net_address.is_loopback(self.address)) then
    self.address = own
  end
end

---Attends the door until `is_missing` holds for none of the nodes.
---@param names string[]
---@param what string like "%s to join"
---@param is_missing fun(name: string): boolean
---@param is_watched? boolean their agents may speak meanwhile
function Cluster:await(names, what, is_missing, is_watched)
  local check = deadlines.begin(self.options, function()
    self.blamed = names
    return what:format(self:describe(names))
  end)
  while true do
    local missing, links = {}, {}
    for _, name in ipairs(names) do
      missing[#missing + 1] = is_missing(name) and name or nil
      links[#links + 1] = is_watched and missing[#missing] == name and self.nodes[name].link or nil
    end
    names = missing
    if not names[1] then
      self.blamed = nil
      return
    end
    assert(self.door):attend(
      math.min(check(), native.now() + LOOK_SECONDS),
      links,
      function(link, greeting)
        self:admit(link, greeting)
      end
    )
  end
end

---@param names string[]
function Cluster:start_agents(names)
  if not self.door then
    local host, port = net_address.split_endpoint(self.options.rdzv_endpoint or "")
    local iface = self.options.iface -- a login node may lack it
    local listener, invitation =
      net_address.invite(iface and net_address.address_of(iface) and iface, port)
    if not listener then
      deadlines.fail("error", "%s", invitation)
    end
    ---@cast invitation distrun.Invitation
    invitation.addresses = host and { host } or invitation.addresses
    self.door, self.invitation = secure_link.open_door(assert(listener), invitation), invitation
  end
  local shared = self.kind == "srun" and remote_start.srun(names, self.options, self.invitation)
  for _, name in ipairs(names) do
    self.nodes[name] = { starter = shared or remote_start.ssh(name, self.options, self.invitation) }
  end
end

---Has the agents of these nodes join, unless they have.
---@param names string[]
---@return string[] others those that are not our own
function Cluster:gather(names)
  local others, absent, unstarted = {}, {}, {}
  for _, name in ipairs(names) do
    if not self:is_own(name) then
      others[#others + 1] = name
      local node = self.nodes[name] or {}
      absent[#absent + 1] = not node.link and name or nil
      unstarted[#unstarted + 1] = not node.link and not (node.starter or {}).pid and name or nil
    end
  end
  if absent[1] and self.options.report and not self.has_gathered then -- that may take long
    report_files.begin { report = self.options.report }
  end
  self.has_gathered = true
  if unstarted[1] and self.is_led then
    self:start_agents(unstarted)
  end
  local place = absent[1] and self.invitation and " " .. secure_link.describe(self.invitation) or ""
  self:await(absent, "%s to join" .. place:gsub("%%", "%%%%"), function(name)
    local node = self.nodes[name]
    local status = not node.link and node.starter and remote_start.poll(node.starter)
    if status then
      self.blamed = { name }
      local hint = status == 127
          and "; if distrun is elsewhere on that host, --remote-distrun names it"
        or ""
      deadlines.fail(
        "error",
        "cannot start distrun on %s: %s exited with status %d%s",
        name,
        node.starter.program,
        status,
        hint
      )
    end
    return not node.link
  end)
  return others
end

---@param name string
---@return table? message from its agent, if one has come
function Cluster:listen_to(name)
  local message, obstacle = secure_link.receive(self.nodes[name].link, 0)
  if obstacle == "closed" then
    self:drop(name)
    self.blamed = { name }
    deadlines.fail("peer_failed", "%s has left the job before it began", self:describe { name })
  end
  return message
end

---Asks the agents of those nodes that are not our own.
---@param names string[]
---@param question fun(name: string): table
---@return table<string, table> answers
---@return string? refusal the first node's
function Cluster:ask(names, question)
  local others, answers = self:gather(names), {}
  for _, name in ipairs(others) do
    secure_link.send(self.nodes[name].link, question(name))
  end
  self:await(others, "an answer from %s", function(name)
    answers[name] = self:listen_to(name)
    return not answers[name]
  end, true)
  for _, name in ipairs(others) do
    if answers[name].refusal then
      self.blamed = { name }
      return answers, ("on %s: %s"):format(self:describe { name }, answers[name].refusal)
    end
  end
  return answers
end

---Has the agents start their part of a plan.
---@param names string[]
---@param order fun(name: string): table
---@return table<string, distrun.Link> ties
function Cluster:tie(names, order)
  local others, tokens, ties = self:gather(names), {}, {}
  for _, name in ipairs(others) do
    local message = order(name)
    message.token = native.random_id()
    tokens[name], self.ties[message.token] = message.token, false
    secure_link.send(self.nodes[name].link, message)
  end
  self:await(others, "%s to start", function(name)
    ties[name] = self.ties[tokens[name]] or self:listen_to(name) and nil
    return not ties[name]
  end, true)
  self.ties = {}
  if self.guests and self.guests.are_ranks then -- they run once, and the port may be wanted again
    assert(self.door):close()
  end
  return ties
end

---Forgets a node that is lost, so that a restart starts or awaits it anew.
---@param name string
function Cluster:drop(name)
  local node = self.nodes[name]
  if node.link then
    node.link:close()
    node.link = nil
  end
  if self.kind == "ssh" then
    remote_start.finish(node.starter, 0)
  elseif node.starter then -- which the other nodes share
    self.nodes[name .. " before"], node.starter = { starter = node.starter }, nil
  end
end

---Gives up the nodes that the latest failure or refusal was about.
---@return table<string, true>? names
function Cluster:take_blamed()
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

---Tells every node how the job has ended, and waits for what we have started.
---@param status integer
---@param text? string
function Cluster:dismiss(status, text)
  runtime.cluster = nil
  text = text or status ~= 0 and self.report or nil
  for _, node in next, self.nodes do
    if node.link then
      Cluster.turn_away(node.link, self.is_led and 0 or status, not self.is_led and text or nil)
    end
  end
  if self.door then
    self.door:close()
  end
  local deadline = native.now() + PARTING_SECONDS
  for _, node in next, self.nodes do
    if node.starter then
      remote_start.finish(node.starter, (node.link or self.kind == "srun") and deadline or 0)
    end
  end
  if self.guests then
    self.guests:dismiss(status, text)
  end
end

return Cluster
