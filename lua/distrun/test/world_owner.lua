-- Running a suite on a world of ranks, with one report. Here busted only reads the options and drives
-- the output handler, and the ranks (world_rank.lua) run the specs. A failure ends their job like any
-- other, which gives the test its message. A new world then takes the suite up after that test.
local attachments = require "distrun.test.attachments"
local exit_status = require "distrun.util.exit_status"
local harness = require "distrun.test.harness"
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local scenario = require "distrun.test.scenario"
local test_result = require "distrun.test.result"

local Outcome = lazy "distrun.report.outcome"
local owner_output = lazy "distrun.job.owner_output"
local report_files = lazy "distrun.report.files"
local spawn = lazy "distrun.api.spawn"
local uv = lazy "luv"

local world_owner = {}

-- In seconds: how long a rank that skips waits for the others to skip too, and how long a rank that
-- has failed may take to clean up.
local SKIP_TIMEOUT, CLEAN_UP_TIMEOUT = 0.2, 1

---@class distrun.OpenUnit: distrun.Unit
---@field started number
---@field has_settings? boolean
---@field expect? distrun.Expectation

---One world's run, as the watcher of its job.
---@class distrun.WorldRun: distrun.Watcher
---@field busted table
---@field size integer
---@field done table<string, true>
---@field open distrun.OpenUnit[] the innermost last
---@field waiting table<integer, distrun.UnitNote> by rank
---@field waiting_count integer
---@field time_up? number when the innermost unit runs out of time
---@field timeout number
---@field default_timeout? number that of --timeout
---@field is_ending? boolean
---@field disagreement? string
local Run = {}
Run.__index = Run

---Hands a result to busted's output handler, and to its count of failures.
---@param busted table
---@param unit distrun.OpenUnit
---@param status distrun.TestStatus
---@param message? string
local function publish(busted, unit, status, message)
  local is_test = unit.descriptor == "it" or unit.descriptor == "pending"
  local element = {
    descriptor = unit.descriptor,
    name = unit.name,
    trace = unit.trace,
    duration = native.now() - unit.started,
  }
  if is_test then
    busted.publish({ "test", "start" }, element)
  end
  if message then
    busted.publish(
      { is_test and status or "error", unit.descriptor },
      element,
      nil,
      message,
      unit.trace
    )
  end
  if is_test then
    busted.publish({ "test", "end" }, element, nil, status)
  end
end

---@param unit distrun.Unit
---@return string
local function location_of(unit)
  return unit.trace.short_src .. ":" .. unit.trace.currentline
end

---@param seconds? number
function Run:restart_timer(seconds)
  self.timeout = scenario.timeout(seconds or self.default_timeout)
  self.time_up = self.timeout > 0 and native.now() + self.timeout or nil
  self.deadline = self.time_up
end

---@param job distrun.Job
---@param answer "go"|"reset"|"stop"
function Run:answer(job, answer)
  for rank in next, self.waiting do
    job:send("reply", { rank = rank, text = answer })
  end
  self.waiting, self.waiting_count = {}, 0
end

---@param job distrun.Job
function Run:wind_down(job)
  self.is_ending, self.deadline = true, self.time_up
  self:answer(job, "stop")
end

---@param note distrun.UnitNote
---@return string
local function describe_step(note)
  if note.unit then
    return ("starts '%s'"):format(note.unit.name)
  elseif note.pending then
    return "skips with " .. note.pending
  end
  return "has nothing more to run here"
end

---Called once every rank waits at the start or the end of a unit.
---@param job distrun.Job
function Run:take_step(job)
  local first, needs_reset = self.waiting[0], false
  for rank, note in pairs(self.waiting) do
    needs_reset = needs_reset or note.needs_reset or false
    if describe_step(note) ~= describe_step(first) then
      local disagreement = "the ranks disagree on the tests: rank 0 %s, but rank %d %s"
      self.disagreement = (first.unit or note.unit)
        and disagreement:format(describe_step(first), rank, describe_step(note))
      return self:wind_down(job)
    end
  end
  if first.unit then
    local unit = first.unit --[[@as distrun.OpenUnit]]
    unit.started = native.now()
    table.insert(self.open, unit)
  else
    local unit = table.remove(self.open)
    self.done[unit.key] = true
    if first.pending or unit.descriptor == "pending" then
      publish(self.busted, unit, "pending", first.pending)
    else
      publish(self.busted, unit, test_result.of(nil, unit.expect, location_of(unit)))
    end
  end
  self:restart_timer()
  self:answer(job, self.busted.skipAll and "stop" or needs_reset and "reset" or "go")
end

