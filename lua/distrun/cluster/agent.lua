-- The agent of a node that is not the owner's. It answers the owner's requests, and starts its node's
-- supervisor.
--
-- An agent that the owner has started takes everything from the owner. Any other agent has a command
-- line of its own and runs what that names. It takes no code, path or variable from the network.
local Job = require "distrun.job.handle"
local agent_rpc = require "distrun.cluster.agent_rpc"
local deadlines = require "distrun.net.deadline"
local defaults = require "distrun.util.defaults"
local exit_status = require "distrun.util.exit_status"
local failure = require "distrun.util.failure"
local inventories = require "distrun.job.inventory"
local job_options = require "distrun.plan.options"
local job_signals = require "distrun.job.forward_signals"
local logs = require "distrun.job.logs"
local native = require "distrun.native"
local net_address = require "distrun.net.address"
local node_plan = require "distrun.plan.node_plan"
local owner_output = require "distrun.job.owner_output"
local planner = require "distrun.plan"
local programs = require "distrun.plan.program"
local protocol = require "distrun.net.protocol"
local report_text = require "distrun.report.text"
local script = require "distrun.rank.script"
local secure_link = require "distrun.net.secure_link"
local signal = require "distrun.process.signal"
local starters = require "distrun.job.starters"
local validate = require "distrun.util.validate"

---What a command line runs, for the layers that do not know the commands.
---@class distrun.Workload
---@field program distrun.Program
---@field request? distrun.Request what Lua ranks run, if it is a script
---@field rank_module? string the module whose functions the owner may have the ranks call
---@field sends_code? boolean the owner sends the ranks code to run
---@field command_line? table what the owner runs, if it is more than starting the program

---@class distrun.AgentSettings
---@field mode distrun.LaunchMode
---@field endpoint distrun.Endpoint the owner's
---@field name? string this node's; by default the owner chooses it
---@field options distrun.JobOptions of its own command line; at least those for reaching the owner
---@field workload? distrun.Workload of its own command line
---@field has_callers_folder? boolean
---@field input? distrun.Link from the process that has started it; it gives up when that closes
---@field external? distrun.ExternalRanks
---@field prints_report? boolean its user does not see what the owner prints

---@class distrun.Agent: distrun.AgentSettings
---@field link distrun.Link to the owner
---@field owners_host? string as its own command line names it
---@field jobs distrun.Job[] those that are running
---@field inventory? distrun.Inventory the latest
---@field agreed_options distrun.JobOptions its own, with the owner's once those are known
---@field check_deadline? distrun.SetupDeadline while it waits for its first job
local Agent = {}
Agent.__index = Agent

local MALFORMED = "the owner has sent a malformed plan"
-- An agent waits this many seconds longer than the owner, whose message says which nodes are missing.
local RESULT_MARGIN = 5

---@param options distrun.JobOptions
---@param was_silent boolean
---@return string
local function describe_lost_owner(options, was_silent)
  return "the job's first node " .. report_text.describe_loss(options, was_silent)
end

---@param owners distrun.JobOptions
---@return distrun.JobOptions
function Agent:choose_options(owners)
  if self.mode.owner_starts_nodes then
    return owners
  end
  -- They are parsed once more, since the owner may not be authenticated.
  local taken = job_options.parse(job_options.select(owners, "from_owner"), tostring)
  return job_options.merge(self.options, taken or {})
end

---Limits the wait for the owner's next step towards the first job, since the owner may be frozen. An
---agent that the owner has started needs no limit, because nobody waits for it.
function Agent:renew_deadline()
  if self.workload then
    self.check_deadline = deadlines.for_setup(self.agreed_options, function()
      return "the job's first node to start the job"
    end, RESULT_MARGIN)
  end
end

---@param admitted distrun.Message
function Agent:take_admission(admitted)
  self.agreed_options = self:choose_options(admitted.options)
  self.link:set_heartbeat(self.agreed_options.heartbeat or defaults.HEARTBEAT)
  self:renew_deadline()
  if admitted.is_spare then
    self.check_deadline = nil
    io.stderr:write "distrun: the job has begun without this node, which waits for a restart\n"
  end
end

---@param query distrun.Message
---@return string? err
function Agent:send_inventory(query)
  if self.check_deadline then
    self:renew_deadline()
  end
  local roles = self.workload and programs.roles_of(self.workload.program) or query.roles
  local options = self:choose_options(query.options)
  local inventory, err = inventories.take(options, roles, self.mode)
  if inventory then
    logs.claim_folder(options, query.run_time) -- No node has begun a log of this run yet.
    inventory.options = self.workload and job_options.select(self.options, "to_owner")
    inventory.has_callers_folder = self.has_callers_folder
    self.inventory = inventory
    self.link:send("inventory", { inventory = inventory })
  end
  return err
end

---@param query distrun.Message
---@return string? err
function Agent:send_port(query)
  local port, err = net_address.find_port(query.port)
  if port then
    self.link:send("port", { port = port })
  end
  return err
end

---Texts of the layout end up in paths and variables, so they are checked.
---@param start distrun.Message
---@return distrun.Layout
function Agent:read_layout(start)
  local layout = assert(node_plan.unpack_layout(start.layout), MALFORMED)
  for _, text in ipairs { layout.id, layout.master_addr, start.address } do
    assert(text:find "^[%w_.:%%-]+$", MALFORMED)
  end
  layout.attempt, layout.master_port = math.floor(layout.attempt), math.floor(layout.master_port)
  layout.is_multi_world = layout.is_multi_world == true and not self.workload
  if layout.is_at_endpoint and self.owners_host then
    layout.master_addr, layout.master_port = self.owners_host, self.endpoint.port
  end
  if not self.mode.has_node_daemons then
    layout.pids = nil
  end
  return layout
