-- The public module `distrun.test`: `with_comms`, and the functions that skip a test.
local backend = require "distrun.process.backend"
local device = require "distrun.process.device"
local exit_status = require "distrun.util.exit_status"
local failure = require "distrun.util.failure"
local identity = require "distrun.process.identity"
local lazy = require "distrun.util.lazy"
local skip = require "distrun.process.skip"
local validate = require "distrun.util.validate"

local define = lazy "distrun.test.define"

local test = {}

---`with_comms([options,] body)`: makes a test function that runs `body` on ranks.
---@param options distrun.TestOptions|function
---@param body? function
---@return function
function test.with_comms(options, body)
  if type(options) == "function" and body == nil then
    return test.with_comms({}, options)
  end
  validate.type("with_comms", "the body", body, "function")
  return (
    define.test(options --[[@as table]], body --[[@as function]])
  )
end

---@param call string
---@param reason any
---@return string
local function check_reason(call, reason)
  validate.type(call, "the reason", reason, "string")
  return reason
end

---Skips the test.
---@param reason? string
function test.skip(reason)
  skip.raise(check_reason("skip", reason or "no reason was given"), exit_status.SKIPPED_KNOWN_ISSUE)
end

---Skips the test because of a known bug.
---@param reason string
function test.known_issue(reason)
  skip.raise(
    "known issue: " .. check_reason("known_issue", reason),
    exit_status.SKIPPED_KNOWN_ISSUE
  )
end

---Skips unless this rank sees at least `count` devices.
---@param count integer
---@param kind? string by default this rank's device type; the CPU counts as one device
function test.requires_devices(count, kind)
  validate.whole("requires_devices", "the count", count, 0, 2 ^ 31)
  local visible = device.count(kind)
  if visible < count then
    local reason = "needs %d %s device%s, and has %d"
    skip.raise(
      reason:format(count, kind or device.type(), count == 1 and "" or "s", visible),
      exit_status.SKIPPED_TOO_FEW
    )
  end
end

---Skips unless the world has at least `count` ranks.
---@param count integer
function test.requires_world_size(count)
  validate.whole("requires_world_size", "the size", count, 1, 2 ^ 31)
  if identity.world_size < count then
    local reason = "needs a world of at least %d ranks, and has %d"
    skip.raise(reason:format(count, identity.world_size), exit_status.SKIPPED_TOO_FEW)
  end
end

---Skips in a world of one rank.
function test.requires_distributed()
  test.requires_world_size(2)
end

---Skips unless this backend can be used here.
---@param name string
function test.requires_backend(name)
  validate.name("requires_backend", "backend", name, backend.NAMES)
  local reason = backend.probe(name).reason
  if reason then
    skip.raise(("needs backend %s: %s"):format(name, reason), exit_status.SKIPPED_NO_BACKEND)
  end
end

---Calls `body`, and skips if it raises an error that contains one of the markers. A marker is plain
---text, and not a pattern.
---@param markers string|string[]
---@param reason string
---@param body function
---@param ... any
---@return any ...
function test.skip_on_unsupported(markers, reason, body, ...)
  local call = "skip_on_unsupported"
  if type(markers) ~= "table" then
    markers = { markers }
  end
  for i = 1, math.max(#markers, 1) do -- an empty list fails as a missing first marker
    validate.type(call, "a marker", markers[i], "string")
  end
  check_reason(call, reason)
  validate.type(call, "the body", body, "function")
  local function finish(ok, ...)
    if ok then
      return ...
    end
    local text = failure.text((...))
    for _, marker in ipairs(markers) do
      if text:find(marker, 1, true) then
        skip.raise(("%s (%s)"):format(reason, text:match "[^\n]*"), exit_status.SKIPPED_KNOWN_ISSUE)
      end
    end
    error((...), 0)
  end
  return finish(failure.pass(body, ...))
end

return test
