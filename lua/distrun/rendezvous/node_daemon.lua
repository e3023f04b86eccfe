-- A node daemon does for the processes of another launcher what the distrun command does for its own
-- ranks. On rank 0's node it is the job's owner, and on each other node it is the agent. member.lua
-- describes how they all come together.
local Cluster = require "distrun.cluster"
local Listener = require "distrun.net.listener"
local deadlines = require "distrun.net.deadline"
local defaults = require "distrun.util.defaults"
local endpoints = require "distrun.net.endpoint"
local failure = require "distrun.util.failure"
local launch_mode = require "distrun.plan.launch_mode"
local lazy = require "distrun.util.lazy"
local lists = require "distrun.util.lists"
local native = require "distrun.native"
local protocol = require "distrun.net.protocol"
local ranks = require "distrun.util.ranks"
local signal = require "distrun.process.signal"
local uv = require "luv"

local agent = lazy "distrun.cluster.agent"
local file = lazy "distrun.util.file"

---The processes that the other launcher has started, as a daemon sees them.
---@class distrun.ExternalRanks
---@field mode distrun.LaunchMode
---@field launcher string
---@field job_id string
---@field grace number
---@field input distrun.Link from the process that has started this daemon
---@field parent_pid integer that process
---@field own_pids integer[] the ranks of this node, once the job has started
---@field links table<integer, distrun.Link> by rank; only the owner has them
---@field rejected? distrun.Link a process that could not join, and is owed the reason
---@field placement? distrun.ExternalPlacement only in the owner
local ExternalRanks = {}
ExternalRanks.__index = ExternalRanks

-- In seconds. A rank that a failure has reached leaves by itself within this time.
local LEAVE_TIMEOUT = 0.3
-- How often the owner looks whether a rank that has joined is still there.
local POLL_INTERVAL = 0.1

---@param plan distrun.Plan
function ExternalRanks:note_start(plan)
  if self.mode.has_external_ranks then
    for i, rank in ipairs(plan.own_ranks) do
      self.own_pids[i] = plan.layout.pids[rank.rank + 1]
    end
  end
end

---Our own parent counts as gone once it has closed our input, since it then waits for us to exit.
---@param pid integer
---@return boolean
function ExternalRanks:is_running(pid)
  local stat = file.read_text(("/proc/%d/stat"):format(pid))
  local is_dead = not stat or stat:find "%) [ZX] [^)]*$"
  return not is_dead and not (pid == self.parent_pid and protocol.has_closed(self.input))
end

---@param seconds number
---@return integer[] pids of this node's ranks that still run after that long
function ExternalRanks:wait_for_ranks(seconds)
  local deadline = native.now() + seconds
  while true do
    self.own_pids = lists.filter(self.own_pids, function(pid)
      return self:is_running(pid)
    end)
    if #self.own_pids == 0 or native.now() >= deadline then
      return self.own_pids
    end
    native.sleep(0.005)
  end
end

---Lets the ranks exit. If the job has failed, it also ends this node's ranks that are still busy.
---@param result distrun.JobResult
function ExternalRanks:shutdown(result)
  io.stdout:flush()
  for _, link in next, self.links do
    protocol.send_result(link, result)
  end
  if self.rejected then
    protocol.send_result(self.rejected, result)
  end
  if result.status == 0 or self.mode.is_unmanaged then
    return
  end
  for _, pid in ipairs(self:wait_for_ranks(LEAVE_TIMEOUT)) do
    native.dismiss_rank(pid, result.status)
  end
  for _, pid in ipairs(self:wait_for_ranks(self.grace)) do
    uv.kill(pid, "sigkill")
  end
end

---@param join distrun.Message a join_rank
---@param size integer
---@return string? err
function ExternalRanks:check_join(join, size)
  if join.world_size ~= size or join.rank < 0 or join.rank >= size then
    return ("has a world of %d ranks, and rank 0 one of %d"):format(join.world_size, size)
  elseif self.links[join.rank] then
    return "has come twice"
  end
  return nil
end

---@return integer? rank one that has joined and then ended
function ExternalRanks:find_ended()
  for rank, link in next, self.links do
    if protocol.has_closed(link) then
      return rank
    end
  end
  return nil
end

