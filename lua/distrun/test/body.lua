-- A test's body on its way to fresh ranks, and running there with what busted would give it.
local codec = require "distrun.util.codec"
local failure = require "distrun.util.failure"
local lazy = require "distrun.util.lazy"
local pack = require "distrun.rank.closure"
local skip = require "distrun.process.skip"

local dist = lazy "distrun"
local script = lazy "distrun.rank.script"

local body = {}

-- These close over busted itself, so each rank has its own.
local PROVIDED = { pending = true, finally = true }

---@param callback function
---@return boolean
local function is_luasserts_own(callback)
  return debug.getinfo(callback, "S").source:find "luassert[/\\]" ~= nil
end

---luassert lets an assertion that it does not know pass, so the spec's own ones must travel.
---@return table[]
local function pack_assertions()
  local packed, say = {}, package.loaded.say
  for space, entries in pairs(package.loaded["luassert.namespaces"] or {}) do
    for name, entry in next, entries do
      if not is_luasserts_own(entry.callback) then
        local keys, texts = { entry.positive_message, entry.negative_message }, {}
        for _, key in next, keys do
          texts[key] = say(key)
        end
        local bytes, refusal = pack.try_pack(entry.callback, {}, PROVIDED)
        packed[#packed + 1] = {
          space = space,
          name = name,
          keys = keys,
          texts = texts,
          bytes = bytes,
          refusal = refusal,
        }
      end
    end
  end
  return packed
end

---@param packed table
---@param sandbox table
local function register_assertion(packed, sandbox)
  for key, text in next, packed.texts do
    require("say"):set(key, text)
  end
  local function callback(...)
    if not packed.bytes then
      error(("the %s '%s' cannot travel: %s"):format(packed.space, packed.name, packed.refusal), 3)
    end
    return pack.unpack(packed.bytes, sandbox)(...)
  end
  require("luassert"):register(packed.space, packed.name, callback, packed.keys[1], packed.keys[2])
end

---@param each distrun.Scenario
---@return string? bytes
---@return string? refusal
function body.pack(each)
  local bytes, refusal = pack.try_pack(each.body, {}, PROVIDED)
  return bytes and codec.encode("with_comms", { bytes, pack_assertions() }), refusal
end

---@param traceback string
---@return boolean
local function is_from_luassert(traceback)
  return traceback:find "^[^\n]*\n[^\n]*\n[^\n]*luassert[/\\]" ~= nil
end

---A rank's side.
---@param bytes string
---@param seed integer
function body.run(bytes, seed)
  local packed, clean_up = codec.decode(bytes), nil
  local sandbox = setmetatable({}, { __index = _G })
  function sandbox.pending(reason)
    skip.raise(tostring(reason or "pending"), skip.KNOWN_ISSUE)
  end
  function sandbox.finally(action)
    clean_up = action
  end
  for _, assertion in ipairs(packed[2]) do
    register_assertion(assertion, sandbox)
  end
  local run = pack.unpack(packed[1], sandbox)
  dist.manual_seed(seed)
  local ok, raised = script.protect(run)
  local cleaned, problem = script.protect(clean_up or function() end)
  if not cleaned and (ok or raised.kind == "skip") then
    ok, raised = false, problem
  end
  if not ok then
    raised.is_assertion = is_from_luassert(raised.traceback or "")
    error(failure.new(raised))
  end
end

return body
