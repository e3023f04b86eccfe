-- Collectives on plain Lua data, which are methods of a group. util/codec.lua turns the data into
-- bytes. A per-rank list has the value of the group's rank r at index r + 1.
local codec = require "distrun.util.codec"
local native = require "distrun.native"
local validate = require "distrun.util.validate"

local objects = {}

---@class distrun.ObjectOptions
---@field root? integer
---@field tag? integer
---@field async? boolean
---@field timeout? distrun.Duration

local UNROOTED_OPTIONS = { "timeout", "async" }
local ROOTED_OPTIONS = { "root", "timeout", "async" }
local SEND_OPTIONS = { "tag", "timeout", "async" }

---@param group distrun.Group
---@param call string
---@param options? distrun.ObjectOptions
---@return integer root
---@return distrun.ObjectOptions options
local function read_root(group, call, options)
  options = validate.options(call, options, ROOTED_OPTIONS)
  return validate.whole(call, "root", options.root or 0, 0, group:size() - 1), options
end

---Sends the bytes. `pick` makes the call's results from the values that each member has sent to this
---rank, which are nil if it receives nothing.
---@param group distrun.Group
---@param call string
---@param bytes string
---@param target distrun.Peer
---@param options distrun.ObjectOptions
---@param pick fun(values: any[]?, sender: integer?): any
---@param lengths? integer[]
---@return any ... those results, or with `async` a work
local function exchange(group, call, bytes, target, options, pick, lengths)
  local timeout, tag = options.timeout, options.tag
  if not options.async then
    return pick(
      native.exchange(group, call, bytes, target, timeout, lengths, codec.decode_memory, tag)
    )
  end
  validate.type(call, "async", options.async, "boolean")
  return native.exchange(
    group,
    call,
    bytes,
    target,
    timeout,
    lengths,
    nil,
    tag,
    function(parts, sender)
      local values = parts and {}
      for i, part in ipairs(parts or {}) do
        if part == "" then
          values[i] = part
        else
          values[i] = codec.decode(part)
        end
      end
      return pick(values, sender)
    end
  )
end

---@param size integer
---@return fun(values: any[]?): any[]? fill_holes puts false in place of nil, so that the list has no holes
local function whole_list(size)
  return function(values)
    if values then
      for i = 1, size do
        values[i] = values[i] or false
      end
    end
    return values
  end
end

---Gives every member the root's value.
---@param group distrun.Group
---@param value any
---@param given? distrun.ObjectOptions
---@return any
function objects.broadcast_object(group, value, given)
  local call = "broadcast_object"
  local root, options = read_root(group, call, given)
  local bytes = group:rank() == root and codec.encode(call, value) or ""
  return exchange(group, call, bytes, root, options, function(values)
    if values then
      return values[root + 1]
    end
    return codec.decode(bytes)
  end)
end

---Gives every member the per-rank list of values.
---@param group distrun.Group
---@param value any
---@param options? distrun.ObjectOptions
---@return any[]
function objects.all_gather_object(group, value, options)
  local call = "all_gather_object"
  options = validate.options(call, options, UNROOTED_OPTIONS)
  return exchange(group, call, codec.encode(call, value), 0, options, whole_list(group:size()))
end

---Gives the root the per-rank list of values, and the others nil.
---@param group distrun.Group
---@param value any
---@param given? distrun.ObjectOptions
---@return any[]?
function objects.gather_object(group, value, given)
  local call = "gather_object"
  local root, options = read_root(group, call, given)
  return exchange(group, call, codec.encode(call, value), root, options, whole_list(group:size()))
end

---Gives each member its entry of the root's per-rank list.
---@param group distrun.Group
---@param list? any[]
---@param given? distrun.ObjectOptions
---@return any
function objects.scatter_object(group, list, given)
  local call = "scatter_object"
  local root, options = read_root(group, call, given)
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
  return exchange(group, call, table.concat(parts), root, options, function(values)
    return assert(values)[root + 1]
  end, lengths)
end

local function give_nothing() end

---@param group distrun.Group
---@param value any
---@param to distrun.Peer
---@param options? distrun.ObjectOptions
---@return distrun.Work?
function objects.send_object(group, value, to, options)
  local call = "send_object"
  options = validate.options(call, options, SEND_OPTIONS)
  return exchange(group, call, codec.encode(call, value), to, options, give_nothing)
end

---@param values? any[]
---@param sender? integer
---@return any value
---@return integer? sender only if the receive was from any rank
local function pick_message(values, sender)
  if sender then
    return assert(values)[1], sender
  end
  return values and values[1]
end

---@param group distrun.Group
---@param from distrun.Peer
---@param options? distrun.ObjectOptions
---@return any value
---@return integer? sender
function objects.recv_object(group, from, options)
  options = validate.options("recv_object", options, SEND_OPTIONS)
  return exchange(group, "recv_object", "", from, options, pick_message)
end

return objects
