-- Turning a plan into the messages that set this node's supervisor up.
local defaults = require "distrun.util.defaults"
local environment = require "distrun.util.environment"
local lazy = require "distrun.util.lazy"
local mpi = require "distrun.plan.mpi"
local native = require "distrun.native"
local programs = require "distrun.plan.program"
local rank_streams = require "distrun.plan.rank_streams"
local singleton = require "distrun.process.singleton"

local starters = lazy "distrun.job.starters"
local uv = lazy "luv"

local supervisor_setup = {}

-- A singleton gets this much more grace, so that it can give its own job the whole grace period.
local SINGLETON_EXTRA_GRACE = 1

---The name of the abstract socket on which a job's supervisor listens.
---@param id string the job's; an empty one gives the prefix of all jobs of this user
---@param node? integer part of the name, since several nodes may share a network namespace
---@return string
function supervisor_setup.socket_name(id, node)
  local _, user = native.process_ids()
  return ("distrun-%d-%s%s"):format(user, id, node and ("%x"):format(node) or "")
end

---The name of the socket of a process that another launcher has started, and that is to start a rank.
---@param pid integer
---@return string
function supervisor_setup.starter_name(pid)
  return ("distrun-starter-%s-%d"):format(uv.fs_readlink "/proc/self/ns/pid", pid)
end

---@param seconds number
---@return integer
local function milliseconds(seconds)
  return math.ceil(math.min(seconds, 1e9) * 1000)
end
supervisor_setup.milliseconds = milliseconds

---@param job distrun.Job
local function send_nodes(job)
  local plan, peers = job.plan, job.peers
  local nodes, descriptors, ciphers = {}, {}, {}
  for node, link in next, peers.links do
    local i = #nodes + 1
    nodes[i] = node
    descriptors[i], ciphers[i] = link:export()
  end
  job:send("nodes", {
    own_node = plan.node or plan.layout.node_count,
    hub_node = peers.hub_node,
    key = peers.key,
    is_hub = not peers.is_spoke,
    started_by_owner = plan.mode.owner_starts_nodes == true,
    is_unauthenticated = peers.is_unauthenticated == true,
    hub_has_terminal = job.has_terminal,
    heartbeat_ms = milliseconds(plan.options.heartbeat or defaults.HEARTBEAT),
    clock_offset_us = math.floor(peers.clock_offset_us or 0),
    address = plan.address,
    node_of_rank = plan.layout.node_of_rank,
    peer_nodes = nodes,
    peer_descriptors = descriptors,
    peer_ciphers = ciphers,
  })
end

---@param job distrun.Job
local function send_job(job)
  local plan = job.plan
  local options, mode, is_multi_world = plan.options, plan.mode, plan.layout.is_multi_world
  local has_several_ranks, grace = #plan.ranks > 1 or is_multi_world, plan.grace
  if mode.is_singleton then
    grace = grace + SINGLETON_EXTRA_GRACE
  end
  local observe = plan.program.is_command and (options.observe or "calls") or "off"
  job:send("job", {
    rank_count = #plan.own_ranks,
    usable_cores = plan.cores,
    grace_ms = milliseconds(grace),
    notice_ms = milliseconds(options.notice or defaults.NOTICE),
    timeout_ms = milliseconds(options.timeout or 0),
    stall_timeout_ms = milliseconds(options.stall_timeout or 0),
    observes_stacks = observe ~= "off",
    observes_calls = observe == "calls",
    has_checks_behind = options.checks == "behind"
      and not (plan.program.is_command or plan.program.is_console),
    keep_going = options.keep_going == true,
    is_singleton = mode.is_singleton == true,
    has_external_ranks = mode.has_external_ranks == true,
    pipes_output = has_several_ranks
      or plan.program.is_console == true
      or options.timestamps == true
      or plan.layout.reports_output == true
      or (options.stall_timeout or 0) > 0,
    reports_output = plan.layout.reports_output == true,
    holds_lines = has_several_ranks,
    has_timestamps = options.timestamps == true and not singleton.has_timestamps,
    trace_path = options.trace,
  })
  if is_multi_world and not job.peers.is_spoke then -- The owner merges the output of the worlds.
    job:send("console", { takes_output = true, pauses_clocks = false })
  end
  job:send("job_info", {
    socket_name = supervisor_setup.socket_name(plan.id, plan.node),
    id = plan.id,
    owner_pid = singleton.owner_pid or native.process_ids(),
    world_size = #plan.ranks,
    attempt = plan.attempt,
    started = plan.started,
    title = plan.program.title,
    is_singleton = mode.is_singleton == true,
  })
