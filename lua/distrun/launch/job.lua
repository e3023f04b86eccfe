-- The handle of a running job: its owner's side of the link to the supervisor.
local Outcome = require "distrun.launch.outcome"
local codec = require "distrun.util.codec"
local environment = require "distrun.util.environment"
local native = require "distrun.native"
local runtime = require "distrun.runtime"
local signal = require "distrun.signal"

local job = {}

local DEFAULT_GRACE = 10

---What a Lua rank is asked to run: a script, or a packed closure.
---@class distrun.Request
---@field script? distrun.Script
---@field closure? string
---@field stays? boolean the rank then waits for another request, in place of ending

---@class distrun.Event
---@field kind "result"|"error"|"exited"|"stopping"|"problem"
---@field fields string[] as src/base/frame.h lists them

---@class distrun.Job
---@field plan distrun.Plan
---@field link? distrun.Link nil once the job has ended
---@field pid integer the supervisor's
---@field problem? string why the job never started
local Job = {}
Job.__index = Job

---@param path string
---@return string? problem
local function make_folders_for(path)
  local uv = require "luv"
  for slash in path:gmatch "[^/]()/" do
    local made, problem, name = uv.fs_mkdir(path:sub(1, slash - 1), tonumber("777", 8))
    if not made and name ~= "EEXIST" then
      return "cannot make the log folder: " .. problem
    end
  end
  return nil
end

---@param link distrun.Link
---@param plan distrun.Plan
local function send_plan(link, plan)
  local options, tags = plan.options, #plan.ranks > 1 and plan.options.tag ~= false
  link:send("job", {
    #plan.ranks,
    plan.cores,
    math.ceil(math.min(options.grace or DEFAULT_GRACE, 1e9) * 1000),
    options.keep_going == true,
    tags and (options.tag or native.is_terminal(1)),
    tags,
  })
  local program = { not plan.program.is_command, #plan.program.arguments } ---@type any[]
  for i, argument in ipairs(plan.program.arguments) do
    program[2 + i] = argument
  end
  link:send("program", environment.changes(plan.variables, program))
  for _, rank in ipairs(plan.ranks) do
    local fields = { rank.rank, rank.shown, rank.log or "", table.concat(rank.cpus or {}, ",") }
    link:send("rank", environment.changes(rank.variables, fields))
  end
end

---Starts the supervisor and the ranks. If that fails, the job's one event says why.
---@param plan distrun.Plan
---@return distrun.Job
function job.start(plan)
  io.stdout:flush()
  local self = setmetatable({ plan = plan }, Job)
  self.problem = plan.ranks[1].log and make_folders_for(plan.ranks[1].log)
  if not self.problem then
    local link, pid = native.start_supervisor()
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
  local context = {
    options = { timeout = self.plan.options.timeout },
    device = self.plan.device,
    script_folder = runtime.script_folder,
    path = package.path,
    cpath = package.cpath,
    unbuffered = native.is_terminal(1),
  }
  self:send("run", { rank or -1, codec.encode("run", { request = request, context = context }) })
end

---Passes a signal to every rank, and lets the job go on.
---@param number integer
function Job:interrupt(number)
  self:send("signal", { number, false })
end

---Ends the job: with a signal and then, after the grace period, SIGKILL; or with SIGKILL at once.
---@param number? integer
function Job:stop(number)
  self:send(number and "signal" or "kill", { number or 0, true })
end

---@return distrun.Event? event nil once the job and all its processes are gone
function Job:next_event()
  while self.link do
    local kind, fields = self.link:receive()
    if kind == "done" or fields == "closed" then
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

---@return fun(job: distrun.Job): distrun.Event?
---@return distrun.Job
function Job:events()
  return self.next_event, self
end

---What this process's signals do to the job.
---@return table<string, fun(number: integer)>
function Job:signal_handlers()
  local interrupted = false
  local function stop(number)
    local is_interrupt = number == native.signals.INT
    self:stop(not (interrupted and is_interrupt) and number or nil)
    interrupted = interrupted or is_interrupt
  end
  local function pass_on(number)
    self:interrupt(number)
    signal.deliver(number)
  end
  local function suspend()
    self:send("suspend", { true })
    native.raise_signal(native.signals.STOP)
    self:send("suspend", { false })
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

---Runs a job to its end, passing this process's signals on to it.
---@param plan distrun.Plan
---@param request? distrun.Request for Lua ranks
---@return distrun.Outcome
function job.run(plan, request)
  local outcome = Outcome.new(plan)
  local self = job.start(plan)
  local restore = signal.intercept(self:signal_handlers())
  local ok, problem = pcall(function()
    if request then
      self:run(request)
    end
    for event in self:events() do
      outcome:record(event)
    end
  end)
  if not ok then
    self:stop()
    repeat
    until not self:next_event()
  end
  restore()
  if not ok then
    error(problem, 0)
  end
  return outcome:conclude()
end

return job
