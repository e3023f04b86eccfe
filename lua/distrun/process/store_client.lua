-- The job's key-value store, which the supervisor holds. A script that runs by itself holds its own.
local defaults = require "distrun.util.defaults"
local identity = require "distrun.process.identity"
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local settings = require "distrun.process.settings"
local supervisor_link = require "distrun.process.supervisor_link"
local validate = require "distrun.util.validate"

local codec = lazy "distrun.util.codec"
local deadlines = lazy "distrun.net.deadline"
local duration = lazy "distrun.util.duration"
local failure = lazy "distrun.util.failure"
local protocol = lazy "distrun.net.protocol"
local ranks = lazy "distrun.util.ranks"
local signal = lazy "distrun.process.signal"

---@class distrun.Store
local store = {}

-- After its timeout, a get waits this many seconds for the store to say whether the key is set. So a
-- timeout that is shorter than a round trip still finds a key that is there.
local EXPIRY_TIMEOUT = 1

local own = {} ---@type table<string, string>
-- A signal handler may use the store while the script waits on it. Either may then receive the other's
-- reply, so replies are kept by the id of their request. A request that has none yet has false.
local last_request_id = 0
local replies = {} ---@type table<integer, distrun.Message|false>

---A number is stored as decimal text, so that the supervisor can add to it. Any other value starts
---with a letter.
---@param call string
---@param value any
---@return string
local function encode(call, value)
  return type(value) == "number" and ("%.17g"):format(value) or "v" .. codec.encode(call, value)
end

---@param bytes string
---@return any
local function decode(bytes)
  return tonumber(bytes) or codec.decode(bytes:sub(2))
end

---@param self any
---@param call string
---@param key any
local function check_key(self, call, key)
  if self ~= store then
    validate.fail("%s: call it with a colon", call)
  end
  validate.type(call, "the key", key, "string")
end

---@return integer id which must be removed from `replies` in the end
local function new_request()
  supervisor_link.finish_join()
  last_request_id = last_request_id + 1
  replies[last_request_id] = false
  return last_request_id
end

---@param id integer
---@param operation string see base/message_types.h
---@param key? string
---@param value? string
---@param expected? string
local function send(id, operation, key, value, expected)
  supervisor_link.send(
    "store_request",
    { request_id = id, operation = operation, key = key or "", value = value, expected = expected }
  )
end

---@param id integer
---@param deadline? number
---@return distrun.Message? reply nil at the deadline
local function receive(id, deadline)
  local reply, reason = protocol.wait_for(assert(supervisor_link.get()), deadline, function(message)
    if message and message.kind == "store_reply" and replies[message.request_id] == false then
      replies[message.request_id] = message
    end
    return replies[id] or nil
  end)
  if reason == "closed" then
    validate.fail "the job's supervisor has gone"
  end
  replies[id] = false
  return reply
end

---@param operation string see base/message_types.h
---@param key string
---@param value? string
---@param expected? string
---@return string? total of an add
local function update(operation, key, value, expected)
  local id = new_request()
  send(id, operation, key, value, expected)
  local reply = assert(receive(id))
  replies[id] = nil
  return reply.value
end

---Waits for the first reply to a get, and prints the notices meanwhile.
---@param id integer
---@param key string
---@param timeout number
---@return distrun.Message? reply nil if the store does not even answer at the timeout
local function await_key(id, key, timeout)
  local deadline = deadlines.new(
    timeout,
    settings.options.notice or defaults.NOTICE,
    function(waited)
      local notice = "distrun: still waiting: store:get has waited %s for the key %s  %s\n"
      io.stderr:write(notice:format(waited, validate.describe(key), native.locate()))
    end
  )
  for next_poll in deadline.poll, deadline do
    local reply = receive(id, next_poll)
    if reply then
      return reply
    end
  end
  send(id, "expire")
  return receive(id, native.now() + EXPIRY_TIMEOUT)
end