end

---torchrun gives each rank its local rank in place of ${local_rank}.
---@param plan distrun.Plan
---@param rank distrun.RankPlan
---@return string[] arguments none if the rank has the program's own
local function arguments_of(plan, rank)
  local arguments = plan.program.arguments
  if not plan.program.is_torchruns or not table.concat(arguments):find "%$" then
    return rank.role.arguments or {}
  end
  local own = { arguments[1] }
  for i = 2, #arguments do
    if plan.options.is_named_torchrun then
      own[i] = rank_streams.substitute(arguments[i], { local_rank = rank.local_rank })
    else
      own[i] = arguments[i]:gsub("%${local_rank}", rank.local_rank)
    end
  end
  return own
end

---@param job distrun.Job
---@param rank distrun.RankPlan
local function send_start(job, rank)
  local plan = job.plan
  local input = rank_streams.input_of(plan, rank, job.has_input)
  local fields = rank_streams.output_of(plan, rank, job.has_terminal) ---@type table
  fields.arguments, fields.cpus = arguments_of(plan, rank), rank.cpus or {}
  fields.variables = environment.changes(rank.variables)
  fields.inherits_input, fields.gets_relayed_input = input == "inherited", input == "relayed"
  fields.needs_terminal = plan.options.is_named_mpirun == true
  fields.may_use_terminal = plan.program.is_command == true
  if plan.layout.pids then
    fields.starter = supervisor_setup.starter_name(plan.layout.pids[rank.rank + 1])
  elseif programs.has_standbys(plan.options, plan.program) then
    fields.starter = starters.provide(job, rank)
  end
  job:send("start_rank", fields)
end

---@param job distrun.Job
local function send_ranks(job)
  local plan = job.plan
  job:send_terminal_size()
  if mpi.is_offered(plan) then
    job:send("mpi", {
      name = ("distrun-%s-%d"):format(plan.id, plan.attempt),
      process_mapping = mpi.process_mapping(plan.layout.node_of_rank),
      app_sizes = plan.program.is_command and plan.layout.role_sizes or { #plan.ranks },
      reserved_ports = plan.layout.reserved_ports or {},
    })
  end
  job:send("program", {
    is_lua = not plan.program.is_command,
    arguments = plan.program.arguments,
    variables = environment.changes(plan.variables),
  })
  for _, filter in ipairs(rank_streams.filters_of(plan)) do
    job:send("output_filter", filter)
  end
  for _, rank in ipairs(plan.own_ranks) do
    if plan.mode.has_external_ranks then
      job:send("watch_rank", { pid = plan.layout.pids[rank.rank + 1] })
    else
      send_start(job, rank)
    end
  end
end

---Has the supervisor pass its standard input on, if --stdin names ranks that cannot inherit it.
---@param job distrun.Job
local function send_relay(job)
  local plan, reader = job.plan, job.plan.options.stdin
  if reader == "all" then
    job:send("relay_input", {})
  elseif type(reader) == "number" and plan.mode.owner_starts_nodes then
    if plan.ranks[reader + 1].node_rank ~= plan.node then
      job:send("relay_input", { rank = reader })
    end
  end
end

---@param job distrun.Job one whose supervisor has just started
function supervisor_setup.send(job)
  if next(job.peers.links) then
    send_nodes(job)
  end
  send_job(job)
  send_ranks(job)
  if job.has_input then
    send_relay(job)
  end
end

return supervisor_setup
