-- Creates, splits, recovers and frees groups. A group's collectives on tensors are written in C.
local backend = require "distrun.process.backend"
local device = require "distrun.process.device"
local identity = require "distrun.process.identity"
local lazy = require "distrun.util.lazy"
local lists = require "distrun.util.lists"
local native = require "distrun.native"
local ranks = require "distrun.util.ranks"
local supervisor_link = require "distrun.process.supervisor_link"
local validate = require "distrun.util.validate"

local codec = lazy "distrun.util.codec"
local collective_ban = lazy "distrun.process.collective_ban"
local guard = lazy "distrun.api.guard"
local objects = lazy "distrun.api.object_collectives"

local group = {}

local NAME_BYTES = 40
local COLOR_TYPES = { ["nil"] = true, number = true, string = true, boolean = true }

---How often this rank has created each group, by the group's purpose and members.
---@type table<string, integer>
local creations = {}
---Changes whenever `group.recover_all` clears those counts, so that no key is used twice.
local epoch = 0
---The key of each group that has not been garbage-collected. Some of these groups may be freed.
---@type table<distrun.Group, string>
local keys = setmetatable({}, { __mode = "k" })
---How often `shrink` has been called on each group.
---@type table<distrun.Group, integer>
local shrinks = setmetatable({}, { __mode = "k" })

---@param candidate distrun.Group
---@return boolean alive false once the group has been freed
local function is_alive(candidate)
  local _, alive = native.group_name(candidate)
  return alive
end

---Opens this rank's handle on a group. The members find each other by the key alone.
---@param key string the same on all members, and different from the key of every other group
---@param name string for messages
---@param members integer[]
---@return distrun.Group
function group.open(key, name, members)
  supervisor_link.finish_join()
  device.freeze()
  local library = backend.library_name(backend.name(), device.type())
  local opened = native.new_group(key, name, members, library)
  keys[opened] = key
  return opened
end

---Creates a group without waiting for the other members. The key counts how often this rank has
---created a group of these members for this purpose. So rank 0's second group of {0, 1} is rank 1's
---second group of {0, 1}, whatever other groups each rank has created in between.
---@param members integer[] world ranks, in the group's order
---@param purpose? string also serves as the group's name
---@return distrun.Group
function group.create(members, purpose)
  local listed = ranks.format(members)
  local kind = (purpose or "") .. " " .. listed
  creations[kind] = (creations[kind] or 0) + 1
  if #listed > NAME_BYTES then
    listed = listed:sub(1, NAME_BYTES) .. "..."
  end
  local key = kind .. " " .. creations[kind] .. " " .. epoch
  local name = purpose or ("{%s}"):format(listed)
  return group.open(key, name, members)
end

---A barrier among the members that are alive. It uses a group of its own, so it works whatever state
---the other groups are in.
---
---Suppose that rank 0 waits in an all_reduce that rank 1 never calls, while rank 1 waits here. That is
---a deadlock, so both calls fail. Rank 1 then tries the barrier again, and rank 0 joins it there.
---@param members integer[]
---@param name string the same on all members, and never used again
function group.survivor_barrier(members, name)
  if #members <= 1 then
    return
  end
  local try = 0
  repeat
    try = try + 1
    local barrier = native.new_group(name .. " " .. try, name, members, "shm")
    -- The exchange of a shrink is the one call that goes on without dead members.
    local ok, err = pcall(native.exchange, barrier, "shrink", nil, 0, 0)
    if ok and identity.node_count > 1 then -- news of a failure may still be on its way to this node
      ok, err = pcall(native.exchange, barrier, "shrink", nil, 0, 0)
    end
    native.free_group(barrier)
  ---@cast err any
  until ok or err.kind ~= "deadlock"
end

---Whether any group of this rank has failed, and so needs a reset.
---@return boolean
function group.any_has_failed()
  for each in next, keys do
    if is_alive(each) and native.has_failed(each) then
      return true
    end
  end
  return false
end

---Gives every group new gates, and forgets how often groups were created. All ranks must call this
---function with the same epoch, while none of them is in a collective. Their groups then match again,
---whatever each rank has done before.
---@param new_epoch integer different at each call
function group.recover_all(new_epoch)
  creations = {}
  epoch = new_epoch
  for each in next, keys do
    if is_alive(each) then
      native.cancel_work(each, "the group was reset")
      native.renew_group(each, new_epoch)
    end
  end
end

---`dist.new_group`: a group of some world ranks. Only members need to call it; other ranks get nil.
---@param members integer[]
---@return distrun.Group?
function group.new(members)
  if type(members) ~= "table" or #members == 0 then
    validate.fail "new_group: expected a list of ranks, like {0, 2}"
  end
  local sorted = {}
  for i = 1, table.maxn(members) do
    sorted[i] = validate.whole("new_group", "a rank", members[i], 0, identity.world_size - 1)
  end
  table.sort(sorted)
  for i, rank in ipairs(sorted) do
    if rank == sorted[i + 1] then
      validate.fail("new_group: rank %d is listed twice", rank)
    end
  end
  if not lists.index_of(sorted, identity.rank) then
    return nil
  end
  return group.create(sorted)
