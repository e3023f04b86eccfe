-- Forbids collectives in code where they could never finish, so that they raise an error at once.
-- For example, rank 1 waits while rank 0 runs the body of `run_on_rank0`, so a barrier in that body
-- would hang. Signal handlers, and entries typed at a breakpoint, have bans too.
local lists = require "distrun.util.lists"
local native = require "distrun.native"
local ranks = require "distrun.util.ranks"
local validate = require "distrun.util.validate"

local collective_ban = {}

---@class distrun.CollectiveBan
---@field waiting? table<integer, true> the world ranks that cannot take part in a call now. nil bans
---every collective, as in a signal handler.
---@field label? string names the guard or the handler in the error message
---@field reason? string replaces a guard's message. It is a format with %s for the call and the ranks.

local GUARD_MESSAGE = "%s: this call inside the guard %s needs %s, which cannot run until it ends"

local active = {} ---@type distrun.CollectiveBan[]

---Raises an error if a call that needs these world ranks is banned now.
---@param call string
---@param needed integer[]
function collective_ban.check(call, needed)
  for _, ban in ipairs(active) do
    if not ban.waiting then
      validate.fail("%s: collectives cannot be used in %s", call, ban.label)
    end
    local unavailable = lists.filter(needed, function(rank)
      return ban.waiting[rank]
    end)
    if #unavailable > 0 and ban.reason then
      validate.fail(ban.reason, call, ranks.label(unavailable))
    elseif #unavailable > 0 then
      validate.fail(GUARD_MESSAGE, call, ban.label, ranks.label(unavailable))
    end
  end
end

---Starts a ban. Bans nest, and all of them apply.
---@param ban distrun.CollectiveBan
function collective_ban.push(ban)
  active[#active + 1] = ban
  native.set_collectives_banned(true)
end

---Ends the latest ban.
function collective_ban.pop()
  active[#active] = nil
  native.set_collectives_banned(#active > 0)
end

return collective_ban
