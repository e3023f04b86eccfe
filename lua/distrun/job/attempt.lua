-- One attempt at a job: its worlds from their start to their end, with its time limit and its notices.
local Outcome = require "distrun.report.outcome"
local job = require "distrun.job.handle"
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local signal = require "distrun.process.signal"

local console_module = lazy "distrun.repl.console"
local report_text = lazy "distrun.report.text"

---Sees the events of a job of one world, and may act on it.
---@class distrun.Watcher
---@field watch fun(self: distrun.Watcher, job: distrun.Job, event: distrun.Event)
---@field deadline? number when it wants an event of that kind

---@class distrun.Attempt
---@field jobs distrun.Job[] one for each world
---@field outcomes distrun.Outcome[]
---@field watcher? distrun.Watcher
---@field deadline? number nil once it has passed
---@field blamed? distrun.Outcome the first world to fail
---@field is_ending? boolean
---@field open_line? {index: integer, stream: file*} that a world has left unfinished
---@field turn integer
---@field restore? fun() gives the signals back
local Attempt = {}
Attempt.__index = Attempt

---@param reason distrun.StopReason
---@param spared? integer the index of a world that ends by itself
function Attempt:stop(reason, spared)
  self.is_ending = true
  for index, each in ipairs(self.jobs) do
    if index ~= spared then
      each:stop(native.signals.TERM, reason)
    end
  end
end

---@return integer index of the world
---@return distrun.Event? event nil once all have ended
function Attempt:next_event()
  -- A lone script's spawn has the same deadline, and more to say about it.
  local deadline = not self.outcomes[1].is_spawning and self.deadline or math.huge
  deadline = math.min(deadline, self.watcher and self.watcher.deadline or math.huge)
  while self.jobs[2] and native.now() < deadline do
    local links, has_workers = {}, false
    for _ in ipairs(self.jobs) do
      self.turn = self.turn % #self.jobs + 1
      local each = self.jobs[self.turn]
      local event = each:next_event(0)
      if event and event.kind ~= "deadline" then
        return self.turn, event
      end
      links[#links + 1] = each.link
      has_workers = has_workers or each.link ~= nil and not each.plan.program.is_daemon
    end
    if not links[1] then
      return 1, nil
    elseif not has_workers and not self.is_ending then
      self:stop "unneeded"
    end
    native.wait_for_links(links, deadline)
  end
  return 1, self.jobs[2] and { kind = "deadline", fields = {} } or self.jobs[1]:next_event(deadline)
end

---Writes output that a supervisor has left to us, so that lines of two worlds do not mix.
---@param index integer
---@param event distrun.Event
function Attempt:relay(index, event)
  local stream, text = event.fields[1] == "1" and io.stdout or io.stderr, event.fields[2]
  if self.open_line and self.open_line.index ~= index then
    self.open_line.stream:write "\n"
  end
  local written, problem = stream:write(text)
  if written then
    written, problem = stream:flush()
  end
  self.open_line = not text:find "\n$" and { index = index, stream = stream } or nil
  if not written and not self.is_ending then
    self.outcomes[1]:record {
      kind = "problem",
      fields = { "1", "cannot write the output: " .. problem },
    }
    self:stop "unneeded"
  end
end

---@param index integer
---@param event distrun.Event
function Attempt:handle(index, event)
  local running, outcome = self.jobs[index], self.outcomes[index]
  if event.kind == "note" and event.fields[2] == "console" then
    local opened, console = native.now(), console_module.on_job(running, outcome, event)
    self.deadline = self.deadline and self.deadline + native.now() - opened
    event = { kind = "console", fields = {}, console = console }
  end
  local is_time_up = event.kind == "deadline" and native.now() >= (self.deadline or math.huge)
  if self.watcher and not is_time_up then
    self.watcher:watch(running, event)
  end
  if is_time_up then
    self.deadline = nil
    self:stop "time_limit"
  elseif event.kind == "output" then
    self:relay(index, event)
  elseif event.kind == "surveyed" and event.fields[1] == "late" then
    io.stderr:write(report_text.format_notice(outcome:take_sightings(), running.plan))
  else
    outcome:record(event)
  end
  local keeps_going = running.plan.options.keep_going
  if
    (event.kind == "exited" or event.kind == "lost")
    and keeps_going
    and outcome:has_only_late_ranks()
  then
    running:stop(native.signals.TERM, "unneeded")
  end
  if self.jobs[2] and not self.is_ending and outcome:has_failed() then
    self.blamed = self.blamed or outcome
    if not keeps_going or running.plan.program.is_daemon or outcome.stopped_by then
      self:stop("unneeded", index)
    end
  end
end

---@param plan distrun.Plan
---@param request? distrun.Request
function Attempt:follow(plan, request)
  for index, each in ipairs { plan, unpack(plan.others) } do
    self.outcomes[index], self.jobs[index] =
      Outcome.new(each), job.start(each, index == 1 and request or nil)
  end
  self.restore = signal.intercept(job.signal_handlers(self.jobs))
  while true do
    local index, event = self:next_event()
    if not event then
      return
    end
    self:handle(index, event)
  end
end

---Runs it, passing this process's signals on to it.
---@param plan distrun.Plan
---@param request? distrun.Request
---@param watcher? distrun.Watcher
---@return distrun.Outcome outcome of the first world, with the others' and the cause among them all
return function(plan, request, watcher)
  local self = setmetatable(
    { jobs = {}, outcomes = {}, watcher = watcher, deadline = plan.deadline, turn = 0 },
    Attempt
  )
  local ok, problem = pcall(self.follow, self, plan, request)
  for _, each in ipairs(not ok and self.jobs or {}) do
    each:stop()
    repeat
    until not each:next_event()
  end
  if self.restore then
    self.restore()
  end
  if not ok then
    error(problem, 0)
  end
  local outcome = self.outcomes[1]
  outcome.stopped_by = outcome.stopped_by or self.jobs[1].stopped_by
  return outcome:conclude():include({ unpack(self.outcomes, 2) }, self.blamed)
end