end

---@param start distrun.Message
---@return distrun.Request?
function Agent:choose_request(start)
  local workload, sent = self.workload, start.request
  if not workload or workload.rank_module and sent and sent.call[1] == workload.rank_module then
    return sent
  end
  return workload.request
end

---@param start distrun.Message
function Agent:start_node(start)
  self.check_deadline = nil
  local world = {
    options = self:choose_options(start.options),
    program = self.workload and self.workload.program or start.program,
  }
  local inventory = assert(self.inventory, "the owner has asked for no inventory")
  inventory.address = start.address
  local layout = self:read_layout(start)
  local plan =
    assert(planner.for_node(world, self.mode, layout, start.node, inventory, native.now()))
  if not self.workload then
    script.use_search_paths(start.search_paths)
  end
  if self.external then
    plan.launcher = self.external.launcher
    self.external:note_start(plan)
  end
  local join = { kind = "join_supervisor", fields = { token = start.token } }
  local link, err = secure_link.connect(self.endpoint, join)
  if not link then
    failure.raise("error", "cannot reach the job's owner again: %s", err)
  end
  ---@cast link distrun.Link
  err = logs.prepare(plan)
  if err then
    link:close()
    return table.insert(self.jobs, Job.failed(plan, err))
  end
  local peers = {
    links = { [0] = link },
    is_spoke = true,
    hub_node = start.hub_node,
    key = start.key,
    is_unauthenticated = self.endpoint.is_unauthenticated,
    hub_has_terminal = start.has_terminal and not self.workload,
    terminal_size = not self.workload and start.terminal_size or nil,
    clock_offset_us = agent_rpc.clock_base() - start.clock_base_us,
  }
  table.insert(self.jobs, Job.start(plan, self:choose_request(start), peers))
end

local HANDLERS = {
  node_admitted = Agent.take_admission,
  query_inventory = Agent.send_inventory,
  find_port = Agent.send_port,
  start_node = Agent.start_node,
}

---Takes the events that have come, and forgets the jobs that have ended.
---@return distrun.Link[] links of the jobs that still run
---@return string? err
function Agent:poll_jobs()
  local links, err = {}, nil
  for i = #self.jobs, 1, -1 do
    local job = self.jobs[i]
    local event = job:next_event(0)
    while event and event.kind ~= "deadline" do
      if event.kind == "job_error" then
        err = event.text
      elseif event.kind == "node_lost" and event.we_were_silent then
        err = report_text.describe_own_silence(job.plan.options)
      elseif event.kind == "node_lost" then
        err = describe_lost_owner(job.plan.options, event.was_silent)
      end
      event = job:next_event(0)
    end
    if job.link then
      links[#links + 1] = job.link
    else
      table.remove(self.jobs, i)
    end
  end
  return links, err
end

---Serves requests until the job is over, and this node's supervisors have ended.
---@return distrun.JobResult? result the owner's
---@return string? err why this node has given up instead
function Agent:serve()
  local result, err, restore_signals
  while true do
    local links, job_err = self:poll_jobs()
    err = job_err or err -- A supervisor knows more about a lost owner than our own link shows.
    local is_running = #links > 0
    if is_running and not restore_signals then
      restore_signals = job_signals.intercept(self.jobs)
    elseif restore_signals and not is_running then
      restore_signals()
      restore_signals = nil
    end
    if result or err then
      if not is_running then
        return result, err
      end
      native.wait_for_links(links, math.huge)
    else
      local message, reason = protocol.receive(self.link, 0)
      if reason == "timeout" then
        links[#links + 1] = self.link
        native.wait_for_links(links, self.check_deadline and self.check_deadline() or math.huge)
      elseif message and message.kind == "job_result" then
        result = message
      elseif message and HANDLERS[message.kind] then
        local request_err = HANDLERS[message.kind](self, message)
        if request_err then
          self.link:send("request_failed", { reason = request_err })
        end
      else
        err = describe_lost_owner(self.agreed_options, self.link:was_silent())
      end
    end
  end
end

function Agent:join()
  local join =
    { kind = "join_node", fields = { name = self.name, node_count = self.options.nnodes } }
  if self.options.iface then
    local err
    join.address, err = net_address.address_of(self.options.iface)
    if err then
      failure.raise("error", "%s", err)
    end
  end
  local function find()
    if self.input and protocol.has_closed(self.input) then
      failure.raise("error", "the distrun that has started this one has given up")
    end
    return self.endpoint
  end
  self.link =
    assert(secure_link.connect_with_retry(find, join, self.options, "the job's first node"))
  if not self.endpoint.local_name then -- Later calls go to the address that has worked.
    self.owners_host = self.endpoint.addresses[1]
    self.endpoint.addresses = { (select(3, self.link:ends())) }
  end
end

local agent = {}

---Joins the owner, and serves it until the job is over.
---@param settings distrun.AgentSettings
---@return integer status
function agent.run(settings)
  signal.set_default("exit", "INT", "TERM", "HUP")
  signal.set_default("ignore", "USR1", "USR2")
  local self = setmetatable(settings, Agent) --[[@as distrun.Agent]]
  self.jobs, self.agreed_options = {}, self.options
  self:join()
  self:renew_deadline()
  local result, err = self:serve()
  starters.stop()
  local status = result and validate.to_whole(result.status, 0, 255) or 1
  if result and result.text and self.prints_report then
    local deadline = status == exit_status.TIME_LIMIT and native.now() or nil
    owner_output.write(io.stderr, result.text, deadline)
  elseif not result and self.workload then
    io.stderr:write("distrun: ", err, "\n")
  end
  if self.external then
    self.external:shutdown { status = status }
  end
  return status
end

return agent
