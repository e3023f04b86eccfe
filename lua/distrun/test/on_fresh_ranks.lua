-- Running a scenario as a job of its own.
local attachments = require "distrun.test.attachments"
local backend = require "distrun.process.backend"
local body = require "distrun.test.body"
local exit_status = require "distrun.util.exit_status"
local harness = require "distrun.test.harness"
local lazy = require "distrun.util.lazy"
local options = require "distrun.plan.options"
local scenario = require "distrun.test.scenario"
local settings = require "distrun.process.settings"
local skip = require "distrun.process.skip"

local spawn = lazy "distrun.api.spawn"
local test_result = lazy "distrun.test.result"

local DEFAULT_WORLD_SIZE = 2

---@param each distrun.Scenario
---@return distrun.JobOptions
local function choose_options(each)
  local chosen = options.merge(settings.options, each.options)
  chosen.nproc, chosen.timeout = each.world_size or DEFAULT_WORLD_SIZE, nil
  chosen.time_limit = chosen.time_limit or scenario.timeout(each.timeout)
  chosen.notice, chosen.standalone = chosen.notice or 0, not chosen.hosts
  local reason, kind = scenario.find_skip_reason(chosen, chosen.nproc --[[@as integer]])
  if not backend.is_automatic(chosen) and reason then
    skip.raise((each.label .. " " .. reason):match "^ ?(.*)", exit_status.SKIPPED_NO_BACKEND)
  elseif reason and backend.choose_device(chosen) then -- too few accelerators
    kind = "cpu"
  end
  chosen.device = kind or chosen.device
  return chosen
end

---@param owner distrun.Owner
---@param request distrun.Request
---@return distrun.Outcome? outcome
---@return string? err
local function run(owner, request)
  local plan, err = owner:plan()
  if not plan then
    return nil, err
  end
  local watcher = {}
  function watcher.watch(_, job, event)
    attachments.watch(job.plan, event)
  end
  attachments.prepare(plan)
  return spawn.run(owner, plan, { request = request, watcher = watcher })
end

---@param each distrun.Scenario
return function(each)
  local program = { arguments = { "distrun", "(test)" }, title = "test at " .. each.location }
  local chosen = choose_options(each)
  local packed, err = body.pack(each)
  local outcome
  if packed then
    local request = { call = { "distrun.test.body", "run", packed, each.seed } }
    outcome, err = spawn.with_owner(chosen, program, nil, function(owner)
      return run(owner, request)
    end)
  end
  if not outcome then
    error(("%s: with_comms: %s"):format(each.location, err), 0)
  end
  local status, message = test_result.of(outcome, each.expect, each.location)
  if status == "pending" and not harness.busted then
    skip.raise(outcome.cause.message, outcome.exit_code)
  end
  harness.end_test(status, message)
end
