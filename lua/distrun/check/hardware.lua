-- The `hardware` test of a check. It reads the state of the GPUs and hosts before the other tests, and
-- again after they have put a load on them. Sites leave ports and NVLinks unused on purpose, so those
-- are compared with the other hosts'.
local dist = require "distrun"
local gpu = require "distrun.check.gpu"
local host_state = require "distrun.check.host_state"
local lists = require "distrun.util.lists"
local native = require "distrun.native"
local ranks = require "distrun.util.ranks"
local size = require "distrun.util.size"
local transport = require "distrun.check.transport"

---@class distrun.HardwareTest
---@field session distrun.CheckSession
---@field first table<integer, table> each rank's first answer
---@field is_reported table<string, true> by rank and message
local Hardware = {}
Hardware.__index = Hardware

-- RDMA locks all memory that it sends from, so it fails or falls back to TCP below about this much.
local LEAST_LOCKED_MEMORY = 2 ^ 30

---@return table answer
local function read_state()
  local answer = { host = dist.local_rank() == 0 and host_state.read() or nil }
  local pci = dist.device_info().pci
  if pci and dist.device_type() == "cuda" then
    answer.gpu, answer.gpu_error = native.read_gpu_health(pci)
  end
  answer.narrow_link = pci and not answer.gpu and host_state.describe_narrow_link(pci) or nil
  return answer
end

---@param rank integer
---@param message string
function Hardware:add_once(rank, message)
  if not self.is_reported[rank .. message] then
    self.is_reported[rank .. message] = true
    self.session:add_finding({ rank }, "hardware", "%s", message)
  end
end

---@param answers table<integer, table>
function Hardware:judge_gpus(answers)
  for rank, answer in pairs(answers) do
    local first = (self.first[rank] or {}).gpu or answer.gpu
    for _, message in ipairs(answer.gpu and gpu.list_faults(answer.gpu, first) or {}) do
      self:add_once(rank, message)
    end
    if answer.narrow_link then
      self:add_once(rank, "its PCIe link is " .. answer.narrow_link)
    end
    if answer.host and answer.host.missing then
      self.session:skip(
        "hardware",
        "the network's state is not read without " .. answer.host.missing
      )
    end
    if answer.gpu_error then
      self.session:skip("hardware", "the GPUs' state is not read: " .. answer.gpu_error)
    end
  end
end

---Other processes are counted before any collective, which may open the GPUs of a rank's peers.
function Hardware:compare_gpus()
  local most_links, sharers, all = 0, {}, self.session.ranks
  for _, rank in ipairs(all) do
    local key = tostring(rank.node) .. tostring(rank.id)
    sharers[key] = (sharers[key] or 0) + 1
  end
  for _, answer in pairs(self.first) do
    most_links = math.max(most_links, answer.gpu and answer.gpu.active_nvlinks or 0)
  end
  for rank, answer in pairs(self.first) do
    local health, own = answer.gpu, all[rank + 1]
    if health and not health.loss and health.active_nvlinks < most_links then
      local text = "%d of its NVLinks are up, where other GPUs have %d"
      self:add_once(rank, text:format(health.active_nvlinks, most_links))
    end
    local ours = sharers[tostring(own.node) .. tostring(own.id)]
    local is_slice = tostring(own.id):find "^MIG" -- NVML counts the processes of all slices.
    if health and not is_slice and health.processes > ours then
      self:add_once(rank, ("%d other process(es) use it"):format(health.processes - ours))
    end
  end
end

---@param answers table<integer, table>
---@return table<integer, distrun.HostState> hosts by their first rank
local function hosts_of(answers)
  local hosts = {}
  for rank, answer in pairs(answers) do
    hosts[rank] = answer.host
  end
  return hosts
end

---@param host distrun.HostState
---@return string[]
local function list_active_ports(host)
  return lists.filter(lists.keys(host.ports), function(name)
    return host.ports[name].state == "ACTIVE"
  end)
end

