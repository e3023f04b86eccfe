-- Waiting for other nodes before a job runs: with notices, and never for ever.
local defaults = require "distrun.util.defaults"
local duration = require "distrun.util.duration"
local failure = require "distrun.util.failure"
local native = require "distrun.native"

local patience = {}

local TIME_LIMIT_STATUS = 124

---Raises what ends a job before it has begun.
---@param kind string
---@param format string
---@param ... any
function patience.fail(kind, format, ...)
  error(failure.new { kind = kind, ranks = {}, message = format:format(...) }, 0)
end

---Gives a function to call after each vain look. That raises once time is up, and else gives the time
---at which to call it again at the latest.
---@param options distrun.JobOptions
---@param describe fun(): string what is awaited
---@param extra? number seconds, for one who waits for somebody else's verdict
---@return fun(): number
function patience.begin(options, describe, extra)
  local began, timeout = native.now(), options.timeout or defaults.TIMEOUT
  timeout = timeout > 0 and timeout or math.huge
  local limit = (options.time_limit or 0) > 0 and options.time_limit or math.huge
  local notice = not extra and options.notice or defaults.NOTICE
  notice = notice > 0 and notice or defaults.NOTICE
  local seconds = math.min(timeout, limit)
  return function()
    local waited = native.now() - began
    if waited >= seconds + (extra or 0) then
      error(
        failure.new {
          kind = "timeout",
          ranks = {},
          message = ("gave up after %s of waiting for %s"):format(
            duration.format(seconds),
            describe()
          ),
          exit_code = limit < timeout and TIME_LIMIT_STATUS or nil,
        },
        0
      )
    elseif waited >= notice then
      io.stderr:write(
        ("distrun: still waiting, after %s, for %s\n"):format(duration.format(notice), describe())
      )
      notice = 2 * notice
    end
    return began + math.min(notice, seconds + (extra or 0))
  end
end

---Calls the job's owner until it answers, since it may start later than we do.
---@param find fun(): distrun.Invitation?, string? where it is, as far as that is known yet
---@param greeting table
---@param options distrun.JobOptions
---@param who string the owner, in a message
---@param deadline? number
---@return distrun.Link? link nil at the deadline
---@return distrun.Invitation? invitation
function patience.call(find, greeting, options, who, deadline)
  local channel, state, pause = require "distrun.net.secure_link", "", 0.001
  local check = patience.begin(options, function()
    return who .. state
  end)
  repeat
    local invitation, problem = find()
    local link, is_final
    if invitation then
      link, problem, is_final =
        channel.dial(invitation, greeting, math.min(check(), deadline or math.huge))
    end
    state = ("%s: %s"):format(invitation and " " .. channel.describe(invitation) or "", problem)
    if link then
      return link, invitation
    elseif is_final then
      patience.fail("error", "cannot join %s%s", who, state)
    end
    check()
    native.sleep(pause)
    pause = math.min(1.5 * pause, 0.25)
  until native.now() >= (deadline or math.huge)
  return nil
end

return patience
