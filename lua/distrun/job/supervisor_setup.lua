-- Turning a plan into the messages that set this node's supervisor up.
local defaults = require "distrun.util.defaults"
local environment = require "distrun.util.environment"
local logs = require "distrun.job.logs"
local native = require "distrun.native"
local singleton = require "distrun.process.singleton"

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

---@param seconds number
---@return integer
local function milliseconds(seconds)
  return math.ceil(math.min(seconds, 1e9) * 1000)
end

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
  local tags = (#plan.ranks > 1 or is_multi_world) and options.tag ~= false
  local grace = options.grace or defaults.GRACE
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
    pipes_output = plan.program.is_console == true or is_multi_world,
    tags_stdout = tags and (options.tag or job.has_terminal and not mode.has_node_daemons),
    tags_stderr = tags,
    tag_prefix = is_multi_world and plan.program.name and plan.program.name .. ":" or nil,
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

---@param job distrun.Job
local function send_ranks(job)
  local plan = job.plan
  job:send("program", {
    is_lua = not plan.program.is_command,
    arguments = plan.program.arguments,
    variables = environment.changes(plan.variables),
  })
  for _, rank in ipairs(plan.own_ranks) do
    if plan.mode.has_external_ranks then
      job:send("watch_rank", { pid = plan.layout.pids[rank.rank + 1] })
    else
      job:send("start_rank", {
        is_shown = rank.is_shown,
        log_path = rank.log,
        appends_to_log = rank.log ~= nil and logs.begin(rank.log),
        cpus = rank.cpus or {},
        variables = environment.changes(rank.variables),
      })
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
end

return supervisor_setup
