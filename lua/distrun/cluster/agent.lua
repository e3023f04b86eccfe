-- A node that is not the job's owner. It plans and starts its own ranks as the owner says. One that
-- the owner has started takes everything from there. Any other runs what its own command line names,
-- and takes no code, path or variable from the network.
local deadlines = require "distrun.net.deadline"
local job = require "distrun.job.handle"
local layouts = require "distrun.plan.placement"
local lazy = require "distrun.util.lazy"
local lists = require "distrun.util.lists"
local native = require "distrun.native"
local net_address = require "distrun.net.address"
local options = require "distrun.plan.options"
local script = require "distrun.rank.script"
local secure_link = require "distrun.net.secure_link"

local agent_rpc = lazy "distrun.cluster.agent_rpc"
local planner = lazy "distrun.plan"
local run_command = lazy "distrun.cli.run"
local signal = lazy "distrun.process.signal"
local uv = lazy "luv"
local validate = lazy "distrun.util.validate"

---@class distrun.Agent
---@field link distrun.Link to the owner
---@field invitation distrun.Invitation
---@field jobs distrun.Job[]
---@field options? distrun.JobOptions its own; nil if it is led
---@field program? distrun.Program
---@field request? distrun.Request
---@field calls? string the module whose function the owner may have the ranks call
---@field guests? distrun.Guests
---@field is_quiet? boolean the user sees the owner's report anyway
local Agent = {}
Agent.__index = Agent

-- What must be the same on all nodes, and can do no harm outside the job.
local FROM_OWNER =
  { "bind", "keep_going", "notice", "heartbeat", "max_restarts", "grace", "timeout", "inject" }

---@param order table
---@return distrun.JobOptions
function Agent:options_of(order)
  if not self.options then
    return order.options
  end
  local taken = {}
  for _, name in ipairs(FROM_OWNER) do
    taken[name] = order.options[name]
  end
  return options.merge(self.options, options.parse(taken, tostring) or {})
end

---@param order table
---@return distrun.Plan? plan
---@return string? refusal
function Agent:plan(order)
  local layout = order.layout
  for _, text in ipairs { layout.id, layout.master_addr, order.address } do
    assert(text:find "^[%w_.:%%-]+$", "the owner has sent a malformed plan")
  end
  return planner.for_node(self:options_of(order), self.program or order.program, layout, {
    node = order.node,
    address = order.address,
    has_company = order.has_company and not self.options,
    guests = self.guests,
  })
end

---@param order table
function Agent:start(order)
  local plan = assert(self:plan(order))
  local request = not self.options and order.request or self.request
  if self.calls and order.request and order.request.call[1] == self.calls then
    request = order.request
  end
  local surroundings = not self.options and order.surroundings
  if surroundings then
    script.use_modules(surroundings.script_folder, surroundings.modules)
    package.path, package.cpath = surroundings.path, surroundings.cpath
  end
  local tie, problem = secure_link.dial(self.invitation, { token = order.token })
  if not tie then
    deadlines.fail("error", "cannot reach the job's owner again: %s", problem)
  end
  local started = job.start(plan, request, {
    ties = { [0] = assert(tie) },
    is_spoke = true,
    is_led = not self.options,
    is_exposed = self.invitation.is_exposed,
    has_terminal = surroundings and surroundings.has_terminal,
    clock_offset = agent_rpc.clock_base() - order.clock_base,
  })
  table.insert(self.jobs, started)
end

---@param order table
function Agent:obey(order)
  local answer, refusal
  if order.kind == "start" then
    return self:start(order)
  elseif order.kind == "inventory" then
    answer, refusal = layouts.take_inventory(self:options_of(order))
  elseif order.kind == "port" then
    local port
    port, refusal = layouts.find_port(order.port)
    answer = { port = port }
  else
    local plan
    plan, refusal = self:plan(order)
    answer = { devices = {} }
    for i, rank in ipairs(plan and plan.own_ranks or {}) do
      answer.devices[i] = rank.device
    end
  end
  secure_link.send(self.link, refusal and { refusal = refusal } or assert(answer))
end

