-- The handle of a running job: its owner's side of the link to the supervisor.
local codec = require "distrun.util.codec"
local defaults = require "distrun.util.defaults"
local environment = require "distrun.util.environment"
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local runtime = require "distrun.process.runtime"
local script = require "distrun.rank.script"
local signal = require "distrun.process.signal"

local agent_rpc = lazy "distrun.cluster.agent_rpc"
local duration = lazy "distrun.util.duration"
local file = lazy "distrun.util.file"
local status_client = lazy "distrun.job.status_client"
local uv = lazy "luv"

local job = {}

local DEFAULT_HEARTBEAT = 30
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

---How a supervisor is bound to those of the other nodes.
---@class distrun.Bonds
---@field ties table<integer, distrun.Link> by the other side's node
---@field is_spoke? boolean
---@field is_led? boolean
---@field is_exposed? boolean
---@field has_terminal? boolean the owner's output is one
---@field clock_offset? number microseconds

---@alias distrun.StopReason "time_limit"|"unneeded"|"quit"

---@alias distrun.RankEventKind "result"|"error"|"exited"|"where"|"note"|"output"

---@class distrun.Event
---@field kind distrun.RankEventKind|"stopping"|"problem"|"surveyed"|"deadline"|"console"|"lost"
---@field fields string[] as src/base/frame.h lists them
---@field console? distrun.Console one that has just closed

---@class distrun.Job
---@field plan distrun.Plan
---@field bonds distrun.Bonds
---@field has_terminal boolean
---@field link? distrun.Link nil once the job has ended
---@field pid integer the supervisor's
---@field stopped_by? integer the signal of ours that has ended it
---@field problem? string why the job never started
local Job = {}
Job.__index = Job

---@param plan distrun.Plan
---@return string? problem
local function prepare_logs(plan)
  local first = plan.own_ranks[1] and plan.own_ranks[1].log
  if first and first == runtime.log then -- a lone script makes way for its ranks
    runtime.log = first:gsub("[^/]*$", "script.log", 1)
    os.rename(first, runtime.log)
  end
  for i, rank in ipairs(first and plan.own_ranks or {}) do
    local is_new = i == 1 or rank.role ~= plan.own_ranks[i - 1].role
    local problem = is_new and file.make_folders_for(assert(rank.log))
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

function Job:send_nodes()
  local plan, bonds = self.plan, self.bonds
  local fields = {
    plan.node or #plan.layout.names,
    not bonds.is_spoke,
    milliseconds(plan.options.heartbeat or DEFAULT_HEARTBEAT),
    bonds.is_exposed == true,
    bonds.is_led == true,
    self.has_terminal,
    plan.address or "",
    ("%.0f"):format(bonds.clock_offset or 0),
    table.concat(plan.layout.homes, ","),
  }
  for node, tie in next, bonds.ties do
    local at = #fields
    fields[at + 1], fields[at + 2], fields[at + 3] = node, tie:export()
  end
  self:send("nodes", fields)
end