---@param job distrun.Job
---@param rank integer
---@param note distrun.UnitNote
function Run:take_note(job, rank, note)
  if note.event == "settings" then
    if not self.open[#self.open].has_settings then
      self.open[#self.open].has_settings, self.open[#self.open].expect = true, note.expect
      self:restart_timer(note.timeout)
    end
    return
  end
  self.waiting[rank], self.waiting_count = note, self.waiting_count + 1
  if self.is_ending then
    self:answer(job, "stop")
  elseif self.waiting_count == self.size then
    self:take_step(job)
  elseif note.pending then -- The others may be waiting for this rank in a collective.
    self.deadline = math.min(self.deadline or math.huge, native.now() + SKIP_TIMEOUT)
  end
end

---@param job distrun.Job
---@param event distrun.Event
---@param outcome distrun.Outcome
function Run:watch(job, event, outcome)
  attachments.watch(job.plan, event)
  if event.kind == "rank_event" and event.topic == "unit" then
    self:take_note(job, event.rank, event.value)
  elseif event.kind == "error" and event.failure.kind ~= "skip" then
    self.time_up = math.min(self.time_up or math.huge, native.now() + CLEAN_UP_TIMEOUT)
    self:wind_down(job)
  elseif event.kind == "console_closed" then -- The time at a breakpoint does not count.
    self:restart_timer(self.timeout)
  elseif event.kind == "exited" or event.kind == "node_lost" then
    self:wind_down(job)
  elseif event.kind == "deadline" and self.deadline ~= self.time_up then
    self:wind_down(job)
  elseif event.kind == "deadline" then
    outcome.time_limit = self.timeout
    self.deadline, self.time_up = nil, nil
    job:stop(native.signals.TERM, "time_limit")
  end
end

---Publishes the result of the unit in which the world has ended.
---@param outcome distrun.Outcome
---@return boolean goes_on
function Run:conclude(outcome)
  local unit = self.disagreement and self.open[1] or self.open[#self.open]
  if self.busted.skipAll or not unit and outcome.ok and not self.disagreement then
    return false
  end
  local suite = {
    descriptor = "suite",
    name = "suite",
    started = native.now(),
    trace = { short_src = "distrun test", currentline = 0 },
  }
  local location = location_of(unit or suite)
  if outcome.ok then
    publish(
      self.busted,
      unit or suite,
      "error",
      location .. ": " .. (self.disagreement or "a rank exited with status 0 in the middle of this")
    )
  else
    publish(self.busted, unit or suite, test_result.of(outcome, (unit or {}).expect, location))
  end
  self.done[(unit or {}).key or ""] = true
  if outcome.plan.mode.has_external_ranks and unit then
    io.stderr:write "distrun: the later tests are not run, since MPI cannot start twice in one job\n"
  end
  return unit ~= nil
    and not self.busted.skipAll
    and not outcome.has_job_error
    and not outcome.plan.mode.has_external_ranks
end

---A whole suite. Its worlds share one time limit, one report and one trace.
---@class distrun.Suite
---@field owner distrun.Owner
---@field files distrun.ReportFiles
---@field last distrun.Outcome that of the latest world
local Suite = {}
Suite.__index = Suite

---Writes the files, with the ranks of the latest world.
---@param status integer
---@return integer status
function Suite:finish(status)
  local last = self.last
  if status == 0 then
    last.ok, last.exit_code, last.cause = true, 0, nil
  elseif status ~= exit_status.TIME_LIMIT or not last.cause then
    last:overrule(status, "the suite has failed")
  end
  local err = report_files.finish(self.files, last)
  if err then
    io.stderr:write("distrun: ", err, "\n")
    return status == 0 and 1 or status
  end
  return status
end

---Runs every test once, on as many worlds as that takes.
---@param busted table
---@param arguments string[]
function Suite:run_once(busted, arguments)
  local done = {}
  repeat
    local plan = assert(self.owner:plan())
    attachments.prepare(plan)
    local run = setmetatable({
      busted = busted,
      size = #plan.ranks,
      default_timeout = plan.options.timeout,
      done = done,
      open = {},
      waiting = {},
      waiting_count = 0,
    }, Run)
    run:restart_timer()
    local file_count = #busted.context.children(busted.context.get())
    local request = { call = { "distrun.test.world_rank", "run", arguments, done, file_count } }
    self.last = spawn.run(self.owner, plan, { request = request, watcher = run })
    if native.now() >= (plan.deadline or math.huge) and not self.last.ok then
      owner_output.print_report(self.last)
      os.exit(self:finish(self.last.exit_code))
    end
  until not run:conclude(self.last)
end

---@param owner distrun.Owner
---@param arguments string[] busted's
---@return integer? status
---@return string? err
function world_owner.run(owner, arguments)
  local options = owner.options
  local files = { report = options.report, trace = options.trace }
  options.max_restarts, options.report, options.notice = nil, nil, options.notice or 0
  local first, err = owner:plan()
  err = err or report_files.begin(files)
  if not first or err then
    return nil, err
  end
  owner.enclosing =
    { deadline = first.deadline, time_limit = first.time_limit, trace = options.trace }
  local suite = setmetatable({ owner = owner, files = files, last = Outcome.new(first) }, Suite)
  local folder = uv.cwd()
  package.loaded["busted.execute"] = function(busted)
    return function(runs)
      uv.chdir(folder) -- busted has followed -C, which each rank does for itself.
      local root = busted.context.get()
      if busted.skipAll then
        return
      end
      for run = 1, runs do
        local own =
          { "--repeat=1", "--keep-going", ("--seed=%d"):format(busted.randomseed + run - 1) }
        if run > 1 then
          busted.safe_publish("suite", { "suite", "reset" }, root, run, runs)
        end
        busted.safe_publish("suite", { "suite", "start" }, root, run, runs)
        suite:run_once(busted, require("pl.tablex").insertvalues({ unpack(arguments) }, own))
        busted.safe_publish("suite", { "suite", "end" }, root, run, runs)
      end
    end
  end
  attachments.install(harness.on)
  return suite:finish(harness.run(arguments))
end

return world_owner
