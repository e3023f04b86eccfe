-- Plans from made-up hosts. Planning is pure, so no process is started and no host is contacted.
local job_options = require "distrun.plan.options"
local launch_mode = require "distrun.plan.launch_mode"
local planner = require "distrun.plan"
local programs = require "distrun.plan.program"

local plans = {}

-- Options as a script would give them.
function plans.options(values)
  return assert(job_options.parse(values, function(option)
    return option.name
  end))
end

local function inventory_of(name, host, program)
  local inventory = {
    host = name == "" and "here" or name,
    label = name ~= "" and name or nil,
    address = "address of " .. name,
    interfaces = { ["address of " .. name] = "ib0" },
    cores = host.cores or 2,
    cpu_sets = host.cpu_sets,
    variables = host.variables or {},
    options = host.options,
    devices = {},
  }
  for _, world in ipairs(programs.worlds_of({}, program)) do
    for _, role in ipairs(programs.roles_of(world.program)) do
      local count = role.options.device == "cpu" and 0 or host.gpus or 0
      local devices = { type = count > 0 and (host.type or "cuda") or "cpu", accelerators = {} }
      for index = 0, count - 1 do
        devices.accelerators[index + 1] = { index = index }
      end
      inventory.devices[role.name] = devices
    end
  end
  return inventory
end

-- The arguments of planner.make. A case has `options`, and may have `program`, `mode`, `own_name`,
-- `listed` (the cluster's hosts), `external` and `hosts`: each one's cores, gpus and so on, by name.
function plans.arguments(case)
  local program = case.program or { arguments = { "distrun", "job.lua" }, title = "job.lua" }
  local discovery = {
    mode = launch_mode.MODES[case.mode or case.options.hosts and "ssh" or "one_node"],
    own_name = case.own_name or "",
    hosts = case.listed,
    external = case.external,
    master_ports = { 1001, 1002 },
    inventories = {},
  }
  for _, name in ipairs { "", "a", "b", "c", "0", "1" } do
    discovery.inventories[name] = inventory_of(name, (case.hosts or {})[name] or {}, program)
  end
  local ids = program.others and { "id", "other" } or { "id" }
  return plans.options(case.options), program, discovery, { ids = ids, number = 2, started = 0 }
end

function plans.make(case)
  return planner.make(plans.arguments(case))
end

return plans
