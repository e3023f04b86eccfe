-- Making, splitting and recovering groups. Their calls on tensors are native.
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

local group = {}

local NAME_BYTES = 40

---How often this rank has made each group, by purpose and members.
---@type table<string, integer>
local creations = {}
local era = 0 -- of those counts
---The groups that are alive, each with a text that all its members have for it.
---@type table<distrun.Group, string>
local identities = setmetatable({}, { __mode = "k" })
---@type table<distrun.Group, integer>
local shrinks = setmetatable({}, { __mode = "k" })

---@param key string the same on all members, and on no other group
---@param name string
---@param members integer[]
---@return distrun.Group
function group.open(key, name, members)
  supervisor_link.finish_join()
  device.freeze()
  local made =
    native.new_group(key, name, members, backend.library_name(backend.name(), device.type()))
  identities[made] = key
  return made
end

---Waits for nobody. The members' groups match if each has made this list for this purpose equally
---often.
---@param members integer[] world ranks, in the group's order
---@param purpose? string also its name
---@return distrun.Group
function group.create(members, purpose)
  local listed = ranks.format(members)
  local key = (purpose or "") .. " " .. listed
  creations[key] = (creations[key] or 0) + 1
  local name = "{" .. (#listed > NAME_BYTES and listed:sub(1, NAME_BYTES) .. "..." or listed) .. "}"
  return group.open(key .. " " .. creations[key] .. " " .. era, purpose or name, members)
end

---Waits for those members that are alive, apart from every group. A collective that some of them never
---made closes a cycle with this meeting, and so fails like any deadlock, while the meeting goes on.
---@param members integer[]
---@param name string the same on all of them, and never used again
function group.meet(members, name)
  for try = 1, #members > 1 and math.huge or 0 do
    local meeting = native.new_group(name .. " " .. try, name, members, "shm")
    local met, problem = pcall(native.exchange, meeting, "shrink", nil, 0, 0)
    if met and identity.node_count > 1 then -- word of a failure may still be on its way here
      met, problem = pcall(native.exchange, meeting, "shrink", nil, 0, 0)
    end
    native.free_group(meeting)
    if
      met or (problem --[[@as distrun.Failure]]).kind ~= "deadlock"
    then
      return
    end
  end
end

---@return boolean
function group.any_has_failed()
  for each in next, identities do
    if select(2, native.group_name(each)) and native.has_failed(each) then
      return true
    end
  end
  return false
end

---Gives every group new gates, and forgets how often groups were made. Ranks that do this with the
---same number, while none makes a call, are in step again whatever each has done before.
---@param number integer new each time
function group.recover_all(number)
  creations, era = {}, number
  for each in next, identities do
    if select(2, native.group_name(each)) then
      native.cancel_work(each, "the group was reset")
      native.renew_group(each, number)
    end
  end
end

---A group of some world ranks. Only members need call it; others get nil.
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
  return lists.index_of(sorted, identity.rank) and group.create(sorted) or nil
end

---Cancels the pending work of every group, and frees them all.
function group.free_all()
  for each in next, identities do
    if select(2, native.group_name(each)) then
      native.cancel_work(each, "the world was destroyed")
      native.free_group(each)
    end
  end
end

---The methods that are written in Lua, which the world's functions also use.
---@type table<string, function>
group.methods = {}

---Members with the same color get a group, ordered by key and then by their rank here.
---@param self distrun.Group
---@param color? number|string|boolean
---@param key? number
---@param options? {timeout: distrun.Duration?}
---@return distrun.Group?
function group.methods.split(self, color, key, options)
  if
    not lists.index_of({ "nil", "number", "string", "boolean" }, type(color)) or color ~= color
  then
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
  local world_ranks, chosen = self:ranks(), {}
  for index, bytes in ipairs(choices) do
    local choice = codec.decode(bytes)
    chosen[#chosen + 1] = choice[1] == color and { key = choice[2] or 0, index = index } or nil
  end
  table.sort(chosen, function(a, b)
    return a.key < b.key or a.key == b.key and a.index < b.index
  end)
  for i, choice in ipairs(chosen) do
    chosen[i] = world_ranks[choice.index]
  end
  return group.create(chosen)
end

---Cancels pending work and clears a failure, once every member has called it.
---@param self distrun.Group
---@param options? {timeout: distrun.Duration?}
function group.methods.reset(self, options)
  local timeout = validate.options("reset", options, { "timeout" }).timeout
  collective_ban.check("reset", self:ranks())
  native.cancel_work(self, "the group was reset")
  native.renew_group(self)
  native.exchange(self, "reset", nil, 0, timeout)
end

---Gives the survivors a group of their own, once each has called it.
---@param self distrun.Group
---@param options? {timeout: distrun.Duration?}
---@return distrun.Group survivors
---@return integer[] lost as world ranks
function group.methods.shrink(self, options)
  local timeout = validate.options("shrink", options, { "timeout" }).timeout
  local members = self:ranks()
  collective_ban.check("shrink", members)
  native.cancel_work(self, "the group was shrunk")
  -- The survivors may differ on how often they have reset, so they meet at a gate apart.
  shrinks[self] = (shrinks[self] or 0) + 1
  local meeting =
    group.open(identities[self] .. " shrink " .. shrinks[self], native.group_name(self), members)
  native.exchange(meeting, "shrink", nil, 0, timeout)
  local survivors, lost = native.arrived_ranks(meeting), {}
  native.free_group(meeting)
  for index, rank in ipairs(members) do
    lost[#lost + 1] = survivors[index - #lost] ~= rank and rank or nil
  end
  return group.create(survivors), lost
end

---Never waits. Pending work goes on.
---@param self distrun.Group
function group.methods.free(self)
  if native.group_name(self) == "world" then
    validate.fail "free: the world is freed with dist.destroy()"
  end
  native.free_group(self)
end

-- Loaded at first use, since most short jobs need neither.
for module, names in
  next,
  {
    ["distrun.api.objects"] = "broadcast_object all_gather_object gather_object scatter_object send_object recv_object",
    ["distrun.api.guard"] = "run_on_rank0 run_or_wait_on_rank0 run_on_rank only_on_rank rank0_first",
  }
do
  for name in names:gmatch "%S+" do
    group.methods[name] = function(self, ...)
      return require(module)[name](self, ...)
    end
  end
end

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
