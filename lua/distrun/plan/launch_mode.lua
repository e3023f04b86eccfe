-- Every way in which a job can be launched, and how one is chosen. Other code asks a mode for its
-- properties. docs/internals/architecture.md has a diagram of the processes in each.
local lazy = require "distrun.util.lazy"

local job_options = lazy "distrun.plan.options"

---@class distrun.LaunchMode
---@field name? string its key in MODES
---@field is_singleton? boolean the job is one script that runs by itself, and may spawn jobs
---@field has_cluster? boolean the job may have other nodes
---@field owner_starts_nodes? boolean so they take options, code and signals from it, and send it output
---@field has_node_daemons? boolean the user has started ranks, and those start the owner and agents
---@field has_external_ranks? boolean the supervisors watch ranks that they have not started
---@field is_unmanaged? boolean distrun neither reports a failure nor ends the other ranks

---@type table<string, distrun.LaunchMode>
local MODES = {
  -- distrun job.lua: the script runs in the command's own process, and there is no job.
  in_process = { is_singleton = true },
  -- distrun --time-limit 1h job.lua: the same script under a supervisor, which the option needs.
  singleton = { is_singleton = true, owner_starts_nodes = true },
  -- distrun -n 4 job.lua, or a spawn.
  one_node = { owner_starts_nodes = true },
  -- distrun --hosts a,b job.lua, or -n 16 inside a job of PBS, LSF or Grid Engine.
  ssh = { has_cluster = true, owner_starts_nodes = true },
  -- distrun -n 16 job.lua, inside a Slurm allocation.
  srun = { has_cluster = true, owner_starts_nodes = true },
  -- distrun --nnodes 2 --node-rank K job.lua, typed on each node as with torchrun.
  static = { has_cluster = true },
  -- mpirun distrun job.lua: each process of the other launcher is a rank.
  external = { has_cluster = true, has_node_daemons = true, has_external_ranks = true },
  -- srun distrun train.py: each process of the other launcher starts a rank for our supervisor.
  wrapped = { has_cluster = true, has_node_daemons = true },
  -- dist.init { rank = 0, world_size = 2 }, in scripts that run by themselves.
  manual = {
    has_cluster = true,
    has_node_daemons = true,
    has_external_ranks = true,
    is_unmanaged = true,
  },
}

for name, mode in next, MODES do
  mode.name = name
end

local launch_mode = { MODES = MODES }

---Whether the options ask distrun to start ranks.
---@param options distrun.JobOptions
---@return boolean
function launch_mode.asks_for_ranks(options)
  local count = options.nproc or options.nproc_per_node or options.map_by and options.map_by.count
  return (count or options.hosts or options.nnodes or options.is_named_mpirun) ~= nil
end

---The first choice, where another launcher has started this process and the options ask for no ranks.
---@param runs_in_place boolean the command can run in that launcher's own processes
---@return distrun.LaunchMode
function launch_mode.under_launcher(runs_in_place)
  return runs_in_place and MODES.external or MODES.wrapped
end

---The second choice: has the user started one distrun on each node?
---@param options distrun.JobOptions
---@return boolean
function launch_mode.is_static(options)
  return (options.nnodes or 1) > 1 and not options.standalone
end

---The third choice, for a Lua script: does it run by itself?
---@param options distrun.JobOptions
---@return distrun.LaunchMode?
function launch_mode.for_script(options)
  if launch_mode.asks_for_ranks(options) then
    return nil
  elseif next(options) and job_options.need_supervisor(options) then
    return MODES.singleton
  end
  return MODES.in_process
end

---The last choice: where does this process start the job's ranks?
---@param has_hosts boolean the job or one of its roles names hosts, or a scheduler without srun does
---@param has_allocation boolean Slurm has given us other nodes
---@return distrun.LaunchMode
function launch_mode.for_owner(has_hosts, has_allocation)
  if has_hosts then
    return MODES.ssh
  end
  return has_allocation and MODES.srun or MODES.one_node
end

return launch_mode
