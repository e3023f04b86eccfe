-- Running a suite on a world of ranks, with one report. Here busted only reads the options and drives
-- the output handler, and the ranks (world_rank.lua) run the specs. A failure ends their job like any
-- other, which gives the test its message. A new world then takes the suite up after that test.
local codec = require "distrun.util.codec"
local harness = require "distrun.test.harness"
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local scenario = require "distrun.test.scenario"
local settings = require "distrun.process.settings"
local test_result = require "distrun.test.result"

local Outcome = lazy "distrun.report.outcome"
local record = lazy "distrun.report.files"
local report_text = lazy "distrun.report.text"
local spawn = lazy "distrun.api.spawn"
local uv = lazy "luv"

local world_owner = {}

-- How long a rank that skips waits for the others to do the same, and one that has failed may clean up.
local SKIP_PATIENCE, CLEAN_UP_PATIENCE = 0.2, 1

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
---@field time_up? number when the innermost unit's time is
---@field timeout number
---@field is_ending? boolean
---@field dispute? string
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
function Run:allow(seconds)
  self.timeout = scenario.timeout(seconds)
  self.time_up = self.timeout > 0 and native.now() + self.timeout or nil
  self.deadline = self.time_up
end

---@param job distrun.Job
---@param answer "go"|"reset"|"stop"
function Run:answer(job, answer)
  for rank in next, self.waiting do
    job:send("tell", { rank, answer })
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
  return note.unit and ("starts '%s'"):format(note.unit.name)
    or note.pending and "skips with " .. note.pending
    or "has nothing more to run here"
end

---Every rank has come to a step.
---@param job distrun.Job
function Run:meet(job)
  local first, needs_reset = self.waiting[0], false
  for rank, note in pairs(self.waiting) do
    needs_reset = needs_reset or note.needs_reset or false
    if describe_step(note) ~= describe_step(first) then
      local dispute = "the ranks disagree on the tests: rank 0 %s, but rank %d %s"
      self.dispute = (first.unit or note.unit)
        and dispute:format(describe_step(first), rank, describe_step(note))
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
  self:allow()
  self:answer(job, self.busted.skipAll and "stop" or needs_reset and "reset" or "go")
end

