-- The handle of a running job: its owner's side of the link to the supervisor.
local codec = require "distrun.util.codec"
local environment = require "distrun.util.environment"
local native = require "distrun.native"
local runtime = require "distrun.runtime"
local signal = require "distrun.signal"

local job = {}

local DEFAULT_GRACE, DEFAULT_NOTICE = 10, 30
-- A lone script gets this much longer, so that it can give its own job the grace period.
local LONE_GRACE = 1

---The logs that this process has begun, to which a later spawn adds.
---@type table<string, true>
local begun_logs = {}

---What a Lua rank is asked to run: a script, a packed closure, or a function of ours.
---@class distrun.Request
---@field script? distrun.Script
---@field closure? string
---@field call? any[] a module of ours, a function in it, and its arguments
---@field stays? boolean the rank then waits for another request, in place of ending

---@alias distrun.StopReason "time_limit"|"unneeded"|"quit"

---@class distrun.Event
---@field kind "result"|"error"|"exited"|"stopping"|"problem"|"where"|"surveyed"|"note"|"deadline"|"output"|"console"
---@field fields string[] as src/base/frame.h lists them
---@field console? distrun.Console one that has just closed

---@class distrun.Job
---@field plan distrun.Plan
---@field link? distrun.Link nil once the job has ended
---@field pid integer the supervisor's
---@field stopped_by? integer the signal of ours that has ended it
---@field problem? string why the job never started
local Job = {}
Job.__index = Job

---@param plan distrun.Plan
---@return string? problem
local function prepare_logs(plan)
  local first = plan.ranks[1].log
  if first and first == runtime.log then -- a lone script makes way for its ranks
    runtime.log = first:gsub("[^/]*$", "script.log", 1)
    os.rename(first, runtime.log)
  end
  for i, rank in ipairs(first and plan.ranks or {}) do
    local is_new = i == 1 or rank.role ~= plan.ranks[i - 1].role
    local problem = is_new and require("distrun.util.file").make_folders_for(assert(rank.log))
    if problem then
      return "cannot make the log folder: " .. problem
    end
  end
  return nil
end

---@param seconds number
---@return integer
local function milliseconds(seconds)
  return math.ceil(math.min(seconds, 1e9) * 1000)
end

---@param link distrun.Link
---@param plan distrun.Plan
local function send_plan(link, plan)
  local options, tags =
    plan.options, (#plan.ranks > 1 or plan.has_company) and plan.options.tag ~= false
  local is_lone = plan.program.is_lone == true
  link:send("job", {
    #plan.ranks,
    plan.cores,
    milliseconds((options.grace or DEFAULT_GRACE) + (is_lone and LONE_GRACE or 0)),
    options.keep_going == true,
    tags and (options.tag or native.is_terminal(1)),
    tags,
    milliseconds(options.notice or DEFAULT_NOTICE),
    is_lone,
    options.trace or "",
    plan.program.is_console or plan.has_company,
    plan.has_company and plan.program.name and plan.program.name .. ":" or "",
  })
  if plan.has_company then
    link:send("console", { true, false })
  end
  link:send("about", {
    require("distrun.launch.visit").socket_name(plan.id),
    plan.id,
    runtime.owner or (native.process_ids()),
    #plan.ranks,
    plan.attempt,
    plan.started,
    plan.program.title,
    is_lone,
  })
  local program = { not plan.program.is_command, #plan.program.arguments } ---@type any[]
  for i, argument in ipairs(plan.program.arguments) do
    program[2 + i] = argument
  end
  link:send("program", environment.changes(plan.variables, program))
  for _, rank in ipairs(plan.ranks) do
    local log = rank.log or ""
    local fields =
      { rank.rank, rank.shown, log, begun_logs[log] or false, table.concat(rank.cpus or {}, ",") }
    begun_logs[log] = true
    link:send("rank", environment.changes(rank.variables, fields))
  end
end

---Starts the supervisor and the ranks. If that fails, the job's one event says why.
---@param plan distrun.Plan
---@return distrun.Job
function job.start(plan)
  io.stdout:flush()
  local self = setmetatable({ plan = plan }, Job)
  self.problem = prepare_logs(plan)
  if not self.problem then
    local link, pid = native.start_supervisor(
      plan.program.is_console or plan.program.name ~= nil and not plan.program.others
    )
    if link then
      self.link, self.pid = link, pid --[[@as integer]]
      send_plan(link, plan)
    else
      self.problem = "cannot start the supervisor: " .. pid
    end
  end
  return self
end

---@param kind string
---@param fields any[]
function Job:send(kind, fields)
  if self.link then
    self.link:send(kind, fields)
  end
end

---Asks one Lua rank, or all, to run something. Each answers with a result or an error.
---@param request distrun.Request
---@param rank? integer
function Job:run(request, rank)
  local plan = self.plan
  local options = plan.options
  local context = {
    options = { timeout = options.timeout, inject = options.inject, trace = options.trace },
    lone = plan.program.is_lone and {
      options = options,
      deadline = plan.deadline,
      log = plan.ranks[1].log,
      owner = (native.process_ids()),
    },
    attempt = plan.attempt,
    device = rank and plan.ranks[rank + 1].device or plan.device,
    roles = plan.roles,
    script_folder = runtime.script_folder,
    path = package.path,
    cpath = package.cpath,
    unbuffered = native.is_terminal(1),
  }
  self:send("run", { rank or -1, codec.encode("run", { request = request, context = context }) })
end

---Passes a signal to one rank or to all, and lets the job go on.
---@param number integer
---@param rank? integer
function Job:interrupt(number, rank)
  self:send("signal", { number, false, rank or -1 })
end

---Ends the job: with a signal and then, after the grace period, SIGKILL; or with SIGKILL at once.
---@param number? integer
---@param reason? distrun.StopReason unless it is that we got the signal
function Job:stop(number, reason)
  self:send(number and "signal" or "kill", { number or 0, true, reason or "" })
end

---@param deadline? number
---@return distrun.Event? event nil once the job and all its processes are gone
function Job:next_event(deadline)
  while self.link do
    local kind, fields = self.link:receive(deadline)
    if fields == "timeout" then
      return { kind = "deadline", fields = {} }
    elseif kind == "done" or fields == "closed" then
      self.link:close()
      self.link = nil
      local status = native.wait_for_child(self.pid)
      self.problem = not kind and ("the supervisor died with status %d"):format(status) or nil
    elseif kind then
      return { kind = kind, fields = fields }
    end
  end
  local problem = self.problem
  self.problem = nil
  return problem and { kind = "problem", fields = { "1", problem } }
end

---What this process's signals do to the worlds of a job.
---@param jobs distrun.Job[]
---@return table<string, fun(number: integer)>
function job.signal_handlers(jobs)
  local interrupted = false
  local function for_all(method, ...)
    for _, each in ipairs(jobs) do
      method(each, ...)
    end
  end
  local function stop(number)
    local is_interrupt = number == native.signals.INT
    for_all(Job.stop, not (interrupted and is_interrupt) and number or nil)
    interrupted, jobs[1].stopped_by = interrupted or is_interrupt, jobs[1].stopped_by or number
  end
  local function pass_on(number)
    for_all(Job.interrupt, number)
    signal.deliver(number)
  end
  local function suspend()
    for_all(Job.send, "suspend", { true })
    native.raise_signal(native.signals.STOP)
    for_all(Job.send, "suspend", { false })
  end
  return {
    INT = stop,
    TERM = stop,
    HUP = stop,
    QUIT = stop,
    USR1 = pass_on,
    USR2 = pass_on,
    TSTP = suspend,
  }
end

return job
