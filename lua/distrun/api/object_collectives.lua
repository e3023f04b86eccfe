-- Collectives on plain Lua data, which are methods of a group. util/codec.lua turns the data into
-- bytes. A per-rank list has the value of the group's rank r at index r + 1.
local codec = require "distrun.util.codec"
local native = require "distrun.native"
local validate = require "distrun.util.validate"

local objects = {}

---@class distrun.ObjectOptions
---@field root? integer
---@field timeout? distrun.Duration

local UNROOTED_OPTIONS = { "timeout" }
local ROOTED_OPTIONS = { "root", "timeout" }

---@param group distrun.Group
---@param call string
---@param what string
---@param rank any
---@return integer
local function check_member(group, call, what, rank)
  return validate.whole(call, what, rank, 0, group:size() - 1)
end

---@param group distrun.Group
---@param call string
---@param options? distrun.ObjectOptions
---@return integer root
---@return distrun.Duration? timeout
local function read_root_and_timeout(group, call, options)
  options = validate.options(call, options, ROOTED_OPTIONS)
  return check_member(group, call, "root", options.root or 0), options.timeout
end

---Sends the bytes, and gives what each member has sent to this rank.
---@param group distrun.Group
---@param call string
---@param bytes string
---@param target integer
---@param timeout? distrun.Duration
---@param lengths? integer[]
---@return any[] values nil if this rank receives nothing
local function exchange(group, call, bytes, target, timeout, lengths)
  return native.exchange(group, call, bytes, target, timeout, lengths, codec.decode_memory)
end

---@param group distrun.Group
---@param values any[]
---@return any[] values with false in place of nil, so that the list has no holes
local function fill_holes(group, values)
  for i = 1, group:size() do
    values[i] = values[i] or false
  end
  return values
end

---Gives every member the root's value.
---@param group distrun.Group
---@param value any
---@param options? distrun.ObjectOptions
---@return any
function objects.broadcast_object(group, value, options)
  local call = "broadcast_object"
  local root, timeout = read_root_and_timeout(group, call, options)
  if group:rank() ~= root then
    return exchange(group, call, "", root, timeout)[root + 1]
  end
  local bytes = codec.encode(call, value)
  native.exchange(group, call, bytes, root, timeout)
  return codec.decode(bytes)
end

---Gives every member the per-rank list of values.
---@param group distrun.Group
---@param value any
---@param options? {timeout: distrun.Duration?}
---@return any[]
function objects.all_gather_object(group, value, options)
  local call = "all_gather_object"
  local timeout = validate.options(call, options, UNROOTED_OPTIONS).timeout
  return fill_holes(group, exchange(group, call, codec.encode(call, value), 0, timeout))
end

---Gives the root the per-rank list of values, and the others nil.
---@param group distrun.Group
---@param value any
---@param options? distrun.ObjectOptions
---@return any[]?
function objects.gather_object(group, value, options)
  local call = "gather_object"
  local root, timeout = read_root_and_timeout(group, call, options)
  local values = exchange(group, call, codec.encode(call, value), root, timeout)
  return values and fill_holes(group, values)
end

---Gives each member its entry of the root's per-rank list.
---@param group distrun.Group
---@param list? any[]
---@param options? distrun.ObjectOptions
---@return any
function objects.scatter_object(group, list, options)
  local call = "scatter_object"
  local root, timeout = read_root_and_timeout(group, call, options)
  local is_root = group:rank() == root
  if is_root and (type(list) ~= "table" or table.maxn(list) ~= group:size()) then
    validate.fail(
      "%s: the root needs a list with a value for each of the %d ranks",
      call,
      group:size()
    )
  end
  local parts, lengths = {}, {}
  for i = 1, group:size() do
    if is_root then
      parts[i] = codec.encode(call, assert(list)[i], ("list[%d]"):format(i))
    else
      parts[i] = ""
    end
    lengths[i] = #parts[i]
  end
  return exchange(group, call, table.concat(parts), root, timeout, lengths)[root + 1]
end

---@param group distrun.Group
---@param value any
---@param to integer
---@param options? {timeout: distrun.Duration?}
function objects.send_object(group, value, to, options)
  local call = "send_object"
  check_member(group, call, "the receiver", to)
  local timeout = validate.options(call, options, UNROOTED_OPTIONS).timeout
  native.exchange(group, call, codec.encode(call, value), to, timeout)
end

---@param group distrun.Group
---@param from integer
---@param options? {timeout: distrun.Duration?}
---@return any
function objects.recv_object(group, from, options)
  local call = "recv_object"
  check_member(group, call, "the sender", from)
  local timeout = validate.options(call, options, UNROOTED_OPTIONS).timeout
  return exchange(group, call, "", from, timeout)[1]
end

return objects
