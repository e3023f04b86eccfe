-- Which node each rank of a world runs on.
local native = require "distrun.native"
local programs = require "distrun.plan.program"
local ranks = require "distrun.util.ranks"

local placement = {}

---@class distrun.PlacedRanks
---@field node_names string[] the name of each rank's node
---@field role_sizes integer[]

-- The host of a role for which neither the options nor the cluster name any. It is the owner's.
local UNNAMED = ""

---@param options distrun.JobOptions those of a role
---@param discovery distrun.Discovery
---@return distrun.Host[]
local function hosts_of(options, discovery)
  return options.hosts or discovery.hosts or { { name = UNNAMED } }
end

---@param options distrun.JobOptions
---@return boolean whether consecutive ranks go to different nodes
local function is_by_node(options)
  return options.map_by ~= nil and options.map_by.unit == "node" and not options.map_by.count
end

---@param host distrun.Host
---@param discovery distrun.Discovery
---@return string
local function node_name_of(host, discovery)
  return host.name == UNNAMED and discovery.own_name or host.name
end

---Gives ranks to the hosts in turn.
---@param counts integer[] for each host, which are changed
---@param limits number[] for each host
---@param total integer
---@param skipped integer how many turns have passed already
---@return integer left those for which there was no room
local function deal(counts, limits, total, skipped)
  local has_room = true
  while total > 0 and has_room do
    has_room = false
    for turn = 0, #limits - 1 do
      local i = (turn + skipped) % #limits + 1
      if total > 0 and counts[i] < limits[i] then
        counts[i], total, has_room = counts[i] + 1, total - 1, true
      end
    end
  end
  return total
end

---Slots are filled in order, unless the ranks are mapped by node. The hosts that have no slots share the
---remaining ranks evenly.
---@param total integer
---@param hosts distrun.Host[]
---@param used table<string, integer> the slots that earlier roles have taken, by host
---@param options distrun.JobOptions
---@return integer[]? counts for each host
---@return string? err
local function spread(total, hosts, used, options)
  local counts, limits, unlimited, left, skipped = {}, {}, {}, total, 0
  for i, host in ipairs(hosts) do
    local free = math.max((host.slots or 0) - (used[host.name] or 0), 0)
    counts[i] = is_by_node(options) and 0 or math.min(free, left)
    limits[i], unlimited[i] = host.slots and free or math.huge, math.huge
    left = left - counts[i]
    if options.is_named_mpirun then -- A program goes on where the one before has stopped.
      skipped = skipped + (used[host.name] or 0)
    end
  end
  left = deal(counts, limits, left, skipped)
  if left > 0 and not options.oversubscribe then
    local err = "%d ranks do not fit the %d free slots of the hosts; --oversubscribe allows that"
    return nil, err:format(total, total - left)
  end
  deal(counts, unlimited, left, skipped)
  return counts
end

---Places the roles of one world, one after another.
---@class distrun.Placer
---@field discovery distrun.Discovery
---@field used table<string, integer> the ranks so far, by host
---@field used_accelerators table<string, integer> those of them that have an accelerator
---@field node_names string[]
local Placer = {}
Placer.__index = Placer

---@param host distrun.Host
---@return distrun.Inventory?
function Placer:inventory_of(host)
  return self.discovery.inventories[node_name_of(host, self.discovery)]
end

---@param host distrun.Host
---@param role distrun.Role
---@return integer
function Placer:count_accelerators(host, role)
  local inventory = self:inventory_of(host)
  local devices = inventory and inventory.devices[role.name]
  return devices and #devices.accelerators or 0
end

