-- One distrun on each node, started by the user or a scheduler with torchrun's flags.
local Cluster = require "distrun.cluster"
local lazy = require "distrun.util.lazy"
local net_address = require "distrun.net.address"
local secure_link = require "distrun.net.secure_link"

local agent = lazy "distrun.cluster.agent"

local meeting = {}

local STATIC_PORT, ENDPOINT_PORT = 29500, 29400

---Those commands' ranks run what the owner sends them.
---@param command? string
---@param invitation distrun.Invitation
---@return string? refusal
function meeting.refuse_code(command, invitation)
  if invitation.is_exposed and (command == "test" or command == "repl") then
    return ("%s sends code to the other nodes, so set DISTRUN_SECRET to the same long random text on all"):format(
      command
    )
  end
  return nil
end

---@param options distrun.JobOptions
---@return distrun.Invitation
local function invitation_of(options)
  local host, port = options.master_addr or "127.0.0.1", options.master_port or STATIC_PORT
  if options.rdzv_endpoint then
    local named, number = net_address.split_endpoint(options.rdzv_endpoint)
    host, port = assert(named), number or ENDPOINT_PORT
  end
  return secure_link.public_invitation(host, port, options.rdzv_id or "none")
end

---Makes this process the owner, or else serves the owner to the end. Without --node-rank, the owner
---is whoever gets the port on the endpoint's host.
---@param line distrun.CommandLine
---@return integer? status of an agent
---@return string? refusal
function meeting.attend(line)
  local options = line.options
  local invitation, count = invitation_of(options), options.nnodes --[[@as integer]]
  local host, refusal = invitation.addresses[1], meeting.refuse_code(line.command, invitation)
  if (options.node_rank or 0) >= count then
    refusal = ("--node-rank is %d, but the last of %d nodes is %d"):format(
      options.node_rank,
      count,
      count - 1
    )
  elseif invitation.port == 0 or options.hosts then
    refusal = "--nnodes needs a port that all nodes know, and takes no list of hosts"
  end
  if refusal then
    return nil, refusal
  end
  local listener, problem
  if not line.flags.dry_run then
    if options.node_rank == 0 or not options.node_rank and net_address.is_own(host) then
      listener, problem = net_address.listen_as(host, invitation.port)
    end
    if not listener and options.node_rank == 0 then
      return nil, problem --[[@as string]]
    elseif not listener then
      local greeting =
        { name = options.node_rank and tostring(options.node_rank), node_count = count }
      return agent.serve_peer(line, { invitation = invitation }, greeting)
    end
  end
  local hosts, nodes = {}, {}
  for i = 1, count do
    hosts[i] = { name = tostring(i - 1) }
    nodes[hosts[i].name] = i > 1 and {} or nil
  end
  Cluster.new {
    kind = "met",
    options = options,
    hosts = hosts,
    nodes = nodes,
    own = "0",
    door = listener and secure_link.open_door(listener, invitation),
    invitation = invitation,
  }
  return nil
end

return meeting
