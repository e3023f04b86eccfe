-- How a process that another launcher, or the user, has started joins a job and leaves it.
--
--   1. Rank 0 listens, and starts a node daemon (node_daemon.lua), which becomes the job's owner.
--   2. Every rank calls the owner, and sends join_rank.
--   3. Once all have, the owner sends each rank its node_assignment. The first rank of each other
--      node starts a node daemon too, which becomes that node's agent.
--   4. The daemons start their supervisors, and each rank attaches itself to that of its node.
--      In the wrapped mode, the supervisor instead has each process start its rank as a child.
--   5. At the end each rank sends `leave`, and waits for the owner's job_result.
local deadlines = require "distrun.net.deadline"
local failure = require "distrun.util.failure"
local file = require "distrun.util.file"
local native = require "distrun.native"
local protocol = require "distrun.net.protocol"
local secure_link = require "distrun.net.secure_link"
local serve = require "distrun.rank.serve"
local supervisor_setup = require "distrun.job.supervisor_setup"
local uv = require "luv"

---@class distrun.MemberSettings
---@field mode distrun.LaunchMode
---@field launcher distrun.Launcher
---@field options distrun.JobOptions
---@field bootstrap distrun.Bootstrap
---@field workload distrun.Workload

---@class distrun.Member: distrun.MemberSettings
---@field endpoint? distrun.Endpoint the owner's
---@field link? distrun.Link to the owner
---@field daemon? {input: distrun.Link, pid: integer} the one that this process has started
---@field assignment? distrun.Message
---@field supervisor? distrun.Link once it has attached itself
---@field starter_socket? distrun.Link on which the supervisor asks it to start its rank
---@field result? distrun.JobResult
local Member = {}
Member.__index = Member

-- A rank waits this many seconds longer than the owner, whose message says which ranks are missing.
local RESULT_MARGIN = 5

---@param settings distrun.MemberSettings
---@return distrun.Member
function Member.new(settings)
  return setmetatable(settings, Member) --[[@as distrun.Member]]
end

---Ranks are on one node if they can see each other's processes and sockets.
---@return string
local function identify_node()
  local _, user = native.process_ids()
  return ("%s %s %s %s %d"):format(
    native.hostname(),
    (file.read_text "/proc/sys/kernel/random/boot_id"),
    (uv.fs_readlink "/proc/self/ns/pid"),
    (uv.fs_readlink "/proc/self/ns/net"),
    user
  )
end

---@param socket? distrun.Link rank 0's, on which the daemon is to listen
function Member:start_daemon(socket)
  -- The daemon of external ranks outlives this one, to report its death.
  local death_signal = self.mode.has_external_ranks and 0 or native.signals.TERM
  local input, pid = native.start_self({ "distrun", "--node-daemon" }, death_signal, { socket })
  if not input then
    failure.raise("error", "cannot start a node daemon: %s", pid)
  end
  self.daemon = { input = assert(input), pid = pid }
  self.daemon.input:send("daemon_setup", {
    mode = self.mode.name,
    launcher = self.launcher.name,
    world_size = self.launcher.world_size,
    options = self.options,
    workload = self.workload,
    endpoint = self.endpoint,
    listener = socket and socket:export(),
    node = self.assignment and self.assignment.node,
    job_id = self.assignment and self.assignment.job_id,
  })
end

---@param deadline? number
---@return boolean has_called false at the deadline
function Member:call_owner(deadline)
  local launcher, find = self.launcher, self.bootstrap.find
  if launcher.rank == 0 then
    if not self.daemon then
      local socket
      socket, self.endpoint = self.bootstrap.listen()
      self:start_daemon(socket)
      socket:close()
    end
    find = function()
      return self.endpoint
    end
  end
  if not self.mode.has_external_ranks and not self.starter_socket then
    local socket, err = native.listen_locally(supervisor_setup.starter_name((native.process_ids())))
    self.starter_socket = socket
      or failure.raise("error", "cannot listen for the supervisor: %s", err)
  end
  local fields = {
    rank = launcher.rank,
    world_size = launcher.world_size,
    pid = native.process_ids(),
    node_identity = identify_node(),
  }
  local join = { kind = "join_rank", fields = fields }
  local link, endpoint =
    secure_link.connect_with_retry(find, join, self.options, "rank 0", deadline)
  self.link, self.endpoint = link, endpoint or self.endpoint
  return link ~= nil
end

