-- Code in which some collectives could never finish: the body of a guard, and a signal handler.
local native = require "distrun.native"
local ranks = require "distrun.util.ranks"
local validate = require "distrun.util.validate"

local restriction = {}

---@class distrun.Restriction
---@field label? string
---@field reason? string a format for the call and the ranks, unless this is a guard or a handler
---@field waiting? table<integer, true> the world ranks that wait for the body; nil in a handler

local active = {} ---@type distrun.Restriction[]

---Raises if a call that needs these world ranks is not allowed here.
---@param call string
---@param needed integer[]
function restriction.check(call, needed)
  for _, rule in ipairs(active) do
    if not rule.waiting then
      validate.fail("%s: collectives cannot be used in %s", call, rule.label)
    end
    local stuck = {}
    for _, rank in ipairs(needed) do
      stuck[#stuck + 1] = rule.waiting[rank] and rank or nil
    end
    if #stuck > 0 and rule.reason then
      validate.fail(rule.reason, call, ranks.label(stuck))
    elseif #stuck > 0 then
      local reason = "%s: this call inside the guard %s needs %s, which cannot run until it ends"
      validate.fail(reason, call, rule.label, ranks.label(stuck))
    end
  end
end

---@param rule distrun.Restriction
function restriction.push(rule)
  active[#active + 1] = rule
  native.set_restricted(true)
end

function restriction.pop()
  active[#active] = nil
  native.set_restricted(#active > 0)
end

return restriction