---Admits every rank, or raises a failure.
---@param listener distrun.Listener
---@param size integer
---@param options distrun.JobOptions
---@return {host: string, pid: integer, node_identity: string}[] processes by rank + 1
function ExternalRanks:wait_for_all(listener, size, options)
  local processes, count, next_poll = {}, 0, 0
  local check_deadline = deadlines.for_setup(options, function()
    local missing = lists.filter(ranks.all(size), function(rank)
      return not self.links[rank]
    end)
    return ranks.label(missing) .. " to join"
  end)
  local function is_done()
    local ended = protocol.has_closed(self.input) and 0 or nil
    if not ended and native.now() > next_poll then
      ended, next_poll = self:find_ended(), native.now() + POLL_INTERVAL
    end
    if ended and count < size then
      failure.raise("peer_exited", "rank %d has ended before all ranks had joined", ended)
    end
    return count == size, { self.input }
  end
  listener:admit_until(is_done, check_deadline, function(link, hello, join)
    if join.kind ~= "join_rank" then
      return link:close()
    end
    local err = self:check_join(join, size)
    if err then
      self.rejected = link
      failure.raise("error", "rank %d, on %s, %s", join.rank, hello.host, err)
    end
    self.links[join.rank] = link
    processes[join.rank + 1] =
      { host = hello.host, pid = join.pid, node_identity = join.node_identity }
    count = count + 1
  end)
  return processes
end

---Numbers the nodes in the order of their first ranks, and tells each rank its node.
---@param processes {host: string, pid: integer, node_identity: string}[]
---@return table<string, distrun.Node> nodes those other than the owner's, by name
function ExternalRanks:assign_nodes(processes)
  local node_of_identity, node_count, nodes = {}, 0, {}
  self.placement = { launcher = self.launcher, node_names = {}, pids = {} }
  for i, process in ipairs(processes) do
    local node, starts_daemon = node_of_identity[process.node_identity], false
    if not node then
      node, node_count = node_count, node_count + 1
      node_of_identity[process.node_identity] = node
      starts_daemon = node > 0
    end
    if starts_daemon then
      nodes[tostring(node)] = { host = process.host }
    end
    self.placement.node_names[i], self.placement.pids[i] = tostring(node), process.pid
    self.links[i - 1]:send(
      "node_assignment",
      { job_id = self.job_id, node = node, starts_daemon = starts_daemon }
    )
  end
  return nodes
end

local node_daemon = {}

---Runs the job as its owner, and then shuts the cluster down. `err` is a reason not to run it.
---@alias distrun.RunAsOwner fun(cluster: distrun.Cluster, workload: distrun.Workload, err: string?): integer

---@param setup distrun.Message
---@param external distrun.ExternalRanks
---@param run_as_owner distrun.RunAsOwner
---@return integer status
local function own_job(setup, external, run_as_owner)
  local listener = Listener.new(native.open_link(setup.listener), setup.endpoint)
  local ok, processes =
    pcall(external.wait_for_all, external, listener, setup.world_size, setup.options)
  if not ok then
    local raised = processes --[[@as any]]
    external:shutdown {
      status = 1,
      text = ("distrun: %s\n"):format(tostring(raised)),
      is_timeout = failure.is(raised) and raised.kind == "timeout",
      is_unreported = true,
    }
    return 1
  end
  local cluster = Cluster.new {
    mode = external.mode,
    options = setup.options,
    own_name = "0",
    nodes = external:assign_nodes(processes),
    listener = listener,
    external = external,
  }
  local workload, err = setup.workload, nil
  if workload.sends_code and next(cluster.nodes) then
    err = endpoints.check_for_code(setup.endpoint, workload.program.title)
  end
  return run_as_owner(cluster, workload, err)
end

---What `distrun --node-daemon` does.
---@param run_as_owner distrun.RunAsOwner
---@return integer? status
---@return string? err
function node_daemon.run(run_as_owner)
  local input = native.open_link(0, true)
  local setup = protocol.expect(input, "daemon_setup")
  if not setup then
    return nil, "--node-daemon is for distrun's own use"
  end
  signal.set_default("ignore", "USR1", "USR2")
  local mode, options = launch_mode.MODES[setup.mode], setup.options
  options.nproc = setup.world_size
  if mode.has_external_ranks then -- We can neither restart such ranks nor see their output.
    options.max_restarts, options.log_dir = nil, nil
  end
  local external = setmetatable({
    mode = mode,
    launcher = setup.launcher,
    job_id = setup.job_id or native.random_id(),
    grace = options.grace or defaults.GRACE,
    input = input,
    parent_pid = uv.os_getppid(),
    own_pids = {},
    links = {},
  }, ExternalRanks)
  if setup.listener then
    return own_job(setup, external, run_as_owner)
  end
  return agent.run {
    mode = mode,
    endpoint = setup.endpoint,
    name = tostring(setup.node),
    options = options,
    workload = setup.workload,
    external = external,
    -- mpirun and srun gather the output of all nodes, but torchrun's users watch each node's own.
    prints_report = (setup.launcher == "env" or setup.launcher == "torchrun")
      and not mode.is_unmanaged,
  }
end

return node_daemon
