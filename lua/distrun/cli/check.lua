-- distrun check: runs distrun.check on fresh ranks, and says what is wrong.
local check_job = require "distrun.check.job"
local check_report = require "distrun.check.report"
local lazy = require "distrun.util.lazy"
local parsers = require "distrun.plan.option_parsers"
local run = require "distrun.cli.run"
local size = require "distrun.util.size"
local subcommand = require "distrun.cli.command_options"

local endpoints = lazy "distrun.net.endpoint"
local owner_output = lazy "distrun.job.owner_output"

local HAS_FINDINGS = 3

---@type distrun.OptionParser
local function factor(text)
  return (tonumber(text) or 0) > 1 and tonumber(text) or nil, "a number above 1"
end

-- stylua: ignore
local OPTIONS = {
  { "--level", "LEVEL", parsers.one_of("quick", "full"), "full takes minutes, and tests most of the memory (quick)." },
  { "--python", "[PATH]", subcommand.path, "Test that each host imports the same PyTorch." },
  { "--script", "FILE", subcommand.path, "Add a site's tests: a Lua file that returns functions by name." },
  { "--baseline", "FILE", subcommand.path, "Compare with the --json of an earlier check." },
  { "--json", "FILE", subcommand.path, "Save the report as JSON. A FILE of - is standard output." },
  { "--plot", "FILE", subcommand.path, "Draw a heat map of the links as SVG." },
  { "--healthy", "FILE", subcommand.path, "Write a host file of the hosts without findings." },
  { "--rounds", "N", subcommand.whole_from(1), "Of pairs, at most (15). N ranks have N - 1 in all." },
  { "--slowdown", "F", factor, "This many times slower than typical is a finding (3; accelerators 1.8)." },
  { "--memory", "SIZE", size.parse, "To time on each device (16M; accelerators 256M)." },
  { "--fill", "SIZE", size.parse, "To test on each device at the full level (most of its memory)." },
  { "--message", "SIZE", size.parse, "To send over each link (1M; accelerators 64M)." },
}

local HELP = [[
Usage: distrun check [-n N] [--hosts LIST] [options]

Tests hosts, devices and links, lists only what is wrong, and then exits with 3. Without -n there is
a rank for each device or core. A rank that is silent for --timeout (5s; accelerators 60s) counts as
hung. The options of distrun --help apply too.
]]

---@param job distrun.CheckJob
---@param report distrun.CheckReport
---@return integer status
local function publish(job, report)
  local out = io.stdout
  for name in pairs(check_report.FORMS) do
    if job.request[name] == "/dev/stdout" then
      out = io.stderr
    end
  end
  for _, each in ipairs(report.skipped) do
    io.stderr:write(
      ("distrun: note: %s was not tested in full: %s\n"):format(each.test, each.reason)
    )
  end
  out:write(check_report.format(report))
  out:flush()
  local _, errors = job:write_files(report)
  for _, err in ipairs(errors) do
    io.stderr:write("distrun: ", err, "\n")
  end
  return report.findings[1] and HAS_FINDINGS or errors[1] and 1 or 0
end

---@param job distrun.CheckJob
---@param owner distrun.Owner
---@return integer? status
---@return string? err
local function run_check(job, owner)
  local plan, settings = job:plan(owner)
  if not plan and settings then
    return nil, settings --[[@as string]]
  elseif not plan then
    return publish(job, assert(job:conclude()))
  end
  ---@cast settings distrun.RunSettings
  function settings.judge(outcome)
    local report = job:conclude(outcome)
    local status = report and publish(job, report) or 0
    if status ~= 0 then
      outcome:overrule(status, check_report.format(assert(report)):sub(1, -2))
    elseif not outcome.ok then
      owner_output.print_report(outcome)
    end
  end
  local outcome, err = owner:run(plan, settings)
  return outcome and outcome.exit_code, err
end

---@param line distrun.CommandLine
---@return integer? status
---@return string? err
return function(line)
  local values, err = subcommand.parse(line, OPTIONS, HELP)
  if not values then
    return not err and 0 or nil, err
  elseif values.arguments[1] then
    return nil, ("check takes no arguments, but got '%s'"):format(values.arguments[1])
  elseif values.fill and values.level ~= "full" then
    return nil, "--fill needs --level full"
  end
  local listener = line.cluster and line.cluster.listener
  if listener and (values.script or values.python) then
    err = endpoints.check_for_code(listener.endpoint, "check with --script or --python")
  end
  local job
  if not err then
    job, err = check_job.new(values, line.options, subcommand.show_progress)
  end
  if not job then
    return nil, err
  end
  return run_check(
    job,
    run.new_owner(line, { arguments = { "distrun", "check" }, title = "check" })
  )
end
