-- Planning: from options and what discovery has found to a plan, which says what runs where.
-- Planning is a pure function, and a plan is plain data. Nothing in this folder reads a file, a
-- variable or a clock, or starts a process, except to parse the option --hostfile.
local backend = require "distrun.process.backend"
local placement = require "distrun.plan.placement"
local defaults = require "distrun.util.defaults"
local programs = require "distrun.plan.program"
local rank_devices = require "distrun.plan.devices"
local rank_environment = require "distrun.plan.rank_variables"
local rank_streams = require "distrun.plan.rank_streams"

local planner = {}

---@class distrun.RoleDevices
---@field type string
---@field accelerators {index: integer, cpus: integer[]?}[] each with the CPUs that are near it

---What one node has. job/inventory.lua takes it.
---@class distrun.Inventory
---@field host string what reports call the node
---@field label? string what errors call it; nil for the owner's node
---@field address? string at which the other nodes reach it
---@field cores integer
---@field cpu_sets? integer[][] its cores, sockets or the like, if ranks are bound to those
---@field cpu_domains? integer[][] the same for --map-by
---@field devices table<string, distrun.RoleDevices> by the name of the role that would use them
---@field interfaces table<string, string> by address
---@field variables table<string, string> those that plan/rank_variables.lua looks at
---@field folder? string where its ranks start, if the owner starts the nodes
---@field has_callers_folder? boolean its agent could enter the owner's folder, which may be a link there
---@field programs? table<string, string> where it finds the program of each role
---@field options? distrun.JobOptions those that travel to the owner, if it has its own command line

---The processes that another launcher has started.
---@class distrun.ExternalPlacement
---@field launcher string
---@field node_names string[] by rank + 1
---@field pids integer[]

---All that planning needs to know of the world outside. cluster/discover.lua finds it.
---@class distrun.Discovery
---@field mode distrun.LaunchMode
---@field own_name string the name of the owner's node, which may be empty
---@field hosts? distrun.Host[] for a job that names none
---@field external? distrun.ExternalPlacement
---@field inventories table<string, distrun.Inventory> by node name
---@field shared_endpoint? distrun.Endpoint where the nodes have met, if the ranks are to meet there too
---@field master_ports integer[] for each world, a port that is free on the node of its rank 0

---@class distrun.AttemptInfo
---@field ids string[] one for each world; they stay the same through restarts
---@field number integer how many restarts came before
---@field started number when the first attempt did
---@field deadline? number
---@field time_limit? number the seconds that led to the deadline

---What all nodes of a world must agree on. It names nothing to run, so it may come from an owner
---that is not authenticated.
---@class distrun.Layout
---@field id string
---@field attempt integer
---@field is_multi_world boolean the job has further worlds
---@field node_count integer
---@field names string[] the names of the nodes, in the order of their first ranks; empty in an agent
---@field hosts string[] what reports call those nodes; empty in an agent
---@field node_of_rank integer[] by rank + 1
---@field role_sizes integer[]
---@field pids? table<integer, integer> of another launcher's processes, by rank + 1; an agent has only its node's
---@field master_addr? string
---@field master_port? integer
---@field reserved_ports? integer[] the MASTER_PORT of each world of the job
---@field reports_output? boolean a policy or a test wants the ranks' lines
---@field hides_stdout? boolean nobody else is to see those of standard output
---@field is_at_endpoint? boolean those two are where the nodes have met, which each has its own name for

---@class distrun.RankPlan
---@field rank integer
---@field local_rank integer
---@field node_rank integer
---@field host string unknown to an agent
---@field role distrun.Role
---@field device string like "cuda:1" or "cpu"
---@field cpus? integer[] nil if it is not bound
---@field is_shown boolean
---@field log? string
---@field variables table<string, any> what this rank alone gets; empty for those of other nodes

---The plan of one world, as one node sees it.
---@class distrun.Plan
---@field mode distrun.LaunchMode
---@field program distrun.Program
---@field options distrun.JobOptions
---@field layout distrun.Layout
---@field id string
---@field has_restarts boolean a further attempt may follow this one
---@field attempt integer
---@field started number
---@field deadline? number
---@field time_limit? number
---@field launcher? string another launcher that has started the job
---@field roles distrun.RoleSpan[]
---@field ranks distrun.RankPlan[]
---@field device string the type of accelerator that any rank uses, or else "cpu"
---@field backend string
---@field node? integer this node; nil if it has no ranks
---@field own_ranks distrun.RankPlan[] the ranks of this node
---@field address? string at which the other nodes reach this one
---@field cores integer
---@field variables table<string, string|number|false> what all ranks of this node get
---@field grace number
---@field torchrun_log_dir? string this attempt's folder, where the logs are torchrun's
---@field private_log_dir? string a temporary folder that has that one
---@field tag_template? string for the lines of --tee
---@field warnings string[]
---@field others distrun.Plan[] the job's further worlds

---@param set? table<integer, true> nil has every number
---@param number integer
---@return boolean
local function is_in(set, number)
  return not set or set[number] == true
