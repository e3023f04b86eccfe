-- Skipping: a rank ends without having failed, and the ranks that then wait for it skip too.
local failure = require "distrun.util.failure"
local identity = require "distrun.process.identity"
local native = require "distrun.native"
local store = require "distrun.process.store_client"
local supervisor_link = require "distrun.process.supervisor_link"

local skip = {}

local FOLLOWS_FROM_A_SKIP = { peer_exited = true, guard = true }

---While busted runs in this process, this function raises the error that busted takes for a skip.
---@type fun(message: string)?
skip.in_busted = nil

---@param rank integer
---@return string
local function key_of(rank)
  return "distrun/skipped/" .. rank
end

---Lets the other ranks tell our skip from an early exit. A status of 0 withdraws the skip.
---@param status integer
function skip.announce(status)
  if identity.launcher and not supervisor_link.is_join_pending() then
    store:set(key_of(identity.rank), status)
  end
end

---@param reason string
---@param status integer
---@return distrun.Failure
function skip.new(reason, status)
  return failure.new {
    kind = "skip",
    ranks = { identity.rank },
    message = reason,
    exit_code = status,
    location = native.locate(),
  }
end

---@param reason string
---@param status integer
function skip.raise(reason, status)
  skip.announce(status)
  if skip.in_busted then
    skip.in_busted(reason)
  end
  error(skip.new(reason, status))
end

---Turns a failure into a skip if all its culprits have skipped.
---@param raised distrun.Failure
---@return distrun.Failure
function skip.follow(raised)
  if not FOLLOWS_FROM_A_SKIP[raised.kind] then
    return raised
  end
  local status
  for _, rank in ipairs(raised.ranks) do
    status = store:add(key_of(rank), 0)
    if status == 0 then
      return raised
    end
  end
  if not status then
    return raised
  end
  skip.announce(status)
  return {
    kind = "skip",
    ranks = raised.ranks,
    message = raised.message,
    exit_code = status,
    follows = true,
  }
end

return skip
