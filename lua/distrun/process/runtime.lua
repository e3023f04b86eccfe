-- What this process is: its place in the job, and the options it was started with.

---@class distrun.Runtime
---@field rank integer
---@field world_size integer
---@field local_rank integer
---@field local_world_size integer
---@field node_ranks integer[] the world ranks of this host
---@field node_rank integer
---@field node_count integer
---@field launcher? string nil in a lone process
---@field link? distrun.Link to the supervisor, which a lone process may have too
---@field join? fun() waits for the other launcher's world to form; nil once it has
---@field leave? fun(status: integer): integer tells that world of our end, and gives the status to end with
---@field cluster? distrun.Cluster the nodes of the job that this process owns
---@field roles? {name: string, first: integer, count: integer}[] of this world, if it was launched
---@field attempt integer how often the job has been restarted
---@field deadline? number of a lone script with a time limit, for its spawns
---@field time_limit? number the seconds that led to it
---@field owner? integer the process that the user has started, for a lone script with a supervisor
---@field log? string the file in which a lone script's output is logged
---@field options distrun.JobOptions as given, without defaults
---@field script_name? string the running script's chunk name
---@field script_folder? string where `require` looks first
---@field script_text? string
---@field modules? table<string, {name: string, text: string}> those that have come with the script
---@field builtins table<string, any> the globals from before the script ran
---@field seed number|ffi.cdata*
local runtime = {
  DEFAULT_TIMEOUT = 600,
  DEFAULT_NOTICE = 30,
  DEFAULT_GRACE = 10,
  rank = 0,
  world_size = 1,
  local_rank = 0,
  local_world_size = 1,
  node_ranks = { 0 },
  node_rank = 0,
  node_count = 1,
  attempt = 0,
  options = {},
  builtins = {},
  seed = 0,
}

return runtime
