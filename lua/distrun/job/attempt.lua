-- One attempt at a job: the owner's event loop, from the start of the job's worlds to their end. It
-- keeps the time limit, and prints the notices.
local Job = require "distrun.job.handle"
local Outcome = require "distrun.report.outcome"
local defaults = require "distrun.util.defaults"
local job_signals = require "distrun.job.forward_signals"
local lazy = require "distrun.util.lazy"
local logs = require "distrun.job.logs"
local native = require "distrun.native"
local tasks = require "distrun.util.tasks"

local owner_output = lazy "distrun.job.owner_output"
local rank_status = lazy "distrun.report.rank_status"
local report_text = lazy "distrun.report.text"

---Sees each event of a job of one world before the attempt does, and may act on the job.
---@class distrun.Watcher
---@field watch fun(self: distrun.Watcher, job: distrun.Job, event: distrun.Event, outcome: distrun.Outcome)
---@field deadline? number when it wants a "deadline" event

---What the layers above supply to an attempt.
---@class distrun.AttemptHooks
---@field request? distrun.Request for Lua ranks
---@field watcher? distrun.Watcher
---@field on_start? fun(attempt: distrun.Attempt) once its worlds run
---@field on_output? fun(rank: distrun.RankPlan, event: distrun.Event)
---@field on_notice? fun(event: table)
---@field poll? fun() is called a few times a second
---@field start_nodes fun(plan: distrun.Plan, request: distrun.Request?): distrun.PeerLinks
---@field open_console fun(job: distrun.Job, outcome: distrun.Outcome, event: distrun.Event): any

---@class distrun.Attempt
---@field hooks distrun.AttemptHooks
---@field jobs distrun.Job[] one for each world
---@field outcomes distrun.Outcome[]
---@field deadline? number of the time limit
---@field has_reached_limit? boolean
---@field first_failed? distrun.Outcome
---@field is_ending? boolean
---@field next_poll number
---@field open_line? {index: integer, stream: file*} a line that a world has left unfinished
---@field mpi_stacks table<integer, string> of each world, as the latest look for a notice has found them
---@field last_polled integer the world whose link was read last
---@field restore_signals? fun()
local Attempt = {}
Attempt.__index = Attempt

local POLL_INTERVAL = 0.2

---@param reason distrun.StopReason
---@param spared? integer the index of a world that is ending by itself
function Attempt:stop(reason, spared)
  self.is_ending = true
  for index, job in ipairs(self.jobs) do
    if index ~= spared then
      job:stop(native.signals.TERM, reason)
    end
  end
end

---Ends the attempt at the request of a script or a policy.
---@param reason string
function Attempt:stop_for(reason)
  self.outcomes[1]:add_failure({ kind = "stopped", ranks = {}, message = reason }, 1)
  self.first_failed = self.first_failed or self.outcomes[1]
  self:stop "unneeded"
end