function Job:send_plan()
  local link, plan = assert(self.link), self.plan
  local options, tags =
    plan.options, (#plan.ranks > 1 or plan.has_company) and plan.options.tag ~= false
  local is_lone = plan.program.is_lone == true
  link:send("job", {
    #plan.own_ranks,
    plan.cores,
    milliseconds((options.grace or defaults.GRACE) + (is_lone and LONE_GRACE or 0)),
    options.keep_going == true,
    tags and (options.tag or self.has_terminal and not plan.guests),
    tags,
    milliseconds(options.notice or defaults.NOTICE),
    is_lone,
    options.trace or "",
    plan.program.is_console or plan.has_company,
    plan.has_company and plan.program.name and plan.program.name .. ":" or "",
    plan.layout.pids ~= nil,
  })
  if plan.has_company and not self.bonds.is_spoke then
    link:send("console", { true, false })
  end
  link:send("about", {
    status_client.socket_name(plan.id, plan.node),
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
  for _, rank in ipairs(plan.own_ranks) do
    local log, pids = rank.log or "", plan.layout.pids
    local fields = { rank.shown, log, begun_logs[log] or false, table.concat(rank.cpus or {}, ",") }
    begun_logs[log] = true
    link:send(
      "rank",
      pids and { pids[rank.rank + 1] } or environment.changes(rank.variables, fields)
    )
  end
end

---@param request? distrun.Request
function Job:start_supervisor(request)
  local plan, ties = self.plan, {}
  for _, tie in next, self.bonds.ties do
    ties[#ties + 1] = tie
  end
  local program = plan.program
  local has_input = not (
    program.is_console
    or program.name and not program.others
    or self.bonds.is_spoke
    or plan.guests
  )
  local link, pid = native.start_supervisor(not has_input, ties)
  if not link then
    self.problem = "cannot start the supervisor: " .. pid
    return
  end
  self.link, self.pid = link, pid --[[@as integer]]
  if ties[1] then
    self:send_nodes()
  end
  self:send_plan()
  for _, rank in ipairs(program.roles and plan.own_ranks or {}) do
    if rank.role.request then
      self:run(rank.role.request, rank.rank)
    end
  end
  if request then
    self:run(request)
  end
end

---Starts the supervisors and the ranks. If that fails on this node, the job's one event says why.
---@param plan distrun.Plan
---@param request? distrun.Request for all its ranks
---@param bonds? distrun.Bonds those of a node that is not the owner
---@return distrun.Job
function job.start(plan, request, bonds)
  io.stdout:flush()
  local self, cluster =
    setmetatable({ plan = plan, problem = prepare_logs(plan) }, Job), plan.cluster
  self.bonds = bonds
    or {
      ties = cluster and not self.problem and agent_rpc.start(plan, request) or {},
      is_led = cluster and cluster.is_led,
      is_exposed = cluster and cluster.invitation and cluster.invitation.is_exposed,
    }
  self.has_terminal = self.bonds.has_terminal or native.is_terminal(1)
  if not self.problem then
    self:start_supervisor(request)
  end
  for _, tie in next, self.bonds.ties do
    tie:close()
  end
  if plan.guests then
    plan.guests:note_start(plan)
  end
  return self
end

---What has become of a node.
---@param plan distrun.Plan
---@param event distrun.Event of the kind "lost"
---@return string
function job.describe_loss(plan, event)
  local seconds = duration.format(plan.options.heartbeat or DEFAULT_HEARTBEAT)
  return event.fields[2] == "silent"
      and ("has been silent for %s; it is frozen, down or cut off"):format(seconds)
    or "has gone; its distrun was killed, or its connection broke"
end

---@param kind string
---@param fields any[]
function Job:send(kind, fields)
  if self.link then
    self.link:send(kind, fields)
  end
end

---Asks one Lua rank, or all of this node, to run something. Each answers with a result or an error.
---@param request distrun.Request
---@param rank? integer
function Job:run(request, rank)
  local plan = self.plan
  local options = plan.options
  local context = {
    options = {
      timeout = options.timeout,
      notice = options.notice,
      inject = options.inject,
      trace = options.trace,
      backend = options.backend,
    },
    lone = plan.program.is_lone and {
      options = options,
      deadline = plan.deadline,
      log = plan.ranks[1].log,
      owner = (native.process_ids()),
    },
    attempt = plan.attempt,
    device = rank and plan.ranks[rank + 1].device or plan.device,
    roles = plan.roles,
    script_folder = script.current.folder,
    modules = script.current.modules,
    launcher = plan.guests and plan.guests.launcher,
    is_exposed = self.bonds.is_exposed,
    path = package.path,
    cpath = package.cpath,
    unbuffered = self.has_terminal,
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
  if self.link then -- somebody may have stopped the supervisor
    uv.kill(self.pid, "sigcont")
  end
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
      if kind == "lost" and self.plan.cluster then
        self.plan.cluster:drop(self.plan.layout.names[fields[1] + 1])
      end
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
    interrupted = interrupted or is_interrupt
    if jobs[1] then
      jobs[1].stopped_by = jobs[1].stopped_by or number
    end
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