---@param id integer
---@param key string
---@param timeout number
---@return distrun.Message? reply the last one, with the whole value if there is one
local function read_value(id, key, timeout)
  local reply = await_key(id, key, timeout)
  if not reply or not reply.has_more then
    return reply
  end
  local pieces = { reply.value }
  repeat
    send(id, "next")
    reply = assert(receive(id))
    pieces[#pieces + 1] = reply.value
  until not reply.has_more
  reply.value = table.concat(pieces)
  return reply
end

---@param kind string
---@param culprits integer[]
---@param key string
---@param reason string
local function fail_get(kind, culprits, key, reason)
  local message = ("store:get waited for the key %s, %s"):format(validate.describe(key), reason)
  error(
    failure.new { kind = kind, ranks = culprits, message = message, location = native.locate() }
  )
end

---@param key string
---@param timeout? number the caller's own
---@return string bytes
local function get_from_supervisor(key, timeout)
  local id, seconds = new_request(), timeout or settings.timeout
  -- This rank may still set the key itself: in a signal handler, or after a timeout that it expects.
  local may_set_key = (timeout or 0) > 0 or signal.has_handlers()
  send(id, may_set_key and "get" or "wait", key)
  local ok, reply = failure.pass(read_value, id, key, seconds)
  replies[id] = nil
  if not ok or not reply then
    send(id, "cancel")
  end
  if not ok then -- A signal handler has raised an error.
    error(reply, 0)
  elseif reply and reply.failure_kind then
    local reason = ("which no rank is left to set: %s %s %s"):format(
      ranks.label(reply.culprits),
      #reply.culprits == 1 and "has" or "have",
      reply.failure_kind == "peer_failed" and "failed" or "already finished"
    )
    fail_get(reply.failure_kind, reply.culprits, key, reason)
  elseif not reply or not reply.value then
    fail_get("timeout", {}, key, "and timed out after " .. duration.format(seconds))
  end
  return reply.value
end

---@param key string
---@param value any plain data
function store:set(key, value)
  check_key(self, "store:set", key)
  if identity.launcher then
    update("set", key, encode("store:set", value))
  else
    own[key] = encode("store:set", value)
  end
end

---Waits until the key is set.
---@param key string
---@param options? {timeout: distrun.Duration?}
---@return any
function store:get(key, options)
  check_key(self, "store:get", key)
  local timeout = validate.options("store:get", options, { "timeout" }).timeout
  timeout = timeout and validate.duration("store:get", "timeout", timeout)
  if identity.launcher then
    return decode(get_from_supervisor(key, timeout))
  elseif not own[key] then
    local reason = "which is not set, and there is no other rank to set it"
    fail_get(timeout and "timeout" or "deadlock", {}, key, reason)
  end
  return decode(own[key])
end

---Adds to a number, which starts at 0, in one step.
---@param key string
---@param amount number
---@return number total
function store:add(key, amount)
  check_key(self, "store:add", key)
  validate.type("store:add", "the amount", amount, "number")
  local total
  if identity.launcher then
    total = tonumber(update("add", key, encode("store:add", amount)))
  elseif tonumber(own[key] or 0) then
    total = tonumber(own[key] or 0) + amount
    own[key] = encode("store:add", total)
  end
  if not total then
    validate.fail("store:add: the value of %s is not a number", validate.describe(key))
  end
  return total --[[@as number]]
end

---@param key string
---@return boolean
function store:has(key)
  check_key(self, "store:has", key)
  return (identity.launcher and update("has", key) or own[key]) ~= nil
end

---@param key string
---@return boolean was_set
function store:delete(key)
  check_key(self, "store:delete", key)
  if identity.launcher then
    return update("delete", key) ~= nil
  end
  local was_set = own[key] ~= nil
  own[key] = nil
  return was_set
end

---Sets the key if it holds `old`, in one step. An `old` of nil stands for a key that is not set.
---@param key string
---@param old? number|string|boolean equal tables need not have equal bytes, so they are refused
---@param new any
---@return boolean was_set
function store:compare_set(key, old, new)
  local call = "store:compare_set"
  check_key(self, call, key)
  if type(old) == "table" or type(old) == "userdata" or type(old) == "cdata" then
    validate.fail("%s: the old value must be a number, a string, a boolean or nil", call)
  end
  local expected, value = old ~= nil and encode(call, old) or nil, encode(call, new)
  if identity.launcher then
    return update("compare_set", key, value, expected) ~= nil
  elseif own[key] ~= expected then
    return false
  end
  own[key] = value
  return true
end

return store