end

---Cancels the pending work of every group, and frees them all.
function group.free_all()
  for each in next, keys do
    if is_alive(each) then
      native.cancel_work(each, "the world was destroyed")
      native.free_group(each)
    end
  end
end

---The methods of a group that are written in Lua. `dist.split` and the like call them on the world.
---@type table<string, function>
group.methods = {}

---Members with the same color get a group, ordered by key and then by their rank in this group.
---@param self distrun.Group
---@param color? number|string|boolean
---@param key? number
---@param options? {timeout: distrun.Duration?}
---@return distrun.Group?
function group.methods.split(self, color, key, options)
  if not COLOR_TYPES[type(color)] or color ~= color then
    validate.fail(
      "split: the color must be a number, a string or nil, not %s",
      validate.describe(color)
    )
  elseif key ~= nil and (type(key) ~= "number" or key ~= key) then
    validate.fail("split: the key must be a number, not %s", validate.describe(key))
  end
  local timeout = validate.options("split", options, { "timeout" }).timeout
  local choices = native.exchange(self, "split", codec.encode("split", { color, key }), 0, timeout)
  if color == nil then
    return nil
  end
  local same_color = {}
  for index, bytes in ipairs(choices) do
    local their_color, their_key = unpack(codec.decode(bytes), 1, 2)
    if their_color == color then
      same_color[#same_color + 1] = { key = their_key or 0, index = index }
    end
  end
  table.sort(same_color, function(a, b)
    if a.key ~= b.key then
      return a.key < b.key
    end
    return a.index < b.index
  end)
  local world_ranks, members = self:ranks(), {}
  for i, member in ipairs(same_color) do
    members[i] = world_ranks[member.index]
  end
  return group.create(members)
end

---Cancels pending work and clears a failure. It returns once every member has called it.
---@param self distrun.Group
---@param options? {timeout: distrun.Duration?}
function group.methods.reset(self, options)
  local timeout = validate.options("reset", options, { "timeout" }).timeout
  collective_ban.check("reset", self:ranks())
  native.cancel_work(self, "the group was reset")
  native.renew_group(self)
  native.exchange(self, "reset", nil, 0, timeout)
end

---Gives the members that are alive a new group. It returns once each of them has called it.
---@param self distrun.Group
---@param options? {timeout: distrun.Duration?}
---@return distrun.Group survivors
---@return integer[] lost as world ranks
function group.methods.shrink(self, options)
  local timeout = validate.options("shrink", options, { "timeout" }).timeout
  local members = self:ranks()
  collective_ban.check("shrink", members)
  native.cancel_work(self, "the group was shrunk")
  -- Each reset moves a group to a new gate, and the survivors may have reset different numbers of
  -- times. So they cannot rely on the group's gate, and wait for each other in a separate group.
  shrinks[self] = (shrinks[self] or 0) + 1
  local key = keys[self] .. " shrink " .. shrinks[self]
  local barrier = group.open(key, native.group_name(self), members)
  native.exchange(barrier, "shrink", nil, 0, timeout)
  local survivors = native.arrived_ranks(barrier)
  native.free_group(barrier)
  local has_survived = {}
  for _, rank in ipairs(survivors) do
    has_survived[rank] = true
  end
  local lost = lists.filter(members, function(rank)
    return not has_survived[rank]
  end)
  return group.create(survivors), lost
end

---Frees the group without waiting for anybody. Its pending work goes on.
---@param self distrun.Group
function group.methods.free(self)
  if native.group_name(self) == "world" then
    validate.fail "free: the world is freed with dist.destroy()"
  end
  native.free_group(self)
end

---Adds a module's functions as methods. The module is loaded only when one of them is called, because
---most short jobs call none.
---@param module table
---@param names string[]
local function add_lazy_methods(module, names)
  for _, name in ipairs(names) do
    group.methods[name] = function(self, ...)
      return module[name](self, ...)
    end
  end
end

add_lazy_methods(objects, {
  "broadcast_object",
  "all_gather_object",
  "gather_object",
  "scatter_object",
  "send_object",
  "recv_object",
})
add_lazy_methods(guard, {
  "run_on_rank0",
  "run_or_wait_on_rank0",
  "run_on_rank",
  "only_on_rank",
  "rank0_first",
})

-- The Lua methods join the C methods, each behind a check of `self`.
for call, method in next, group.methods do
  native.group_methods[call] = function(self, ...)
    local name, alive = native.group_name(self)
    if not name then
      validate.fail(
        "%s: expected a group as self (use a colon), not %s",
        call,
        validate.describe(self)
      )
    elseif not alive and call ~= "free" then
      validate.fail("%s: group %s has been freed", call, name)
    end
    return method(self, ...)
  end
end
native.group_metatable.__index = native.group_methods

---@param self distrun.Group
---@return string
function native.group_metatable.__tostring(self)
  local name, alive = native.group_name(self)
  return "group " .. name .. (alive and "" or " (freed)")
end

return group