end

---@param plan distrun.Plan
---@return distrun.RankPlan[][] ranks_of_node by node + 1
local function list_ranks(plan)
  local layout, options, ranks_of_node = plan.layout, plan.options, {}
  local log_dir = not rank_streams.has_torchrun_logs(options)
      and options.log_dir ~= "/dev/null"
      and options.log_dir
    or nil
  for node = 1, layout.node_count do
    ranks_of_node[node] = {}
  end
  for index, role in ipairs(programs.roles_of(plan.program)) do
    local first, count = #plan.ranks, layout.role_sizes[index]
    plan.roles[index] = { name = role.name, first = first, count = count }
    for rank = first, first + count - 1 do
      local node = layout.node_of_rank[rank + 1]
      local local_rank = #ranks_of_node[node + 1]
      plan.ranks[rank + 1] = {
        rank = rank,
        local_rank = local_rank,
        node_rank = node,
        host = layout.hosts[node + 1],
        role = role,
        device = "cpu",
        is_shown = is_in(options.show, rank) and is_in(options.local_ranks_filter, local_rank),
        log = log_dir
          and ("%s/%s/attempt-%d/rank-%d.log"):format(log_dir, role.name, plan.attempt, rank),
        variables = {},
      }
      table.insert(ranks_of_node[node + 1], plan.ranks[rank + 1])
    end
  end
  return ranks_of_node
end

---A plan that has its ranks, all on the CPU, and no variables.
---@param world distrun.World
---@param mode distrun.LaunchMode
---@param layout distrun.Layout
---@param node? integer
---@param attempt {started: number, deadline: number?, time_limit: number?}
---@return distrun.Plan plan
---@return distrun.RankPlan[][] ranks_of_node by node + 1
local function new_plan(world, mode, layout, node, attempt)
  local plan = {
    mode = mode,
    program = world.program,
    options = world.options,
    layout = layout,
    id = layout.id,
    attempt = layout.attempt,
    has_restarts = layout.attempt < (world.options.max_restarts or 0),
    started = attempt.started,
    deadline = attempt.deadline,
    time_limit = attempt.time_limit,
    roles = {},
    ranks = {},
    device = "cpu",
    backend = "shm",
    node = node,
    cores = 1,
    variables = {},
    grace = world.options.grace
      or world.program.is_command and defaults.PROGRAM_GRACE
      or defaults.GRACE,
    warnings = {},
    others = {},
  }
  local ranks_of_node = list_ranks(plan)
  plan.own_ranks = node and ranks_of_node[node + 1] or {}
  return plan, ranks_of_node
end

---@param options distrun.JobOptions
---@param world_size integer
---@return string? err
local function check_named_ranks(options, world_size)
  local last = world_size - 1
  for rank in pairs(options.show or {}) do
    if rank > last then
      return ("cannot show rank %d: the last rank is %d"):format(rank, last)
    end
  end
  if type(options.stdin) == "number" and options.stdin > last then
    return ("cannot give standard input to rank %d: the last rank is %d"):format(
      options.stdin,
      last
    )
  end
  for _, fault in ipairs(options.inject or {}) do
    if fault.rank > last then
      return ("cannot inject a fault in rank %d: the last rank is %d"):format(fault.rank, last)
    end
  end
  return nil
end

