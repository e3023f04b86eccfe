-- distrun check: runs distrun.check on fresh ranks, and says what is wrong.
local file = require "distrun.util.file"
local heat_map = require "distrun.check.heat_map"
local json = require "distrun.util.json"
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local ranks = require "distrun.util.ranks"
local run = require "distrun.cli.run"
local size = require "distrun.util.size"
local subcommand = require "distrun.cli.command_options"

local cluster_check = lazy "distrun.check"
local lost_ranks = lazy "distrun.check.lost_ranks"
local owner_output = lazy "distrun.job.owner_output"

local VERSION, HAS_FINDINGS = 1, 3
local JOIN_TIMEOUT, GRACE = 30, 1
-- If no rank reports anything for this many timeouts, all of them are taken to hang.
local SILENT_TIMEOUTS = 10

---@type distrun.OptionParser
local function factor(text)
  return (tonumber(text) or 0) > 1 and tonumber(text) or nil, "a number above 1"
end

-- stylua: ignore
local OPTIONS = {
  { "--json", "FILE", subcommand.path, "Save the report as JSON. A FILE of - is standard output." },
  { "--plot", "FILE", subcommand.path, "Draw a heat map of the links as SVG." },
  { "--healthy", "FILE", subcommand.path, "Write a host file of the hosts without findings." },
  { "--rounds", "N", subcommand.whole_from(1), "Of pairs, at most (15). N ranks have N - 1 in all." },
  { "--slowdown", "F", factor, "This many times slower than typical is a finding (3; accelerators 1.8)." },
  { "--memory", "SIZE", size.parse, "To test on each device (16M; accelerators 256M)." },
  { "--message", "SIZE", size.parse, "To send over each link (1M; accelerators 64M)." },
}

local HELP = [[
Usage: distrun check [-n N] [--hosts LIST] [options]

Tests hosts, devices and links, lists only what is wrong, and then exits with 3. Without -n there is
a rank for each device or core. A rank that is silent for --timeout (5s; accelerators 60s) counts as
hung. The options of distrun --help apply too.
]]

---@class distrun.CheckWatcher: distrun.Watcher
---@field silence_timeout number
---@field step {title: string, test: string, findings: distrun.Finding[]} the latest
---@field report? distrun.CheckReport
local Watcher = {}
Watcher.__index = Watcher

---@param job distrun.Job
---@param event distrun.Event
function Watcher:watch(job, event)
  local topic = event.kind == "rank_event" and event.topic
  if topic then
    self.deadline = native.now() + self.silence_timeout
  end
  if topic == "step" then
    self.step = event.value
  elseif topic == "report" then
    self.report = self.report or event.value
  end
  subcommand.show_progress(topic == "step" and self.step.title .. " " or "")
  if event.kind == "deadline" or topic == "report" and not self.report.ok then
    self.deadline = nil
    job:stop(native.signals.TERM, "unneeded")
  end
end

---@param hosts distrun.Host[]
---@return integer
local function count_slots(hosts)
  local count = 0
  for _, host in ipairs(hosts) do
    count = count + (host.slots or 1)
  end
  return count
end

---Plans the job without the hosts that cannot take part, each of which is a finding.
---@param owner distrun.Owner
---@param findings distrun.Finding[]
---@return distrun.Plan? plan nil, without an error, if no host is left
---@return string? err
local function make_plan(owner, findings)
  local options, cluster = owner.options, owner.cluster
  local ok, plan, err = pcall(owner.plan, owner)
  if ok and plan then
    return plan
  end
  local blamed = cluster and owner.mode.owner_starts_nodes and cluster:drop_blamed()
  if not cluster or not blamed then
    if not ok then
      error(plan, 0)
    end
    return nil, err
  end
  local left, all = {}, options.hosts or assert(cluster.hosts)
  for _, host in ipairs(all) do
    if blamed[host.name] then
      table.insert(
        findings,
        { ranks = {}, host = host.name, test = "join", message = tostring(err or plan) }
      )
    else
      table.insert(left, host)
    end
  end
  if #left == 0 or #left == #all then
    return nil
  end
  options.hosts, cluster.hosts = options.hosts and left, cluster.hosts and left
  if type(options.nproc) == "number" then
    options.nproc = math.max(math.floor(options.nproc * count_slots(left) / count_slots(all)), 1)
  end
  return make_plan(owner, findings)
end

