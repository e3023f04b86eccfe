-- A check as a job of fresh ranks, from the side of its owner. `distrun check` and `check.hosts` run it.
local absent_hosts = require "distrun.api.absent_hosts"
local baseline = require "distrun.check.baseline"
local check_report = require "distrun.check.report"
local defaults = require "distrun.check.defaults"
local file = require "distrun.util.file"
local lists = require "distrun.util.lists"
local lost_ranks = require "distrun.check.lost_ranks"
local native = require "distrun.native"
local site_tests = require "distrun.check.site_tests"

local check_job = {}

---@class distrun.CheckRequest: distrun.CheckOptions
---@field baseline? string
---@field json? string
---@field plot? string
---@field healthy? string
---@field script? string a path

local JOIN_TIMEOUT, GRACE = 30, 1
-- If no rank reports anything for this many timeouts, all of them are taken to hang.
local SILENT_TIMEOUTS = 10

---@class distrun.CheckJob: distrun.Watcher
---@field request distrun.CheckRequest
---@field own table what the ranks are given
---@field earlier? distrun.CheckReport
---@field given_hosts? distrun.Host[]
---@field absent distrun.AbsentHost[]
---@field step {title: string, test: string, findings: distrun.Finding[]} the latest
---@field report? distrun.CheckReport
---@field show_progress fun(text: string)
local CheckJob = {}
CheckJob.__index = CheckJob

---@param extra_seconds? number
function CheckJob:renew_deadline(extra_seconds)
  local silence = self.own.timeout > 0 and SILENT_TIMEOUTS * self.own.timeout or math.huge
  self.deadline = native.now() + silence + (extra_seconds or 0)
end

---@param job distrun.Job
---@param event distrun.Event
function CheckJob:watch(job, event)
  local topic = event.kind == "rank_event" and event.topic
  if topic == "step" then
    self.step = event.value
  elseif topic == "report" then
    self.report = self.report or event.value
  end
  if topic then
    self:renew_deadline(topic == "step" and event.value.extra_seconds or 0)
  end
  self.show_progress(topic == "step" and self.step.title .. " " or "")
  local is_silent = event.kind == "deadline" and native.now() >= (self.deadline or math.huge)
  if is_silent or topic == "report" and not self.report.ok then
    self.deadline = nil
    job:stop(native.signals.TERM, "unneeded")
  end
end

---@param owner distrun.Owner
---@return distrun.Plan? plan nil, without an error, if no host can take part
---@return distrun.RunSettings|string? settings_or_err
function CheckJob:plan(owner)
  self.given_hosts = owner.options.hosts
  local plan, err = absent_hosts.plan(owner, self.absent)
  if not plan then
    return nil, err
  end
  local usual = defaults.for_device(plan.device)
  self.own.timeout, self.own.slowdown =
    self.own.timeout or usual.timeout, self.own.slowdown or usual.slowdown
  self:renew_deadline()
  local request = { call = { "distrun.check.rank", "run", self.own, plan.layout.hosts } }
  return plan, { request = request, watcher = self }
end

---@param outcome? distrun.Outcome nil if no host could take part
---@return distrun.CheckReport? report nil if the job was ended before it had one
function CheckJob:conclude(outcome)
  self.show_progress ""
  local is_cut_short = outcome
    and not outcome.ok
    and (outcome.stopped_by or outcome.has_job_error or outcome.cause.kind == "time_limit")
  if is_cut_short and not self.report then
    return nil
  end
  local report = lost_ranks(self.report, self.step, outcome and outcome.ranks or {})
  local absent = lists.map(self.absent, function(each)
    return { ranks = {}, host = each.host, test = "join", message = each.message }
  end)
  report.findings, report.date =
    lists.union { absent, report.findings }, tostring(os.date "!%Y-%m-%dT%H:%M:%SZ")
  if self.earlier and self.report then
    baseline.compare(
      report,
      self.earlier,
      native.repair_utf8(self.request.baseline),
      self.own.slowdown
    )
  end
  report.ok = not report.findings[1]
  return report
end

---@param report distrun.CheckReport
---@return distrun.Host[] healthy
---@return string[] errors
function CheckJob:write_files(report)
  local healthy, errors = check_report.list_healthy(report, self.given_hosts), {}
  for name, format in pairs(check_report.FORMS) do
    errors[#errors + 1] = self.request[name]
      and file.write(self.request[name], format(report, healthy))
  end
  return healthy, errors
end

---@param request distrun.CheckRequest
---@return {name: string, text: string}? script
---@return string? err
local function read_script(request)
  local text, err = file.read_text(request.script)
  local script = text and { name = request.script, text = text }
  return script, err or select(2, site_tests.load(assert(script)))
end

---Checks all that can be wrong with a request, and sets the job's options for a check.
---@param request distrun.CheckRequest
---@param options distrun.JobOptions which are changed
---@param show_progress fun(text: string)
---@return distrun.CheckJob? job
---@return string? err
function check_job.new(request, options, show_progress)
  local self = { request = request, own = {}, absent = {}, show_progress = show_progress }
  for _, name in ipairs { "rounds", "slowdown", "memory", "message", "level", "fill", "python" } do
    self.own[name] = request[name]
  end
  self.own.timeout, self.step = options.timeout, { title = "", test = "join", findings = {} }
  local err
  if request.script then
    self.own.script, err = read_script(request)
  end
  if request.baseline and not err then
    self.earlier, err = check_report.read(request.baseline)
  end
  for name in pairs(check_report.FORMS) do
    err = err or request[name] and file.check_writable(request[name])
  end
  if not options.nproc_per_node then
    options.nproc = options.nproc or "auto"
  end
  options.keep_going, options.max_restarts, options.notice = true, nil, options.notice or 0
  options.timeout, options.grace = options.timeout or JOIN_TIMEOUT, options.grace or GRACE
  options.spares, options.min_nodes, options.standby = nil, nil, nil
  return not err and setmetatable(self, CheckJob) or nil, err
end

return check_job
