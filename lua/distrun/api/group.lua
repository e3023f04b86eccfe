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

local collective_ban = lazy "distrun.process.collective_ban"
local failure = lazy "distrun.util.failure"
local fault = lazy "distrun.process.fault_injection"
local guard = lazy "distrun.api.guard"
local objects = lazy "distrun.api.object_collectives"

local group = {}

local NAME_BYTES = 40
-- A shrink outlasts this many deadlocks. More of them mean that the ranks shrink different groups.
local SHRINK_DEADLOCK_LIMIT = 8
local COLOR_TYPES = { ["nil"] = true, number = true, string = true, boolean = true }

---How often this rank has created each group, by the group's purpose and members.
---@type table<string, integer>
local creations = {}
---Changes whenever `group.recover_all` clears those counts, so that no key is used twice.
local epoch = 0
---The key of each group that has not been garbage-collected. Some of these groups may be freed.
---@type table<distrun.Group, string>
local keys = setmetatable({}, { __mode = "k" })
---How many of each group's meetings for `shrink` this rank has attended. A meeting has the same
---result on all members, and a late member attends the meetings that failed without it. So these
---counts agree, however often each member has called `shrink`.
---@type table<distrun.Group, integer>
local shrink_meetings = setmetatable({}, { __mode = "k" })
---How often this rank has called `split`, on any group.
local splits = 0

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
  backend.start_default()
  local library = backend.library_name(backend.name(), device.type())
  local opened = native.new_group(key, name, members, library)
  keys[opened] = key
  return opened
end

---@param members integer[]
---@return string name like "{0,2-5}"
local function name_of(members)
  local listed = ranks.format(members)
  if #listed > NAME_BYTES then
    listed = listed:sub(1, NAME_BYTES) .. "..."
  end
  return ("{%s}"):format(listed)
end

---Creates a group without waiting for the other members. The key counts how often this rank has
---created a group of these members for this purpose. So rank 0's second group of {0, 1} is rank 1's
---second group of {0, 1}, whatever other groups each rank has created in between.
---@param members integer[] world ranks, in the group's order
---@param purpose? string also serves as the group's name
---@return distrun.Group
function group.create(members, purpose)
  local kind = (purpose or "") .. " " .. ranks.format(members)
  creations[kind] = (creations[kind] or 0) + 1
  local key = kind .. " " .. creations[kind] .. " " .. epoch
  return group.open(key, purpose or name_of(members), members)
end

---Waits in a new group for all its members that are alive, and frees that group. The exchange of a
---shrink is the one call that goes on without dead members.
---
---A member may time out just as the last member arrives, and news of a failure takes time to reach
---another node. So a second exchange follows, which succeeds only if the first did on all members.
---@param meeting distrun.Group
---@param confirms boolean whether to make the second exchange; the same on all members
---@param timeout? distrun.Duration of the first exchange; 0 means that neither exchange has one
---@return integer[]? survivors nil after an error
---@return any err
---@return boolean has_attended false if the error came before the other members could see this rank
local function meet_survivors(meeting, confirms, timeout)
  local ok, err = pcall(native.exchange, meeting, "shrink", nil, 0, timeout)
  local has_attended = ok or native.has_failed(meeting)
  if ok and confirms then
    ok, err =
      fault.pcall_uncounted(native.exchange, meeting, "shrink", nil, 0, timeout == 0 and 0 or nil)
  end
  local survivors = ok and native.arrived_ranks(meeting) or nil
  native.free_group(meeting)
  return survivors, err, has_attended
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
    local survivors, err = meet_survivors(barrier, identity.node_count > 1, 0)
  until survivors or err.kind ~= "deadlock"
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
  shrink_meetings = setmetatable({}, { __mode = "k" })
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
  splits = splits + 1
  -- Adding 0 turns a minus zero into zero, which it equals.
  local text = type(color) == "number" and ("%.17g"):format(color + 0) or tostring(color)
  local members, first_splits =
    native.exchange_colors(self, type(color) .. text, key or 0, splits, timeout)
  if color == nil then
    return nil
  end
  local world_ranks = self:ranks()
  for i, member in ipairs(members) do
    members[i] = world_ranks[member + 1]
  end
  -- The first member's rank and its count of splits tell this split from every other one.
  local new_key = ("split %d %d"):format(members[1], first_splits)
  return group.open(new_key, name_of(members), members)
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

---Whether a rank should go on to the next meeting of a shrink after this error. It should if the
---others gave up before it came, or if a member was blocked in another call or was interrupted.
---@param err any
---@return boolean
local function can_meet_again(err)
  if not failure.is(err) or err.kind == "backend" then
    return false
  end
  local is_culprit = lists.index_of(err.ranks, identity.rank) ~= nil
  if err.kind == "timeout" then
    return is_culprit
  end
  return err.kind == "deadlock" or not is_culprit
end

---Attends the meetings of a group's shrink until one succeeds. Each reset moves a group to a new
---gate, and the survivors may have reset different numbers of times. So they cannot rely on the
---group's gate, and each meeting has a group of its own.
---@param self distrun.Group
---@param timeout? distrun.Duration
---@return integer[] survivors
---@return string key of the meeting
local function agree_on_survivors(self, timeout)
  local deadlocks = 0
  while true do
    local number = (shrink_meetings[self] or 0) + 1
    -- The digest keeps the keys short in a long chain of shrinks.
    local key = ("shrink %s %d %d"):format(native.digest(keys[self]), number, epoch)
    local meeting = group.open(key, native.group_name(self), self:ranks())
    local survivors, err, has_attended = meet_survivors(meeting, true, timeout)
    if has_attended then
      shrink_meetings[self] = number
    end
    if survivors then
      return survivors, key
    elseif not has_attended or not can_meet_again(err) or deadlocks == SHRINK_DEADLOCK_LIMIT then
      error(err, 0)
    elseif err.kind == "deadlock" then
      deadlocks = deadlocks + 1
    end
  end
end

---Gives the members that are alive a new group. It returns once each of them has called it.
---@param self distrun.Group
---@param options? {timeout: distrun.Duration?}
---@return distrun.Group survivors
---@return integer[] lost as world ranks
function group.methods.shrink(self, options)
  local timeout = validate.options("shrink", options, { "timeout" }).timeout
  timeout = timeout and validate.duration("shrink", "timeout", timeout)
  local members = self:ranks()
  collective_ban.check("shrink", members)
  native.cancel_work(self, "the group was shrunk", true)
  local survivors, meeting_key = agree_on_survivors(self, timeout)
  local has_survived = {}
  for _, rank in ipairs(survivors) do
    has_survived[rank] = true
  end
  local lost = lists.filter(members, function(rank)
    return not has_survived[rank]
  end)
  return group.open("survivors of " .. meeting_key, name_of(survivors), survivors), lost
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
