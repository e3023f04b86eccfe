-- Runs a scenario in a process that is already a rank, as under `distrun -n 4 test`. A scenario that
-- needs a different world is skipped.
local backend = require "distrun.process.backend"
local device = require "distrun.process.device"
local exit_status = require "distrun.util.exit_status"
local fault = require "distrun.process.fault_injection"
local harness = require "distrun.test.harness"
local identity = require "distrun.process.identity"
local lazy = require "distrun.util.lazy"
local skip = require "distrun.process.skip"

local dist = lazy "distrun"
local world_rank = lazy "distrun.test.world_rank"

-- The job options that a scenario may have here. Any other option needs ranks that are started for it.
local SUPPORTED_OPTIONS = { backend = true, device = true, inject = true, share_devices = true }

---@param each distrun.Scenario
---@return string? reason why the scenario cannot run on this world
local function find_skip_reason(each)
  if each.world_size and each.world_size ~= identity.world_size then
    return ("needs a world of %d ranks, and has %d"):format(each.world_size, identity.world_size)
  end
  for name in pairs(each.options) do
    if not SUPPORTED_OPTIONS[name] then
      return ("needs ranks of its own, for the option %s"):format(name)
    end
  end
  for name, actual in pairs { device = device.type(), backend = backend.name() } do
    local wanted = each.options[name] or "auto"
    if wanted ~= "auto" and wanted ~= actual then
      return ("needs %s %s, and has %s"):format(name, wanted, actual)
    end
  end
  if each.expect and not harness.busted then
    return "needs distrun test, for the option expect"
  end
  return nil
end

---@param each distrun.Scenario
return function(each)
  local reason = find_skip_reason(each)
  if reason then
    if each.label ~= "" then
      reason = each.label .. " " .. reason
    end
    skip.raise(reason, exit_status.SKIPPED_TOO_FEW)
  elseif harness.busted then -- the job's owner enforces the timeout, and judges the expectation
    world_rank.notify {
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
  local ok, err = pcall(each.body)
  if ok then
    ok, err = pcall(fault.require_fired)
  end
  disarm()
  if not ok then
    error(err, 0)
  end
end