---@param job distrun.Job
---@param rank integer
---@param note distrun.UnitNote
function Run:hear(job, rank, note)
  if note.event == "settings" then
    if not self.open[#self.open].has_settings then
      self.open[#self.open].has_settings, self.open[#self.open].expect = true, note.expect
      self:allow(note.timeout)
    end
    return
  end
  self.waiting[rank], self.waiting_count = note, self.waiting_count + 1
  if self.is_ending then
    self:answer(job, "stop")
  elseif self.waiting_count == self.size then
    self:meet(job)
  elseif note.pending then -- the others may be waiting for it in a collective
    self.deadline = math.min(self.deadline or math.huge, native.now() + SKIP_PATIENCE)
  end
end

---@param job distrun.Job
---@param event distrun.Event
function Run:watch(job, event)
  if event.kind == "note" and event.fields[2] == "unit" then
    self:hear(job, tonumber(event.fields[1]) --[[@as integer]], codec.decode(event.fields[3]))
  elseif event.kind == "error" and codec.decode(event.fields[2]).kind ~= "skip" then
    self.time_up = math.min(self.time_up or math.huge, native.now() + CLEAN_UP_PATIENCE)
    self:wind_down(job)
  elseif event.kind == "console" then -- the time at a breakpoint is not the test's
    self:allow(self.timeout)
  elseif event.kind == "exited" or event.kind == "lost" then
    self:wind_down(job)
  elseif event.kind == "deadline" and self.deadline ~= self.time_up then
    self:wind_down(job)
  elseif event.kind == "deadline" then
    job.plan.time_limit, self.deadline, self.time_up = self.timeout, nil, nil
    job:stop(native.signals.TERM, "time_limit")
  end
end

---Gives the unit in which the world ended its result.
---@param outcome distrun.Outcome
---@return boolean goes_on
function Run:conclude(outcome)
  local unit = self.dispute and self.open[1] or self.open[#self.open]
  if self.busted.skipAll or not unit and outcome.ok and not self.dispute then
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
      location .. ": " .. (self.dispute or "a rank exited with status 0 in the middle of this")
    )
  else
    publish(self.busted, unit or suite, test_result.of(outcome, (unit or {}).expect, location))
  end
  self.done[(unit or {}).key or ""] = true
  if outcome.plan.layout.pids and unit then
    io.stderr:write "distrun: the later tests are not run, since MPI cannot start twice in one job\n"
  end
  return unit ~= nil
    and not self.busted.skipAll
    and not outcome.has_own_problem
    and not outcome.plan.layout.pids
end

---@param busted table
---@param arguments string[]
---@param make_plan fun(): distrun.Plan
---@param note fun(outcome: distrun.Outcome) is told of each world's
---@param finish fun(status: integer): integer
local function run_suite(busted, arguments, make_plan, note, finish)
  local done = {}
  repeat
    local plan = make_plan()
    local run = setmetatable({
      busted = busted,
      size = #plan.ranks,
      done = done,
      open = {},
      waiting = {},
      waiting_count = 0,
    }, Run)
    run:allow()
    local file_count = #busted.context.children(busted.context.get())
    local request = { call = { "distrun.test.world_rank", "run", arguments, done, file_count } }
    local outcome = spawn.run(plan, request, run)
    note(outcome)
    if native.now() >= (plan.deadline or math.huge) and not outcome.ok then
      io.stderr:write(report_text.format(outcome))
      os.exit(finish(outcome.exit_code))
    end
  until not run:conclude(outcome)
end

---@param options distrun.JobOptions
---@param arguments string[] busted's
---@return integer? status
---@return string? refusal
function world_owner.run(options, arguments)
  local plans, program =
    require "distrun.plan",
    { arguments = { "distrun", "test" }, title = "test " .. table.concat(arguments, " ") }
  local files, runtime =
    { report = options.report, trace = options.trace }, require "distrun.process.runtime"
  options.max_restarts, options.report, options.notice = nil, nil, options.notice or 0
  local first, refusal = plans.make(options, program)
  refusal = refusal or record.begin(files)
  if not first or refusal then
    return nil, refusal
  end
  -- The worlds share the limit and the files, as the spawns of a lone script do.
  settings.set_options { timeout = options.timeout, trace = options.trace }
  runtime.deadline, runtime.time_limit = first.deadline, first.time_limit
  local function make_plan()
    return assert(plans.make(options, program))
  end
  local last = Outcome.new(first)
  local function note(outcome)
    last = outcome
  end
  local function finish(status)
    last.ok, last.exit_code = status == 0, status
    local is_own = status == 124 and last.cause
    last.cause = is_own and last.cause
      or status ~= 0 and { kind = "error", ranks = {}, message = "the suite has failed" }
      or nil --[[@as any]]
    local problem = record.finish(files, last)
    io.stderr:write(problem and "distrun: " .. problem .. "\n" or "")
    return problem and status == 0 and 1 or status
  end
  local folder = uv.cwd()
  package.loaded["busted.execute"] = function(busted)
    return function(runs)
      uv.chdir(folder) -- the ranks follow -C themselves
      local root = busted.context.get()
      for run = 1, busted.skipAll and 0 or runs do
        local own =
          { "--repeat=1", "--keep-going", ("--seed=%d"):format(busted.randomseed + run - 1) }
        if run > 1 then
          busted.safe_publish("suite", { "suite", "reset" }, root, run, runs)
        end
        busted.safe_publish("suite", { "suite", "start" }, root, run, runs)
        run_suite(
          busted,
          require("pl.tablex").insertvalues({ unpack(arguments) }, own),
          make_plan,
          note,
          finish
        )
        busted.safe_publish("suite", { "suite", "end" }, root, run, runs)
      end
    end
  end
  return finish(harness.run(arguments))
end

return world_owner
