-- Running a scenario as one rank of the world that the suite runs on.
local backend = require "distrun.process.backend"
local device = require "distrun.process.device"
local fault = require "distrun.process.fault"
local harness = require "distrun.test.harness"
local identity = require "distrun.process.identity"
local lazy = require "distrun.util.lazy"
local skip = require "distrun.process.skip"

local dist = lazy "distrun"
local world_rank = lazy "distrun.test.world_rank"

local HONOURED = { backend = true, device = true, inject = true, share_devices = true }

---@param each distrun.Scenario
---@return string? reason why this world will not do
local function find_obstacle(each)
  if each.world_size and each.world_size ~= identity.world_size then
    return ("needs a world of %d ranks, and has %d"):format(each.world_size, identity.world_size)
  end
  for name in pairs(each.options) do
    if not HONOURED[name] then
      return ("needs ranks of its own, for the option %s"):format(name)
    end
  end
  for name, actual in pairs { device = device.type(), backend = backend.name() } do
    local wanted = each.options[name] or "auto"
    if wanted ~= "auto" and wanted ~= actual then
      return ("needs %s %s, and has %s"):format(name, wanted, actual)
    end
  end
  return not harness.busted and each.expect and "needs distrun test, for the option expect" or nil
end

---@param each distrun.Scenario
return function(each)
  local obstacle = find_obstacle(each)
  if obstacle then
    skip.raise((each.label .. " " .. obstacle):match "^ ?(.*)", skip.TOO_FEW)
  elseif harness.busted then
    world_rank.tell {
      event = "settings",
      timeout = each.timeout,
      expect = each.expect,
    }
  end
  dist.manual_seed(each.seed)
  if not each.options.inject then
    each.body()
    return
  end
  for _, planned in ipairs(each.options.inject) do
    if planned.rank >= identity.world_size then
      error(
        ("%s: with_comms: there is no rank %d for its fault"):format(each.location, planned.rank),
        0
      )
    end
  end
  local disarm = fault.arm(fault.select(each.options.inject, identity.rank, 0))
  local ok, problem = pcall(each.body)
  disarm()
  if not ok then
    error(problem, 0)
  end
end