---@return distrun.Link[] links of the jobs that still run
---@return string? complaint
function Agent:attend_jobs()
  local links, complaint = {}, nil
  for i = #self.jobs, 1, -1 do
    local each = self.jobs[i]
    local event = each:next_event(0)
    while event and event.kind ~= "deadline" do
      complaint = event.kind == "problem" and event.fields[2]
        or event.kind == "lost" and "the job's first node " .. job.describe_loss(each.plan, event)
        or complaint
      event = each:next_event(0)
    end
    links[#links + 1] = each.link
    if not each.link then
      table.remove(self.jobs, i)
    end
  end
  return links, complaint
end

---@return table verdict
function Agent:follow()
  local verdict, complaint, restore
  while true do
    local links, news = self:attend_jobs()
    complaint = complaint or news
    if restore and not links[1] then
      restore = restore()
    elseif links[1] and not restore then
      restore = signal.intercept(job.signal_handlers(self.jobs))
    end
    if (verdict or complaint) and not links[1] then
      return verdict or { status = 1, text = ("distrun: %s\n"):format(complaint), is_own = true }
    elseif not verdict and not complaint then
      local order, obstacle = secure_link.receive(self.link, 0)
      if obstacle == "closed" then
        complaint = "the job's first node has gone"
      elseif not order then
        links[#links + 1] = self.link
        native.wait_for_links(links, math.huge)
      elseif order.kind == "verdict" then
        verdict = order
      else
        self:obey(order)
      end
    else
      native.wait_for_links(links, math.huge)
    end
  end
end

---@param fields table those of an agent but its link
---@param greeting table
---@param waiting distrun.JobOptions
---@return integer status
local function serve(fields, greeting, waiting)
  signal.set_default("exit", "INT", "TERM", "HUP")
  signal.set_default("ignore", "USR1", "USR2")
  local refusal
  if waiting.iface then
    greeting.address, refusal = net_address.address_of(waiting.iface)
  end
  if refusal then
    deadlines.fail("error", "%s", refusal)
  end
  greeting.purpose, fields.jobs = "node", {}
  fields.link = deadlines.call(function()
    if fields.input and select(2, secure_link.receive(fields.input, 0)) == "closed" then
      deadlines.fail("error", "the distrun that has started this one has given up")
    end
    return fields.invitation
  end, greeting, waiting, "the job's first node")
  if not fields.invitation.local_name then -- the ties go the way that has worked
    fields.invitation.addresses = { (select(3, fields.link:ends())) }
  end
  local verdict = setmetatable(fields, Agent):follow()
  local status = validate.to_whole(verdict.status, 0, 255) or 1
  if verdict.text and (not fields.is_quiet or verdict.is_own and fields.options) then
    io.stderr:write(tostring(verdict.text))
  end
  if fields.guests then
    fields.guests:dismiss(status)
  end
  return status
end

local agent = {}

-- The owner listens before it starts us, so it is not worth a long wait.
local LED_TIMEOUT = 10

---Serves an owner that has started this process, and has put a brief on its standard input.
---@param version string the owner's
---@return integer? status
---@return string? refusal
function agent.serve_leader(version)
  if version ~= native.version then
    local refusal = "%s has distrun %s, but the job needs %s; --remote-distrun names another binary"
    return nil, refusal:format(native.hostname(), native.version, version)
  end
  local input = native.open_link(0, true)
  local brief = secure_link.receive(input)
  if not brief then
    return nil, "--agent is for distrun's own use"
  end
  uv.chdir(brief.folder or "/")
  for name, value in next, brief.variables do
    native.set_variable(name, value)
  end
  local seen_from = brief.name and (os.getenv "SSH_CONNECTION" or ""):match "^%S+"
    or os.getenv "SLURM_LAUNCH_NODE_IPADDR"
  if seen_from and brief.invitation.addresses[2] then
    local known = lists.index_of(brief.invitation.addresses, seen_from)
    table.insert(
      brief.invitation.addresses,
      1,
      known and table.remove(brief.invitation.addresses, known) or seen_from
    )
  end
  local greeting = { name = brief.name or os.getenv "SLURMD_NODENAME" }
  return serve(
    { invitation = brief.invitation, is_quiet = true, input = input },
    greeting,
    { iface = brief.iface, timeout = LED_TIMEOUT }
  )
end

local CALLS = {
  bench = "distrun.bench.rank",
  check = "distrun.check.rank",
  test = "distrun.test.world_rank",
  repl = "distrun.repl.rank",
}

---Serves the owner of a job that this process's own command line describes too.
---@param line distrun.CommandLine
---@param fields {invitation: distrun.Invitation, guests: distrun.Guests?, is_quiet: boolean?}
---@param greeting table
---@return integer? status
---@return string? refusal
function agent.serve_peer(line, fields, greeting)
  local own = fields --[[@as distrun.Agent]]
  own.options, own.calls = line.options, CALLS[line.command]
  if own.calls then
    own.program = {
      arguments = { "distrun", line.command },
      title = line.command,
      is_console = line.command == "repl",
    }
  else
    local program, request = run_command.describe(line, own.guests and own.guests.are_ranks)
    if not program then
      return nil, request --[[@as string]]
    end
    own.program, own.request = program, request --[[@as distrun.Request?]]
  end
  return serve(own, greeting, line.options)
end

return agent
