-- The job's key-value store, which the supervisor holds. A lone process holds its own.
local codec = require "distrun.util.codec"
local defaults = require "distrun.util.defaults"
local failure = require "distrun.util.failure"
local identity = require "distrun.process.identity"
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local runtime = require "distrun.process.runtime"
local settings = require "distrun.process.settings"
local supervisor_link = require "distrun.process.supervisor_link"
local validate = require "distrun.util.validate"

local duration = lazy "distrun.util.duration"

---@class distrun.Store
local store = {}

local own = {} ---@type table<string, string>
-- A signal handler may use the store while the script waits on it, so replies carry a ticket.
local tickets = 0
local replies = {} ---@type table<integer, string[]>

-- The supervisor adds to a number, which is decimal text. Other values start with a letter.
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

---@param kind string
---@param key string
---@param value? string
---@param timeout? number
---@param notice? number seconds after which to say that we wait
---@return string[]? reply nil at the timeout
local function ask(kind, key, value, timeout, notice)
  supervisor_link.finish_join()
  local link = assert(runtime.link)
  tickets = tickets + 1
  local ticket, began = tickets, native.now()
  timeout, notice =
    (timeout or 0) > 0 and timeout or math.huge, (notice or 0) > 0 and notice or math.huge
  link:send(kind, { ticket, key, value })
  while not replies[ticket] do
    local received, fields = link:receive(began + math.min(timeout, notice))
    if received == "store_reply" then
      replies[tonumber(fields[1])] = fields --[[@as string[] ]]
    elseif fields == "timeout" and notice < timeout then
      local waited = duration.format(notice)
      io.stderr:write(
        ("distrun: still waiting: store:get has waited %s for the key %s  %s\n"):format(
          waited,
          validate.describe(key),
          native.locate()
        )
      )
      notice = 2 * notice
    elseif fields == "timeout" then
      return nil
    elseif fields == "closed" then
      validate.fail "the job's supervisor has gone"
    end
  end
  local reply = replies[ticket]
  replies[ticket] = nil
  return reply
end

---@param key string
---@param value any plain data
function store:set(key, value)
  check_key(self, "store:set", key)
  if identity.launcher then
    ask("store_set", key, encode("store:set", value))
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
    bytes = (ask("store_get", key, nil, seconds, settings.options.notice or defaults.NOTICE) or {})[2]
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
    total = tonumber(assert(ask("store_add", key, encode("store:add", amount)))[2])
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