---How many ranks a host gets where the options give a number for each host, or none.
---@param options distrun.JobOptions
---@param role distrun.Role
---@param host distrun.Host
---@return integer
function Placer:count_on_host(options, role, host)
  local inventory = self:inventory_of(host)
  local own_choice = inventory and inventory.options and inventory.options.nproc_per_node
  local for_each_unit = options.map_by and options.map_by.count
  if for_each_unit then
    return for_each_unit * (inventory and inventory.cpu_domains and #inventory.cpu_domains or 1)
  end
  local count = own_choice or options.nproc_per_node or options.nproc or host.slots or 1
  if count ~= "auto" then
    return count --[[@as integer]]
  end
  local accelerators = self:count_accelerators(host, role)
  count = assert(inventory).cores
  if accelerators > 0 then
    count = math.max(accelerators - (self.used_accelerators[host.name] or 0), 1)
  end
  return math.min(count, not options.nproc_per_node and host.slots or native.node_rank_limit)
end

---@param options distrun.JobOptions
---@param role distrun.Role
---@param hosts distrun.Host[]
---@return integer[]? counts for each host
---@return string? err
function Placer:count_ranks(options, role, hosts)
  local total = tonumber(options.nproc) --[[@as integer?]]
  local is_mapped = options.map_by and options.map_by.count
  if total and not options.nproc_per_node and not is_mapped then
    return spread(total, hosts, self.used, options)
  end
  local counts, sum = {}, 0
  for i, host in ipairs(hosts) do
    counts[i] = self:count_on_host(options, role, host)
    if total and (#hosts > 1 or is_mapped or options.is_named_mpirun) then
      counts[i] = math.min(counts[i], total - sum)
    end
    sum = sum + counts[i]
  end
  if total and total ~= sum then
    local nodes = #hosts > 1 and "%d ranks do not fit %d nodes, which take %d in all"
    return nil,
      nodes and nodes:format(total, #hosts, sum)
        or ("%d ranks do not fit one node of %d ranks"):format(total, sum)
  end
  return counts
end

---@param role distrun.Role
---@param host distrun.Host
---@param count integer
---@return string? err
function Placer:add_ranks(role, host, count)
  local name = host.name
  self.used[name] = (self.used[name] or 0) + count
  if self:count_accelerators(host, role) > 0 then
    self.used_accelerators[name] = (self.used_accelerators[name] or 0) + count
  end
  if self.used[name] > native.node_rank_limit then
    local err = "%d ranks are over the limit of %d on one node"
    return err:format(self.used[name], native.node_rank_limit)
  elseif #self.node_names + count > ranks.WORLD_LIMIT then
    return ("the ranks are over the limit of %d in a world"):format(ranks.WORLD_LIMIT)
  end
  for _ = 1, count do
    table.insert(self.node_names, node_name_of(host, self.discovery))
  end
  return nil
end

---@param role distrun.Role
---@param hosts distrun.Host[]
---@param counts integer[] for each host, which are used up
---@param takes_turns boolean each host gets one rank at a time
---@return string? err
function Placer:add_role(role, hosts, counts, takes_turns)
  repeat
    local before = #self.node_names
    for i, host in ipairs(hosts) do
      local count = takes_turns and math.min(counts[i], 1) or counts[i]
      local err = self:add_ranks(role, host, count)
      if err then
        return err
      end
      counts[i] = counts[i] - count
    end
  until #self.node_names == before
  return nil
end

---@param world distrun.World
---@param discovery distrun.Discovery
---@return distrun.PlacedRanks? placed
---@return string? err
function placement.place(world, discovery)
  local external = discovery.external
  if external then -- The other launcher has placed them.
    return { node_names = external.node_names, role_sizes = { #external.node_names } }
  end
  local placer = setmetatable(
    { discovery = discovery, used = {}, used_accelerators = {}, node_names = {} },
    Placer
  )
  local role_sizes = {}
  for index, role in ipairs(programs.roles_of(world.program)) do
    local options = programs.options_of(world.options, role)
    local hosts, first = hosts_of(options, discovery), #placer.node_names
    local counts, err = placer:count_ranks(options, role, hosts)
    if not counts then
      return nil, programs.in_role(role, err --[[@as string]])
    end
    err = placer:add_role(role, hosts, counts, is_by_node(options))
    if err then
      return nil, err
    end
    role_sizes[index] = #placer.node_names - first
  end
  return { node_names = placer.node_names, role_sizes = role_sizes }
end

---Whether the number of ranks on a host depends on what that host has, or on its own command line.
---@param world distrun.World
---@param discovery distrun.Discovery
---@return boolean
local function depends_on_inventories(world, discovery)
  if discovery.external then
    return false
  end
  for _, role in ipairs(programs.roles_of(world.program)) do
    local options = programs.options_of(world.options, role)
    if
      options.nproc == "auto"
      or options.nproc_per_node == "auto"
      or (options.map_by or {}).count
    then
      return true
    end
  end
  return not discovery.mode.owner_starts_nodes
end

---The nodes on which each role may have ranks. Planning needs an inventory of exactly these, so a
---listed host that gets no rank is never contacted. Each list starts with the node of the role's
---first rank, unless earlier roles have used up that host's slots.
---@param world distrun.World
---@param discovery distrun.Discovery one that has no inventories yet
---@return string[][]? node_names for each role, perhaps with repeats
---@return string? err
function placement.candidates(world, discovery)
  local candidates = {}
  if depends_on_inventories(world, discovery) then
    for index, role in ipairs(programs.roles_of(world.program)) do
      candidates[index] = {}
      for i, host in ipairs(hosts_of(programs.options_of(world.options, role), discovery)) do
        candidates[index][i] = node_name_of(host, discovery)
      end
    end
    return candidates
  end
  local placed, err = placement.place(world, discovery)
  if not placed then
    return nil, err
  end
  local first = 1
  for index, size in ipairs(placed.role_sizes) do
    candidates[index] = table.move(placed.node_names, first, first + size - 1, 1, {})
    first = first + size
  end
  return candidates
end

return placement
