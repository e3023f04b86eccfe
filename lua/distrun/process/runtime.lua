-- The links of this process, and the limits that a lone script shares with its spawns.

---@class distrun.Runtime
---@field link? distrun.Link to the supervisor, which a lone process may have too
---@field leave? fun(status: integer): integer tells that world of our end, and gives the status to end with
---@field cluster? distrun.Cluster the nodes of the job that this process owns
---@field deadline? number of a lone script with a time limit, for its spawns
---@field time_limit? number the seconds that led to it
---@field owner? integer the process that the user has started, for a lone script with a supervisor
---@field log? string the file in which a lone script's output is logged
local runtime = {}

return runtime
