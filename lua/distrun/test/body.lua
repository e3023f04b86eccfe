-- Sends the body of a test to fresh ranks, and runs it there. busted does not run on those ranks, so
-- this file supplies what the body expects from it: `pending`, `finally` and custom assertions.
local closure = require "distrun.rank.closure"
local codec = require "distrun.util.codec"
local exit_status = require "distrun.util.exit_status"
local failure = require "distrun.util.failure"
local fault = require "distrun.process.fault_injection"
local lazy = require "distrun.util.lazy"
local skip = require "distrun.process.skip"

local dist = lazy "distrun"
local script = lazy "distrun.rank.script"

local body = {}

-- These globals are not sent, because their upvalues hold all of busted. `body.run` defines them anew.
local PROVIDED = { pending = true, finally = true }

---@param callback function
---@return boolean
local function is_luasserts_own(callback)
  return debug.getinfo(callback, "S").source:find "luassert[/\\]" ~= nil
end

---An assertion or modifier that a spec has registered with luassert.
---@class distrun.PackedAssertion
---@field namespace string like "assertion"
---@field name string
---@field keys string[] the keys of its positive and negative messages in the library `say`
---@field texts table<string, string> those messages, by key
---@field bytes? string the packed callback
---@field err? string why the callback could not be packed

---@param namespace string
---@param name string
---@param entry table luassert's record of the assertion
---@return distrun.PackedAssertion
local function pack_assertion(namespace, name, entry)
  local keys = { entry.positive_message, entry.negative_message }
  local texts = {}
  for _, key in next, keys do
    texts[key] = package.loaded.say(key)
  end
  local bytes, err = closure.try_pack(entry.callback, {}, PROVIDED)
  return { namespace = namespace, name = name, keys = keys, texts = texts, bytes = bytes, err = err }
end

---luassert silently passes an assertion that it does not know. So the assertions that the spec has
---registered must be sent to the ranks too.
---@return distrun.PackedAssertion[]
local function pack_assertions()
  local packed = {}
  for namespace, entries in pairs(package.loaded["luassert.namespaces"] or {}) do
    for name, entry in next, entries do
      if not is_luasserts_own(entry.callback) then
        packed[#packed + 1] = pack_assertion(namespace, name, entry)
      end
    end
  end
  return packed
end

---Registers an assertion on a rank. One that could not be packed raises an error only if it is used.
---@param packed distrun.PackedAssertion
---@param sandbox table
local function register_assertion(packed, sandbox)
  for key, text in next, packed.texts do
    require("say"):set(key, text)
  end
  local function callback(...)
    if not packed.bytes then
      error(("the %s '%s' cannot travel: %s"):format(packed.namespace, packed.name, packed.err), 3)
    end
    return closure.unpack(packed.bytes, sandbox)(...)
  end
  require("luassert"):register(
    packed.namespace,
    packed.name,
    callback,
    packed.keys[1],
    packed.keys[2]
  )
end

---Packs a scenario's body, in the process that runs busted.
---@param each distrun.Scenario
---@return string? bytes
---@return string? err
function body.pack(each)
  local bytes, err = closure.try_pack(each.body, {}, PROVIDED)
  if not bytes then
    return nil, err
  end
  return codec.encode("with_comms", { body = bytes, assertions = pack_assertions() })
end

---Whether luassert raised the error. The traceback's first frame is `error`, and the second its caller.
---@param traceback string
---@return boolean
local function is_from_luassert(traceback)
  return traceback:find "^[^\n]*\n[^\n]*\n[^\n]*luassert[/\\]" ~= nil
end

---Runs a packed body, on a rank.
---@param bytes string from `body.pack`
---@param seed integer
function body.run(bytes, seed)
  local packed = codec.decode(bytes)
  local clean_up ---@type function?
  local sandbox = setmetatable({}, { __index = _G })
  function sandbox.pending(reason)
    skip.raise(tostring(reason or "pending"), exit_status.SKIPPED_KNOWN_ISSUE)
  end
  function sandbox.finally(action)
    clean_up = action
  end
  for _, assertion in ipairs(packed.assertions) do
    register_assertion(assertion, sandbox)
  end
  local run = closure.unpack(packed.body, sandbox)
  dist.manual_seed(seed)
  local ok, raised = script.protect(run)
  if clean_up then
    local cleaned, clean_up_err = script.protect(clean_up)
    -- An error in `finally` fails the test, but it does not hide an error of the body.
    if not cleaned and (ok or raised.kind == "skip") then
      ok, raised = false, clean_up_err
    end
  end
  if not ok then
    raised.is_assertion = is_from_luassert(raised.traceback or "")
    error(failure.new(raised))
  end
  fault.require_fired()
end

return body
