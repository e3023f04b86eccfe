-- The handle of one world that is running: the link from an owner or an agent to its supervisor.
local job_options = require "distrun.plan.options"
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local protocol = require "distrun.net.protocol"
local script = require "distrun.rank.script"
local supervisor_setup = require "distrun.job.supervisor_setup"

local logs = lazy "distrun.job.logs"
local uv = lazy "luv"

---The links that a supervisor gets to the supervisors of other nodes.
---@class distrun.PeerLinks
---@field links table<integer, distrun.Link> by the other side's node
---@field is_spoke? boolean
---@field hub_node? integer
---@field key? string from which the ranks derive the keys of their own links
---@field is_unauthenticated? boolean
---@field hub_has_terminal? boolean
---@field terminal_size? distrun.TerminalSize that of the hub's terminal
---@field clock_offset_us? number the hub's monotonic clock less this node's
---@field on_node_lost? fun(node: integer)

---Why the owner ends a job, other than for a signal. "unneeded" is no failure, and "quit" comes
---from a breakpoint.
---@alias distrun.StopReason "time_limit"|"unneeded"|"quit"

---A message from the supervisor, or an event of the owner's own: "deadline" when a wait has timed
---out, and "console_closed" after a breakpoint.
---@alias distrun.Event distrun.Message

---@class distrun.Job
---@field plan distrun.Plan
---@field peers distrun.PeerLinks
---@field has_terminal boolean the job's standard output is one
---@field has_input boolean the supervisor has the standard input of the user's command
---@field link? distrun.Link nil once the job has ended
---@field pid integer the supervisor's
---@field stopped_by? integer the signal to this process that has ended the job
---@field err? string the job's last event, if the supervisor could not send one
local Job = {}
Job.__index = Job

---A job that never starts. Its one event says why.
---@param plan distrun.Plan
---@param err string
---@return distrun.Job
function Job.failed(plan, err)
  return setmetatable({ plan = plan, peers = { links = {} }, err = err }, Job)
end

---@param plan distrun.Plan
---@param peers distrun.PeerLinks
---@return boolean
local function has_users_input(plan, peers)
  local is_started_by_owner = peers.is_spoke and plan.mode.owner_starts_nodes
  return not (plan.program.is_console or is_started_by_owner or plan.mode.has_node_daemons)
end

---Starts this node's supervisor and ranks. The supervisor takes over the peers' links.
---@param plan distrun.Plan
---@param request? distrun.Request for all Lua ranks, unless their roles have their own
---@param peers distrun.PeerLinks
---@return distrun.Job
function Job.start(plan, request, peers)
  io.stdout:flush()
  local self = setmetatable({ plan = plan, peers = peers }, Job)
  self.has_terminal = peers.hub_has_terminal or native.is_terminal(1)
  self.has_input = has_users_input(plan, peers)
  local links = {}
  for _, link in next, peers.links do
    links[#links + 1] = link
  end
  self.link, self.pid = native.start_supervisor(not self.has_input, links)
  if self.link then
    supervisor_setup.send(self)
    for _, rank in ipairs(plan.own_ranks) do
      if rank.role.request then
        self:run(rank.role.request, rank.rank)
      end
    end
    if request then
      self:run(request)
    end
  else
    self.err = "cannot start the supervisor: " .. self.pid
  end
  for _, link in ipairs(links) do
    link:close()
  end
  return self
end

---Does nothing once the job has ended.
---@param kind string
---@param fields? table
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
  ---@type distrun.RankContext
  local context = {
    options = job_options.select(plan.options, "to_ranks"),
    attempt = plan.attempt,
    device = rank and plan.ranks[rank + 1].device or plan.device,
    roles = plan.roles,
    launcher = plan.launcher,
    search_paths = script.search_paths(),
    is_unauthenticated = self.peers.is_unauthenticated,
    has_terminal = self.has_terminal,
  }
  if plan.mode.is_singleton then
    context.singleton = {
      options = plan.options,
      owner_pid = native.process_ids(),
      deadline = plan.deadline,
      time_limit = plan.time_limit,
      log = plan.ranks[1].log,
      has_timestamps = plan.options.timestamps,
      run_time = plan.options.log_dir and logs.run_time(),
    }
  end
  self:send("run", { rank = rank, request = request, context = context })
end

---Passes a signal to one rank or to all, and lets the job go on.
---@param number integer
---@param rank? integer
function Job:signal(number, rank)
  self:send("signal", { number = number, rank = rank })
end

---Tells the ranks the size of the user's terminal, if there is one.
function Job:send_terminal_size()
  local size = self.peers.terminal_size or native.terminal_size()
  if size and self.plan.program.is_command then
    self:send("terminal_size", size)
  end
end

---Lets a singleton outlast the grace period of a job that it has started, and then have its own.
---@param seconds number that job's
function Job:allow_for_grace(seconds)
  if seconds > self.plan.grace then
    self:send("set_grace", { grace_ms = supervisor_setup.milliseconds(seconds + self.plan.grace) })
  end
end

---@param kind string
---@param fields? table
function Job:wake_and_send(kind, fields)
  if self.link then -- Somebody may have stopped the supervisor.
    uv.kill(self.pid, "sigcont")
    self.link:send(kind, fields)
  end
end

---Ends the job with a signal, and after the grace period with SIGKILL.
---@param number integer
---@param reason? distrun.StopReason nil if this process has received that signal
function Job:stop(number, reason)
  self:wake_and_send("stop", { signal = number, reason = reason })
end

---Ends the job with SIGKILL at once.
function Job:kill()
  self:wake_and_send("kill", { is_grace_over = false })
end

---@param is_done boolean the supervisor has said so
function Job:reap_supervisor(is_done)
  self.link:close()
  self.link = nil
  local status = native.wait_for_child(self.pid)
  if not is_done then
    self.err = ("the supervisor died with status %d"):format(status)
  end
end

---@param deadline? number
---@return distrun.Event? event nil once the job and all its processes are gone
function Job:next_event(deadline)
  if self.link then
    local message, reason = protocol.receive(self.link, deadline)
    if reason == "timeout" then
      return { kind = "deadline" }
    elseif message and message.kind ~= "done" then
      if message.kind == "node_lost" and self.peers.on_node_lost then
        self.peers.on_node_lost(message.node)
      end
      return message
    end
    self:reap_supervisor(message ~= nil)
  end
  local err = self.err
  self.err = nil
  return err and { kind = "job_error", status = 1, text = err } or nil
end

return Job
