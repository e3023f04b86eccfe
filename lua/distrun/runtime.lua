-- What this process is: its place in the job, and the options it was started with.

---@class distrun.Runtime
---@field rank integer
---@field world_size integer
---@field local_rank integer
---@field local_world_size integer
---@field node_rank integer
---@field node_count integer
---@field launcher? string nil in a lone process
---@field link? distrun.Link to the supervisor, which a lone process may have too
---@field roles? {name: string, first: integer, count: integer}[] of this world, if it was launched
---@field attempt integer how often the job has been restarted
---@field deadline? number of a lone script with a time limit, for its spawns
---@field time_limit? number the seconds that led to it
---@field owner? integer the process that the user has started, for a lone script with a supervisor
---@field log? string the file in which a lone script's output is logged
---@field options distrun.JobOptions as given, without defaults
---@field script_name? string the running script's chunk name
---@field script_folder? string where `require` looks first
---@field builtins table<string, any> the globals from before the script ran
---@field seed number|ffi.cdata*
local runtime = {
  rank = 0,
  world_size = 1,
  local_rank = 0,
  local_world_size = 1,
  node_rank = 0,
  node_count = 1,
  attempt = 0,
  options = {},
  builtins = {},
  seed = 0,
}

return runtime