---Gives a node's ranks their devices. The ranks of the plan's own node also get their variables.
---@param plan distrun.Plan
---@param node_ranks distrun.RankPlan[]
---@param inventory distrun.Inventory
---@return string? err
local function plan_node(plan, node_ranks, inventory)
  local shares_devices, err = rank_devices.assign(plan, node_ranks, inventory)
  err = err or rank_environment.check_visible_devices(plan, #node_ranks, inventory)
  if err then
    return err
  end
  if node_ranks == plan.own_ranks then
    if rank_streams.has_torchrun_logs(plan.options) then
      rank_streams.plan_torchrun_logs(plan, inventory.variables)
    end
    plan.address, plan.cores = inventory.address, inventory.cores
    plan.variables = rank_environment.of_node(plan, inventory, shares_devices == true)
    for index, role in ipairs(programs.roles_of(plan.program)) do
      local options = programs.options_of(plan.options, role)
      for _, rank in ipairs(node_ranks) do
        if rank.role == role then
          rank.variables =
            rank_environment.of_rank(plan, rank, plan.roles[index], options, shares_devices)
          rank_environment.isolate_device(plan, rank, inventory)
        end
      end
    end
  end
  return check_named_ranks(inventory.options or {}, #plan.ranks)
end

---@param plan distrun.Plan
local function choose_backend(plan)
  for _, rank in ipairs(plan.ranks) do
    if rank.device ~= "cpu" then
      plan.device = rank.device:match "^%a+"
    end
  end
  plan.backend = backend.name_for(plan.device, plan.options.backend, plan.layout.node_count)
end

---@param world distrun.World
---@param index integer the world's, from 1
---@param placed distrun.PlacedRanks
---@param discovery distrun.Discovery
---@param attempt distrun.AttemptInfo
---@return distrun.Layout layout
---@return integer? own_node
local function make_layout(world, index, placed, discovery, attempt)
  local layout = {
    id = attempt.ids[index],
    attempt = attempt.number,
    is_multi_world = #attempt.ids > 1,
    names = {},
    hosts = {},
    node_of_rank = {},
    role_sizes = placed.role_sizes,
    pids = discovery.external and discovery.external.pids,
    master_addr = "127.0.0.1",
    master_port = discovery.master_ports[index],
    reserved_ports = discovery.master_ports,
  }
  local node_of_name = {}
  for i, name in ipairs(placed.node_names) do
    if not node_of_name[name] then
      node_of_name[name] = #layout.names
      table.insert(layout.names, name)
      table.insert(layout.hosts, discovery.inventories[name].host)
    end
    layout.node_of_rank[i] = node_of_name[name]
  end
  layout.node_count = #layout.names
  if discovery.shared_endpoint then
    layout.master_addr, layout.is_at_endpoint = discovery.shared_endpoint.addresses[1], true
  elseif discovery.mode.owner_starts_nodes and world.options.master_addr then
    layout.master_addr = world.options.master_addr
  elseif world.options.local_addr and layout.names[1] == discovery.own_name then
    layout.master_addr = world.options.local_addr
  elseif layout.node_count > 1 then
    layout.master_addr = discovery.inventories[layout.names[1]].address
  end
  return layout, node_of_name[discovery.own_name]
end

---@param world distrun.World
---@param index integer
---@param discovery distrun.Discovery
---@param attempt distrun.AttemptInfo
---@return distrun.Plan? plan
---@return string? err
---@return string? blamed
local function plan_world(world, index, discovery, attempt)
  local placed, err = placement.place(world, discovery)
  if not placed then
    return nil, err
  end
  local layout, own_node = make_layout(world, index, placed, discovery, attempt)
  local world_size = #layout.node_of_rank
  local has_mpi = discovery.mode.has_external_ranks or world.options.pmi ~= "none"
  err = backend.check_world(world.options.backend, world_size, layout.node_count, has_mpi)
    or check_named_ranks(world.options, world_size)
  if err then
    return nil, err
  end
  local plan, ranks_of_node = new_plan(world, discovery.mode, layout, own_node, attempt)
  plan.launcher = discovery.external and discovery.external.launcher
  for node, name in ipairs(layout.names) do
    local inventory = discovery.inventories[name]
    err = plan_node(plan, ranks_of_node[node], inventory)
    if err and inventory.label then
      return nil, ("on %s: %s"):format(inventory.label, err), name
    elseif err then
      return nil, err
    end
  end
  local blamed_node
  err, blamed_node = rank_devices.check_types(plan.ranks)
  if err then
    return nil, err, layout.names[blamed_node + 1]
  end
  choose_backend(plan)
  return plan
end

---The owner's plan: that of the first world, with the further worlds in `others`.
---@param options distrun.JobOptions
---@param program distrun.Program
---@param discovery distrun.Discovery
---@param attempt distrun.AttemptInfo
---@return distrun.Plan? plan
---@return string? err
---@return string? blamed the name of the node that the error is about
function planner.make(options, program, discovery, attempt)
  local plans = {}
  for index, world in ipairs(programs.worlds_of(options, program)) do
    local plan, err, blamed = plan_world(world, index, discovery, attempt)
    if not plan then
      return nil, err, blamed
    end
    plans[index] = plan
  end
  plans[1].others = { unpack(plans, 2) }
  return plans[1]
end

---An agent's plan, for its own node in the owner's layout.
---@param world distrun.World
---@param mode distrun.LaunchMode
---@param layout distrun.Layout
---@param node integer
---@param inventory distrun.Inventory that node's
---@param now number
---@return distrun.Plan? plan
---@return string? err
function planner.for_node(world, mode, layout, node, inventory, now)
  local plan = new_plan(world, mode, layout, node, { started = now })
  local err = plan_node(plan, plan.own_ranks, inventory)
  if err then
    return nil, err
  end
  choose_backend(plan)
  return plan
end

---The plan of a singleton under a supervisor. The script chooses its own device, and gets no
---variables, just as it would without a supervisor.
---@param world distrun.World
---@param mode distrun.LaunchMode
---@param host string
---@param attempt distrun.AttemptInfo
---@return distrun.Plan
function planner.for_singleton(world, mode, host, attempt)
  local layout = {
    id = attempt.ids[1],
    attempt = attempt.number,
    is_multi_world = false,
    node_count = 1,
    names = { "" },
    hosts = { host },
    node_of_rank = { 0 },
    role_sizes = { 1 },
  }
  local plan = new_plan(world, mode, layout, 0, attempt)
  plan.ranks[1].is_shown = true -- --show is about the ranks of its spawns.
  return plan
end

return planner