---Takes one message from the owner, if one comes in time.
---@param deadline? number
function Member:hear_owner(deadline)
  local message, reason = protocol.receive(assert(self.link), deadline)
  if message and message.kind == "node_assignment" then
    self.assignment = message
    if message.starts_daemon then
      self:start_daemon()
    elseif self.launcher.rank == 0 and self.bootstrap.clean_up then
      self.bootstrap.clean_up()
    end
  elseif message and message.kind == "job_result" then
    self.result = message --[[@as distrun.JobResult]]
  elseif reason ~= "timeout" then
    self.result =
      { status = 1, text = "distrun: the node daemon of rank 0 has gone\n", is_unreported = true }
  end
end

---Does nothing if this node's supervisor is not listening yet.
function Member:try_to_attach()
  local link =
    native.connect_link(supervisor_setup.socket_name(self.assignment.job_id, self.assignment.node))
  if not link then
    return
  end
  link:send("attach", { rank = self.launcher.rank })
  local answer = protocol.expect(link, "attached")
  if not answer then
    return link:close()
  end
  local err = native.join_node(
    answer.supervisor_pid,
    answer.control_descriptor,
    answer.slot,
    answer.descriptor_socket
  )
  if err then
    failure.raise("error", "%s", err)
  end
  serve.attach(link)
  self.supervisor = link
end

---Goes on from wherever an earlier call has stopped. Unless the deadline comes first, it returns with
---a result, attached to the supervisor, or, if this process is not a rank itself, with its assignment.
---@param deadline? number
function Member:join(deadline)
  if not self.link and not self:call_owner(deadline) then
    return
  end
  local check_deadline = deadlines.for_setup(self.options, function()
    return "the other ranks to join"
  end, RESULT_MARGIN)
  while not self.assignment and not self.result do
    self:hear_owner(math.min(check_deadline(), deadline or math.huge))
    if not self.assignment and native.now() >= (deadline or math.huge) then
      return
    end
  end
  local pause = 0.0002
  while self.mode.has_external_ranks and not self.result and not self.supervisor do
    self:try_to_attach()
    if not self.supervisor then
      self:hear_owner(native.now() + pause)
      pause = math.min(pause * 1.3, 0.05)
    end
  end
end

---Like `join`, but raises a failure if the job has ended first.
function Member:join_or_raise()
  self:join()
  if self.supervisor then
    return
  end
  local result = self.result or {}
  local text = result.text or "the job has ended before this rank could join"
  local kind = result.is_timeout and "timeout" or "peer_failed"
  failure.raise(kind, "%s", (text:gsub("^distrun: ", ""):gsub("\n$", "")))
end

---@param waits_for_daemon boolean
function Member:disconnect(waits_for_daemon)
  if self.link then
    self.link:close()
  end
  if not self.daemon then
    return
  end
  self.daemon.input:close()
  if waits_for_daemon then
    native.wait_for_child(self.daemon.pid)
  end
  if self.launcher.rank == 0 and self.bootstrap.clean_up and not self.assignment then
    self.bootstrap.clean_up()
  end
end

---Starts this process's rank whenever a supervisor asks, which is once for each attempt.
function Member:serve_as_starter()
  local socket = assert(self.starter_socket)
  while self.assignment and not self.result do
    local connection = socket:accept()
    if connection then
      native.serve_as_starter(connection, self.daemon and self.daemon.pid)
      connection:close()
    end
    self:hear_owner(0)
    if not self.result then
      native.wait_for_links({ self.link, socket }, math.huge)
    end
  end
end

---Waits for the end of the whole job. A launcher kills the job as soon as one rank exits with a
---failure, so no rank may exit before the report has been printed.
---@param status integer this rank's
---@return integer status the job's
function Member:leave(status)
  io.stdout:flush()
  if self.link and not self.supervisor then
    pcall(self.join, self, 0)
  end
  if self.supervisor then
    self.supervisor:send("leave", { status = status })
  end
  while self.assignment and not self.result do
    self:hear_owner()
  end
  if self.assignment and not self.result.is_unreported then
    status = self.result.status
  end
  self:disconnect(true)
  local has_finalized_mpi = status == 0 and native.finalize_backends()
  if self.bootstrap.finalize and not has_finalized_mpi then
    self.bootstrap.finalize()
  end
  native.end_pmix()
  return status
end

---Leaves a job without waiting for anybody, and lives on.
function Member:detach()
  if self.supervisor then
    self.supervisor:send("leave", { status = 0 })
    self.supervisor:close()
    native.leave_node()
  end
  self:disconnect(not self.assignment)
end

return Member
