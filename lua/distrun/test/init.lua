-- The public module for tests: `with_comms`, and the ways to skip.
local backend = require "distrun.process.backend"
local device = require "distrun.process.device"
local failure = require "distrun.util.failure"
local identity = require "distrun.process.identity"
local lazy = require "distrun.util.lazy"
local skip = require "distrun.process.skip"
local validate = require "distrun.util.validate"

local scenario = lazy "distrun.test.scenario"

local test = {}

---`with_comms([options,] body)`: a test that runs `body` on ranks.
---@param options distrun.TestOptions|function
---@param body? function
---@return function
function test.with_comms(options, body)
  if type(options) == "function" and body == nil then
    return test.with_comms({}, options)
  end
  validate.type("with_comms", "the body", body, "function")
  return (
    scenario.define(options --[[@as table]], body --[[@as function]])
  )
end

---@param call string
---@param reason any
---@return string
local function check_reason(call, reason)
  validate.type(call, "the reason", reason, "string")
  return reason
end

---@param reason? string
function test.skip(reason)
  skip.raise(check_reason("skip", reason or "no reason was given"), skip.KNOWN_ISSUE)
end

---@param reason string
function test.known_issue(reason)
  skip.raise("known issue: " .. check_reason("known_issue", reason), skip.KNOWN_ISSUE)
end

---@param count integer
---@param kind? string by default this rank's device type; the CPU counts as one device
function test.requires_devices(count, kind)
  validate.whole("requires_devices", "the count", count, 0, 2 ^ 31)
  local visible = device.count(kind)
  if visible < count then
    local reason = "needs %d %s device%s, and has %d"
    skip.raise(
      reason:format(count, kind or device.type(), count == 1 and "" or "s", visible),
      skip.TOO_FEW
    )
  end
end

---@param count integer at least this many
function test.requires_world_size(count)
  validate.whole("requires_world_size", "the size", count, 1, 2 ^ 31)
  if identity.world_size < count then
    local reason = "needs a world of at least %d ranks, and has %d"
    skip.raise(reason:format(count, identity.world_size), skip.TOO_FEW)
  end
end

---Skips in a world of one rank.
function test.requires_distributed()
  test.requires_world_size(2)
end

---@param name string
function test.requires_backend(name)
  validate.name("requires_backend", "backend", name, backend.NAMES)
  local reason = backend.probe(name).reason
  if reason then
    skip.raise(("needs backend %s: %s"):format(name, reason), skip.NO_BACKEND)
  end
end

---Calls `body`, and skips if its error contains one of the markers, as plain text.
---@param markers string|string[]
---@param reason string
---@param body function
---@param ... any
---@return any ...
function test.skip_on_unsupported(markers, reason, body, ...)
  local call, list = "skip_on_unsupported", type(markers) == "table" and markers or { markers }
  for i = 1, math.max(#list, 1) do
    validate.type(call, "a marker", list[i], "string")
  end
  check_reason(call, reason)
  validate.type(call, "the body", body, "function")
  local function finish(ok, ...)
    if ok then
      return ...
    end
    local text = failure.text((...))
    for _, marker in ipairs(list) do
      if
        text:find(marker --[[@as string]], 1, true)
      then
        skip.raise(("%s (%s)"):format(reason, text:match "[^\n]*"), skip.KNOWN_ISSUE)
      end
    end
    error((...), 0)
  end
  return finish(failure.pass(body, ...))
end

return test
