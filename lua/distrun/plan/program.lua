-- What a job runs. A job has one or more worlds, a world has one or more roles, and a role has ranks.
-- Only dist.launch makes more than one of either.
local job_options = require "distrun.plan.options"

local programs = {}

---What a Lua rank is asked to run. Exactly one field is set.
---@class distrun.Request
---@field script? distrun.Script
---@field closure? string a packed function with its arguments
---@field call? any[] the name of one of our modules, of a function in it, and its arguments

---@class distrun.Role
---@field name string
---@field options distrun.JobOptions its own, which take precedence over the job's
---@field request? distrun.Request what its ranks run, if they are Lua
---@field arguments? string[] its own command, in a world of several programs
---@field command? string the program that they run otherwise; only discovery sets it

---What the ranks of one world run.
---@class distrun.Program
---@field arguments string[] a command; for Lua ranks, only what process lists show
---@field title string what `distrun ps` shows
---@field is_command? boolean the ranks are not Lua
---@field is_torchruns? boolean torchrun would take the command line that has named it
---@field roles? distrun.Role[] by default there is one, called main, with the job's options
---@field name? string the role's, if the world is a single command or daemon of dist.launch
---@field is_daemon? boolean it is stopped once all other worlds have ended
---@field is_suite? boolean a singleton that runs tests
---@field is_console? boolean the ranks are the REPL's, so standard input is not theirs
---@field others? distrun.Program[] the further worlds of the same job

---@class distrun.World
---@field options distrun.JobOptions
---@field program distrun.Program

local MAIN_ROLES = { { name = "main", options = {} } }

---@param program distrun.Program
---@return distrun.Role[]
function programs.roles_of(program)
  return program.roles or MAIN_ROLES
end

---The options that apply to a role's ranks.
---@param options distrun.JobOptions
---@param role distrun.Role
---@return distrun.JobOptions
function programs.options_of(options, role)
  return next(role.options) and job_options.merge(options, role.options) or options
end

---Puts a role's name before an error, if the user has given roles.
---@param role distrun.Role
---@param err string
---@return string
function programs.in_role(role, err)
  local is_default = role.name == "main" and not next(role.options)
  return is_default and err or ("role %s: %s"):format(role.name, err)
end

---The worlds of a job. Options that name ranks or a port apply only to the first.
---@param options distrun.JobOptions
---@param program distrun.Program
---@return distrun.World[]
function programs.worlds_of(options, program)
  local worlds = { { options = options, program = program } }
  for _, other in ipairs(program.others or {}) do
    local own = job_options.merge(options, {})
    own.inject, own.trace, own.show, own.stdin, own.master_port = nil, nil, nil, nil, nil
    worlds[#worlds + 1] = { options = own, program = other }
  end
  return worlds
end

---Every host that the job or one of its roles names, in order.
---@param options distrun.JobOptions
---@param program distrun.Program
---@return distrun.Host[]
function programs.named_hosts(options, program)
  local hosts = {}
  for _, world in ipairs(programs.worlds_of(options, program)) do
    for _, role in ipairs(programs.roles_of(world.program)) do
      local named = role.options.hosts or options.hosts or {}
      table.move(named, 1, #named, #hosts + 1, hosts)
    end
  end
  return hosts
end

---A wrapper cannot be started ahead of time, since it might do anything before it runs Python.
---@param options distrun.JobOptions
---@param program distrun.Program
---@return boolean
function programs.has_standbys(options, program)
  return options.standby == true
    and program.is_command == true
    and ("/" .. program.arguments[1]):find "/python[%d.]*t?$" ~= nil
end

---@param options distrun.JobOptions
---@param program distrun.Program
---@return string? err
local function check_standby(options, program)
  if (options.max_restarts or 0) == 0 then
    return "--standby is for restarts, so it needs --max-restarts"
  elseif options.observe == "off" then
    return "--standby cannot work with --observe off"
  end
  for _, world in ipairs(programs.worlds_of(options, program)) do
    if programs.has_standbys(options, world.program) then
      return nil
    end
  end
  return "--standby needs a Python script, or a command that starts with python and no wrapper"
end

---@param options distrun.JobOptions
---@param program distrun.Program
---@return string? err
function programs.check_options(options, program)
  local err = options.standby and check_standby(options, program)
  if err then
    return err
  elseif not program.is_command then
    return options.virtual_local_rank
        and "--virtual-local-rank is for programs; a Lua rank has its own device already"
      or nil
  elseif
    (options.observe or "calls") ~= "calls"
    and (options.inject or options.trace and not program.roles)
  then
    return ("--%s needs --observe calls"):format(options.inject and "inject" or "trace")
  end
  for _, fault in ipairs(options.inject or {}) do
    if fault.action == "corrupt" then
      return "--inject with action=corrupt needs a Lua script, whose tensors we can change"
    end
  end
  return nil
end

return programs