---Half of the hosts with a better port are enough to make a worse one a finding.
---@param name string
---@param hosts table<integer, distrun.HostState>
function Hardware:compare_port(name, hosts)
  local rates, most_ports = {}, 0
  for _, host in pairs(hosts) do
    most_ports = math.max(most_ports, #list_active_ports(host))
    local port = host.ports[name]
    rates[#rates + 1] = port and port.state == "ACTIVE" and (port.rate or 1) or 0
  end
  table.sort(rates)
  local usual = rates[math.floor(#rates / 2) + 1]
  for rank, host in pairs(hosts) do
    local port, message = host.ports[name], nil
    -- A host that has as many active ports as any other may only have other names for them.
    local is_renamed = not port and #list_active_ports(host) == most_ports
    if port and (port.state == "INIT" or port.state == "ARMED") then
      message = ("it has a link, but stays in %s: no subnet manager has set it up"):format(
        port.state
      )
    elseif usual > 0 and not is_renamed and (not port or port.state ~= "ACTIVE") then
      message = ("it is %s, where most hosts' is ACTIVE"):format(port and port.state or "missing")
    elseif port and port.state == "ACTIVE" and (port.rate or usual) < usual then
      message = ("its rate is %g Gb/s, where most hosts' is %g"):format(port.rate, usual)
    end
    if message then
      self.session:add_host_finding(rank, "hardware", name, "%s", message)
    end
  end
end

---@param name string
---@param hosts table<integer, distrun.HostState>
function Hardware:compare_mtu(name, hosts)
  local mtus = {}
  for rank, host in pairs(hosts) do
    mtus[rank] = host.mtus[name]
  end
  local minority, usual = ranks.find_minority(mtus)
  for _, rank in ipairs(minority) do
    local others = usual and "most hosts' is " .. usual or "other hosts' differs"
    self.session:add_host_finding(
      rank,
      "hardware",
      name,
      "its MTU is %s, where %s",
      mtus[rank],
      others
    )
  end
end

function Hardware:compare_hosts()
  local hosts, ports, interfaces = hosts_of(self.first), {}, {}
  for rank, host in pairs(hosts) do
    table.insert(ports, lists.keys(host.ports))
    table.insert(interfaces, lists.keys(host.mtus))
    for adapter, text in pairs(host.narrow_links) do
      self.session:add_host_finding(rank, "hardware", adapter, "its PCIe link is %s", text)
    end
    local port = list_active_ports(host)[1]
    if port and (host.locked_memory or math.huge) < LEAST_LOCKED_MEMORY then
      local text = "ranks may lock only %s of memory, too little for RDMA (see ulimit -l)"
      self.session:add_host_finding(rank, "hardware", port, text, size.format(host.locked_memory))
    end
  end
  for _, name in ipairs(lists.union(ports)) do
    self:compare_port(name, hosts)
  end
  for _, name in ipairs(lists.union(interfaces)) do
    self:compare_mtu(name, hosts)
  end
end

---@param rank integer
---@param host distrun.HostState
function Hardware:judge_counters(rank, host)
  local earlier = ((self.first[rank] or {}).host or host).ports
  for name, port in pairs(host.ports) do
    for counter, count in pairs(port.counters) do
      local growth = count - (earlier[name] and earlier[name].counters[counter] or count)
      if growth > 0 then
        local text = "its counter %s rose by %d during the check"
        self.session:add_host_finding(rank, "hardware", name, text, counter, growth)
      end
    end
  end
end

---@param answers table<integer, table>
function Hardware:judge_transport(answers)
  local session, other_network = self.session, nil
  for rank, answer in pairs(answers) do
    session.ranks[rank + 1].network = answer.network
    other_network = other_network or answer.network ~= "Socket" and answer.network or nil
  end
  for rank, host in pairs(hosts_of(answers)) do
    local network, port = answers[rank].network, list_active_ports(host)[1]
    if network == "Socket" and (port or other_network) and not answers[rank].shares_devices then
      local reason = port and "this port is active" or "other hosts use " .. other_network
      session:add_host_finding(rank, "hardware", port, "NCCL uses TCP sockets, though %s", reason)
    elseif not network and dist.node_count() > 1 and dist.backend():find "^[nr]ccl$" then
      session:skip("hardware", "NCCL's network is not known, since its log was not ours to read")
    end
  end
end

---Reads the GPUs once more. They throttle only under load, so this follows the `compute` test at once.
function Hardware:after_load()
  if dist.device_type() == "cuda" then
    self:judge_gpus(self.session:step("hardware", "reading the GPUs", read_state))
  end
end

function Hardware:finish()
  local answers = self.session:step("hardware", "reading the hardware again", function()
    local answer = read_state()
    answer.network, answer.shares_devices = transport.read(), os.getenv "NCCL_HOSTID" ~= nil
    return answer
  end)
  self:judge_gpus(answers)
  for rank, host in pairs(hosts_of(answers)) do
    self:judge_counters(rank, host)
  end
  self:judge_transport(answers)
end

---@param session distrun.CheckSession
---@return distrun.HardwareTest
function Hardware.start(session)
  local first = session:step("hardware", "reading the hardware", read_state)
  local self = setmetatable({ session = session, first = first, is_reported = {} }, Hardware)
  self:judge_gpus(first)
  self:compare_gpus()
  self:compare_hosts()
  return self
end

return Hardware
