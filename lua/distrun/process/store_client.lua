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

---@class distrun.Store
local store = {}

local own = {} ---@type table<string, string>
-- A signal handler may use the store while the script waits on it. Either may then receive the other's
-- reply, so replies are kept by the id of their request.
local last_request_id = 0
local replies = {} ---@type table<integer, distrun.Message>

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

---@param operation "set"|"get"|"add"
---@param key string
---@param value? string
---@param timeout? number only for a get, which is the only request that waits
---@return string? value nil if the reply has none, or at the timeout
local function request(operation, key, value, timeout)
  supervisor_link.finish_join()
  last_request_id = last_request_id + 1
  local id = last_request_id
  local deadline = deadlines.new(
    timeout,
    timeout and (settings.options.notice or defaults.NOTICE),
    function(waited)
      local notice = "distrun: still waiting: store:get has waited %s for the key %s  %s\n"
      io.stderr:write(notice:format(waited, validate.describe(key), native.locate()))
    end
  )
  local function find_reply(message)
    if message and message.kind == "store_reply" then
      replies[message.request_id] = message
    end
    return replies[id]
  end
  supervisor_link.send(
    "store_request",
    { request_id = id, operation = operation, key = key, value = value }
  )
  local next_poll = deadline:poll() or 0 ---@type number?
  repeat
    local reply, reason = protocol.wait_for(assert(supervisor_link.get()), next_poll, find_reply)
    if reply then
      replies[id] = nil
      return reply.value
    elseif reason == "closed" then
      validate.fail "the job's supervisor has gone"
    end
    next_poll = deadline:poll()
  until not next_poll
  return nil
end

---@param key string
---@param value any plain data
function store:set(key, value)
  check_key(self, "store:set", key)
  if identity.launcher then
    request("set", key, encode("store:set", value))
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
  local kind, reason = "deadlock", "which is not set, and there is no other rank to set it"
  local bytes = own[key] ---@type string?
  if identity.launcher then
    local seconds = timeout or settings.timeout
    bytes = request("get", key, nil, seconds)
    reason = "and timed out after " .. duration.format(seconds)
  end
  if not bytes then
    local message = ("store:get waited for the key %s, %s"):format(validate.describe(key), reason)
    kind = (identity.launcher or timeout) and "timeout" or kind
    error(failure.new { kind = kind, ranks = {}, message = message, location = native.locate() })
  end
  return decode(bytes)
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
    total = tonumber(request("add", key, encode("store:add", amount)))
  elseif tonumber(own[key] or 0) then
    total = tonumber(own[key] or 0) + amount
    own[key] = encode("store:add", total)
  end
  if not total then
    validate.fail("store:add: the value of %s is not a number", validate.describe(key))
  end
  return total --[[@as number]]
end

return store