---@param report distrun.CheckReport
---@return string
local function format_findings(report)
  local lines, hosts, count = {}, {}, 0
  for i, each in ipairs(report.findings) do
    local who = each.ranks[1] and ranks.label(each.ranks) .. " on " .. each.host or each.host
    local device = each.device and each.device ~= "cpu" and " (" .. each.device .. ")" or ""
    lines[i] = ("%s%s: %s: %s\n"):format(who, device, each.test, each.message)
  end
  for _, rank in ipairs(report.ranks) do
    if not hosts[rank.host] then
      hosts[rank.host], count = true, count + 1
    end
  end
  local function plural(number, noun)
    return ("%s %s%s"):format(number == 0 and "no" or number, noun, number == 1 and "" or "s")
  end
  lines[#lines + 1] = ("%s among %s on %s\n"):format(
    plural(#lines, "finding"),
    plural(#report.ranks, "rank"),
    plural(count, "host")
  )
  return table.concat(lines)
end

---@param report distrun.CheckReport
---@return string
local function format_healthy(report)
  local slots, order, lines = {}, {}, {}
  for _, rank in ipairs(report.ranks) do
    if not slots[rank.host] then
      order[#order + 1] = rank.host
    end
    slots[rank.host] = (slots[rank.host] or 0) + 1
  end
  for _, finding in ipairs(report.findings) do
    for _, rank in ipairs(finding.ranks) do
      slots[report.ranks[rank + 1].host] = nil
    end
  end
  for _, host in ipairs(order) do
    if slots[host] then
      lines[#lines + 1] = ("%s slots=%d\n"):format(host, slots[host])
    end
  end
  return table.concat(lines)
end

---@param report distrun.CheckReport
---@return string
local function format_json(report)
  for _, finding in ipairs(report.findings) do
    finding.message = native.repair_utf8(finding.message)
  end
  local kept = {
    version = VERSION,
    ok = not report.findings[1],
    findings = report.findings,
    ranks = report.ranks,
    links = report.links,
  }
  return json.encode(kept, { indent = 2 }) .. "\n"
end

local FORMS = { json = format_json, plot = heat_map, healthy = format_healthy }

---@param report distrun.CheckReport
---@param values table
---@return integer status
local function publish(report, values)
  local status, out = report.findings[1] and HAS_FINDINGS or 0, io.stdout
  for name in pairs(FORMS) do
    if values[name] == "/dev/stdout" then
      out = io.stderr
    end
  end
  out:write(format_findings(report))
  out:flush()
  for name, format in pairs(FORMS) do
    local err = values[name] and file.write(values[name], format(report))
    if err then
      io.stderr:write("distrun: ", err, "\n")
      status = status == 0 and 1 or status
    end
  end
  return status
end

---@param owner distrun.Owner
---@param plan distrun.Plan
---@param values table
---@param timeout? number
---@param absent distrun.Finding[] about the hosts that the plan lacks
---@return integer? status
---@return string? err
local function run_check(owner, plan, values, timeout, absent)
  local defaults = cluster_check.DEFAULTS[plan.device == "cpu" and "cpu" or "accelerator"]
  local own = { timeout = timeout or defaults.timeout }
  own.rounds, own.slowdown, own.memory, own.message =
    values.rounds, values.slowdown, values.memory, values.message
  local watcher = setmetatable(
    { silence_timeout = own.timeout > 0 and SILENT_TIMEOUTS * own.timeout or math.huge },
    Watcher
  )
  watcher.step = { title = "", test = "join", findings = {} }
  watcher.deadline = native.now() + watcher.silence_timeout
  local request = { call = { "distrun.check.rank", "run", own, plan.layout.hosts } }
  local function conclude(outcome)
    subcommand.show_progress ""
    local is_cut_short = outcome.stopped_by
      or outcome.has_job_error
      or (outcome.cause or {}).kind == "time_limit"
    if not watcher.report and not outcome.ok and is_cut_short then
      owner_output.print_report(outcome)
      return
    end
    local report = lost_ranks(watcher.report, watcher.step, outcome)
    report.findings = table.move(report.findings, 1, #report.findings, #absent + 1, absent)
    local status = publish(report, values)
    if status ~= 0 then
      outcome:overrule(status, format_findings(report):sub(1, -2))
    elseif not outcome.ok then
      owner_output.print_report(outcome)
    end
  end
  local outcome, err = owner:run(plan, { request = request, watcher = watcher, judge = conclude })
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
  end
  for name in pairs(FORMS) do
    err = err or values[name] and file.check_writable(values[name])
  end
  local options, timeout, absent = line.options, line.options.timeout, {}
  if not options.nproc_per_node then
    options.nproc = options.nproc or "auto"
  end
  options.keep_going, options.max_restarts, options.notice = true, nil, options.notice or 0
  options.timeout, options.grace = timeout or JOIN_TIMEOUT, options.grace or GRACE
  if err then
    return nil, err
  end
  local owner = run.new_owner(line, { arguments = { "distrun", "check" }, title = "check" })
  local plan
  plan, err = make_plan(owner, absent)
  if plan then
    return run_check(owner, plan, values, timeout, absent)
  elseif err then
    return nil, err
  end
  return publish({ ok = false, findings = absent, ranks = {}, links = {}, survivors = {} }, values)
end