---Reads the worlds in turn, so that a busy one cannot starve the others. It stops the daemons once
---all other worlds have ended.
---@param deadline number
---@return integer index of the world
---@return distrun.Event? event nil once all have ended
function Attempt:poll_worlds(deadline)
  while native.now() < deadline do
    local links, has_workers = {}, false
    for _ = 1, #self.jobs do
      self.last_polled = self.last_polled % #self.jobs + 1
      local job = self.jobs[self.last_polled]
      local event = job:next_event(0)
      if event and event.kind ~= "deadline" then
        return self.last_polled, event
      elseif job.link then
        links[#links + 1] = job.link
        has_workers = has_workers or not job.plan.program.is_daemon
      end
    end
    if #links == 0 then
      return 1, nil
    elseif not has_workers and not self.is_ending then
      self:stop "unneeded"
    end
    tasks.wait(links, deadline)
  end
  return 1, { kind = "deadline" }
end

---@return integer index of the world
---@return distrun.Event? event nil once all have ended
function Attempt:next_event()
  local watcher = self.hooks.watcher
  local deadline = math.min(watcher and watcher.deadline or math.huge, self.next_poll)
  -- A singleton's spawn has the same time limit, and can say where its ranks were. So we leave the
  -- limit to that spawn while it runs.
  if self.deadline and not self.has_reached_limit and not self.outcomes[1].is_spawning then
    deadline = math.min(deadline, self.deadline)
  end
  for _, outcome in ipairs(self.outcomes) do
    deadline =
      math.min(deadline, outcome.mpi and not self.is_ending and outcome.mpi:deadline() or math.huge)
  end
  if #self.jobs > 1 or tasks.exist() then
    return self:poll_worlds(deadline)
  end
  return 1, self.jobs[1]:next_event(deadline)
end

---@param text string
function Attempt:print(text)
  owner_output.write(io.stderr, text, self.deadline)
end

---In a job of several worlds the owner writes the output, so that their lines do not mix.
---@param index integer
---@param output distrun.Event
function Attempt:write_output(index, output)
  local stream = output.is_stderr and io.stderr or io.stdout
  if self.open_line and self.open_line.index ~= index then
    owner_output.write(self.open_line.stream, "\n", self.deadline)
  end
  local err = owner_output.write(stream, output.bytes, self.deadline)
  self.open_line = nil
  if not output.bytes:find "\n$" then
    self.open_line = { index = index, stream = stream }
  end
  if err and not self.is_ending then
    self.outcomes[1]:add_job_error(1, "cannot write the output: " .. err)
    self:stop "unneeded"
  end
end

---The time at a breakpoint does not count towards the time limit.
---@param index integer
---@param event distrun.Event the first rank's request for a console
---@return distrun.Event closed
function Attempt:run_console(index, event)
  local opened = native.now()
  local console = self.hooks.open_console(self.jobs[index], self.outcomes[index], event)
  if self.deadline then
    self.deadline = self.deadline + native.now() - opened
  end
  return { kind = "console_closed", console = console }
end

---Prints a notice, and tells the policy of it.
---@param index integer
---@param kind "wait"|"straggler"
---@param culprits integer[]
---@param text string which may be empty
function Attempt:give_notice(index, kind, culprits, text)
  self:print(text)
  if text ~= "" and self.hooks.on_notice then
    table.sort(culprits)
    local hosts = self.outcomes[index]:hosts_of(culprits)
    self.hooks.on_notice {
      kind = kind,
      ranks = culprits,
      hosts = hosts,
      message = text:match "^distrun: ([^\n]*)",
    }
  end
end

---@param index integer
function Attempt:print_notice(index)
  local statuses, plan = self.outcomes[index]:take_statuses(), self.jobs[index].plan
  local text, _, stacks =
    report_text.format_notice(statuses, plan), rank_status.find_in_mpi(statuses)
  if text == "" and stacks == self.mpi_stacks[index] then
    text = report_text.format_mpi_notice(statuses, plan.options.notice or defaults.NOTICE)
  end
  self.mpi_stacks[index] = stacks
  self:give_notice(index, "wait", rank_status.find_late(statuses), text)
end

---Acts on ranks that have not come to MPI_Init in time.
function Attempt:poll_mpi()
  for index, outcome in ipairs(self.outcomes) do
    if outcome.mpi and not self.is_ending then
      local notice, failure = outcome.mpi:poll()
      self:give_notice(index, "wait", notice and outcome.mpi:list(false) or {}, notice or "")
      outcome:add_mpi_failure(failure)
      self:stop_if_unneeded(index, { kind = "deadline" })
    end
  end
end

---Ends what no longer needs to run after this event.
---@param index integer
---@param event distrun.Event
function Attempt:stop_if_unneeded(index, event)
  local job, outcome = self.jobs[index], self.outcomes[index]
  local keeps_going = job.plan.options.keep_going
  local has_rank_ended = event.kind == "exited" or event.kind == "node_lost"
  if keeps_going and has_rank_ended and outcome:has_only_late_ranks() then
    job:stop(native.signals.TERM, "unneeded")
  end
  if outcome.has_mpi_failure then
    outcome.has_mpi_failure = false
    job:stop(native.signals.TERM, "unneeded")
  end
  if #self.jobs > 1 and not self.is_ending and outcome:has_failed() then
    self.first_failed = self.first_failed or outcome
    if not keeps_going or job.plan.program.is_daemon or outcome.stopped_by then
      self:stop("unneeded", index)
    end
  end
end

---@param index integer
---@param event distrun.Event
function Attempt:handle(index, event)
  local job, outcome, watcher = self.jobs[index], self.outcomes[index], self.hooks.watcher
  if event.kind == "rank_event" and event.topic == "console" then
    event = self:run_console(index, event)
  elseif event.kind == "rank_event" and event.topic == "spawn_started" then
    job:allow_for_grace(event.value.grace)
  end
  local is_over = self.deadline and not self.has_reached_limit and native.now() >= self.deadline
  if event.kind == "deadline" and is_over then
    self.has_reached_limit = true
    return self:stop "time_limit"
  elseif event.kind == "deadline" then
    self:poll_mpi()
  end
  if native.now() >= self.next_poll then
    self.next_poll = native.now() + POLL_INTERVAL
    self.hooks.poll()
  end
  if watcher then
    watcher:watch(job, event, outcome)
  end
  if event.kind == "output" then
    self:write_output(index, event)
  elseif event.kind == "status_done" and event.is_for_notice then
    self:print_notice(index)
  elseif event.kind == "straggler" then
    local text = ("distrun: %s\n"):format(rank_status.describe_straggler(event.rank, event.percent))
    self:give_notice(index, "straggler", { event.rank }, text)
  elseif event.kind == "rank_output" and self.hooks.on_output then
    self.hooks.on_output(job.plan.ranks[event.rank + 1], event)
    tasks.wait({}, 0) -- A flood of output must not keep the hooks from running.
  else
    outcome:record(event)
  end
  if event.kind == "exited" and job.plan.options.inject and job.plan.program.is_command then
    self:print(report_text.format_missed_faults(job.plan, event))
  end
  self:stop_if_unneeded(index, event)
end

---@param plan distrun.Plan
---@param request? distrun.Request
---@return distrun.Job
function Attempt:start_world(plan, request)
  if plan.options.log_dir then
    logs.claim_folder(plan.options, logs.run_time())
  end
  local err = logs.prepare(plan)
  if err then
    return Job.failed(plan, err)
  end
  return Job.start(plan, request, self.hooks.start_nodes(plan, request))
end

---@param plan distrun.Plan
function Attempt:run(plan)
  for index, world in ipairs { plan, unpack(plan.others) } do
    self.outcomes[index] = Outcome.new(world)
    self.jobs[index] = self:start_world(world, index == 1 and self.hooks.request or nil)
  end
  self.restore_signals = job_signals.intercept(self.jobs)
  if self.hooks.on_start then
    self.hooks.on_start(self)
  end
  while true do
    local index, event = self:next_event()
    if not event then
      return
    end
    self:handle(index, event)
  end
end

function Attempt:kill_and_wait()
  for _, job in ipairs(self.jobs) do
    job:kill()
    repeat
      local event = job:next_event()
    until not event
  end
end

local attempt = {}

---Runs the attempt, and passes this process's signals on to it. If an error is raised meanwhile, no
---process of the job is left.
---@param plan distrun.Plan
---@param hooks distrun.AttemptHooks
---@return distrun.Outcome outcome that of the first world, with the others' and the job's cause
function attempt.run(plan, hooks)
  local self = setmetatable({
    hooks = hooks,
    jobs = {},
    outcomes = {},
    deadline = plan.deadline,
    last_polled = 0,
    next_poll = hooks.poll and 0 or math.huge,
    mpi_stacks = {},
  }, Attempt)
  local ok, err = pcall(self.run, self, plan)
  if not ok then
    self:kill_and_wait()
  end
  if self.restore_signals then
    self.restore_signals()
  end
  if not ok then
    error(err, 0)
  end
  local outcome = self.outcomes[1]
  outcome.stopped_by = outcome.stopped_by or self.jobs[1].stopped_by
  return outcome:conclude():include({ unpack(self.outcomes, 2) }, self.first_failed)
end

---The outcome of an attempt that was ended before any of its ranks started.
---@param plan distrun.Plan
---@param reason string
---@return distrun.Outcome
function attempt.cancel(plan, reason)
  local outcome = Outcome.new(plan)
  outcome:replace_cause({ kind = "stopped", ranks = {}, message = reason }, 1)
  return outcome:include {}
end

return attempt
