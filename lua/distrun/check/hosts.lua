-- check.hosts: a script runs a check as a job of its own, and gets the report.
local check_job = require "distrun.check.job"
local host_list = require "distrun.util.host_list"
local identity = require "distrun.process.identity"
local job_options = require "distrun.plan.options"
local lists = require "distrun.util.lists"
local read_options = require "distrun.check.options"
local settings = require "distrun.process.settings"
local spawn = require "distrun.api.spawn"
local validate = require "distrun.util.validate"

local CALL = "check.hosts"
local PATHS = { "json", "plot", "healthy", "baseline", "script" }
local OWN_OPTIONS =
  { "rounds", "slowdown", "memory", "message", "level", "fill", "python", unpack(PATHS) }

---@param job distrun.CheckJob
---@param owner distrun.Owner
---@return distrun.CheckReport
local function run(job, owner)
  local plan, run_settings = job:plan(owner)
  if not plan and run_settings then
    validate.fail("%s: %s", CALL, run_settings)
  end
  local outcome = plan and spawn.run(owner, plan, run_settings --[[@as distrun.RunSettings]])
  local report = job:conclude(outcome)
  if not report then
    spawn.raise(assert(outcome))
  end
  return assert(report)
end

---@param options table those of a job and of `distrun check`
---@return distrun.CheckReport
return function(options)
  if identity.world_size > 1 then
    validate.fail("%s: it starts ranks of its own, so start this script without -n", CALL)
  end
  local chosen =
    job_options.merge(settings.options, job_options.from_script(CALL, options, OWN_OPTIONS))
  for _, name in ipairs(PATHS) do
    validate.type(CALL, name, options[name] or "", "string")
  end
  local job, err = check_job.new(options, chosen, function() end)
  if not job then
    validate.fail("%s: %s", CALL, err)
  end
  ---@cast job distrun.CheckJob
  -- A bad option must be an error here, since on the ranks it would be a finding about their hosts.
  local own = {}
  for name, value in next, job.own do
    own[name] = name ~= "script" and value or nil
  end
  if read_options(CALL, own, "cpu").slowdown <= 1 then
    validate.fail("%s: slowdown must be above 1", CALL)
  end
  local program = { arguments = { "distrun", "check" }, title = "check" }
  local report = spawn.with_owner(chosen, program, nil, function(owner)
    return run(job, owner)
  end)
  local healthy, errors = job:write_files(report)
  if errors[1] then
    validate.fail("%s: %s", CALL, errors[1])
  end
  report.healthy = lists.map(healthy, function(host)
    return host_list.format_entry { name = host.name, slots = host.slots, port = host.port }
  end)
  return report
end
