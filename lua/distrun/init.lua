-- The public module.
local backend = require "distrun.process.backend"
local device = require "distrun.process.device"
local group = require "distrun.api.group"
local identity = require "distrun.process.identity"
local json = require "distrun.util.json"
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local seed = require "distrun.process.seed"
local store = require "distrun.process.store_client"
local system = require "distrun.api.system"
local tensor = require "distrun.util.tensor_metatable"
local world = require "distrun.api.world"

local breakpoint = lazy "distrun.api.breakpoint"
local checkpoint = lazy "distrun.api.checkpoint"
local distributed = lazy "distrun.api.mesh.distributed"
local launch = lazy "distrun.api.launch"
local mesh = lazy "distrun.api.mesh"
local placement = lazy "distrun.api.mesh.placement"
local signal = lazy "distrun.process.signal"
local spawn = lazy "distrun.api.spawn"
local wait_any = lazy "distrun.api.wait_any"

require "distrun.api.fast_path"

---@class distrun: distrun.Constructors, distrun.WorldCalls
---@field json table
---@field store distrun.Store
local dist = {
  version = native.version,
  ANY = "any",
  NONE = "none",

  device_type = device.type,
  device_count = device.count,
  devices = device.list,
  device = device.name,
  device_info = device.info,
  set_device = device.set,
  stream = native.stream,
  synchronize = native.synchronize,
  empty_cache = native.empty_cache,
  hostname = native.hostname,

  init = world.init,
  destroy = world.destroy,
  is_initialized = world.is_initialized,
  with_group = world.with_group,
  world = world.world,
  node = world.node,
  role = world.role,
  role_group = world.role_group,
  new_group = group.new,

  now = native.now,
  sleep = system.sleep,
  free_port = system.free_port,
  manual_seed = seed.set,
  initial_seed = seed.get,
  run = system.run,
  on_signal = signal.on,
  json = json,
  store = store,
}

---@param field string
---@return fun(): any
local function getter(field)
  return function()
    return identity[field]
  end
end

dist.rank = getter "rank" ---@type fun(): integer
dist.world_size = getter "world_size" ---@type fun(): integer
dist.local_rank = getter "local_rank" ---@type fun(): integer
dist.local_world_size = getter "local_world_size" ---@type fun(): integer
dist.node_rank = getter "node_rank" ---@type fun(): integer
dist.node_count = getter "node_count" ---@type fun(): integer
dist.launcher = getter "launcher" ---@type fun(): string?
dist.restart_count = getter "attempt" ---@type fun(): integer

---The backend that moves tensors on this rank's device.
---@return string
function dist.backend()
  return backend.name()
end

---@return table<string, distrun.BackendInfo>
function dist.backends()
  return backend.all()
end

---Calls `body` on each of `nprocs` ranks.
---@param body function
---@param options? distrun.SpawnOptions
---@return any[] results each rank's first one, with false for nil
function dist.spawn(body, options)
  return spawn.spawn(body, options)
end

---Runs roles as one job.
---@param spec table the roles as a list, and the job's options by name
---@return table outcome what --report writes, and `results`
function dist.launch(spec)
  return (launch.run(spec))
end

---Starts roles as one job, and returns at once.
---@param spec table as for `launch`
---@return distrun.JobHandle
function dist.start(spec)
  return (launch.start(spec))
end

---Waits until one of these works or jobs is done.
---@param list (distrun.Work|distrun.JobHandle)[]
---@param options? {timeout: distrun.Duration?}
---@return distrun.Work|distrun.JobHandle first
---@return integer index
function dist.wait_any(list, options)
  return wait_any(list, options)
end

---A function of a module that is loaded at its first call.
---@param module table
---@param name string
---@return function
local function forward(module, name)
  return function(...)
    return module[name](...)
  end
end

---@type fun(path: string, tensors: table<string, distrun.Tensor>, metadata?: table<string, string>)
dist.save = forward(checkpoint, "save")
---@type fun(path: string, options?: {device: string?}): table<string, distrun.Tensor>, table<string, string>
dist.load = forward(checkpoint, "load")
---@type fun(shape: integer|integer[], names?: string[], options?: {group: distrun.Group?}): distrun.Mesh
dist.mesh = forward(mesh, "new")
---@type fun(tensor: distrun.Tensor, mesh: distrun.Mesh, placements?: distrun.Placement[]): distrun.DTensor
dist.distribute = forward(distributed, "distribute")
---@type fun(tensor: distrun.Tensor, mesh: distrun.Mesh, placements?: distrun.Placement[]): distrun.DTensor
dist.from_local = forward(distributed, "from_local")
---@type fun(options: {dim: integer}): distrun.Placement
dist.Shard = forward(placement, "Shard")
---@type fun(): distrun.Placement
dist.Replicate = forward(placement, "Replicate")
---@type fun(op?: string): distrun.Placement
dist.Partial = forward(placement, "Partial")

---Opens the REPL on the ranks that call it, with the caller's locals in scope.
function dist.breakpoint()
  breakpoint.enter()
end

for _, functions in ipairs { tensor, native.world_functions } do
  for name, each in next, functions do
    dist[name] = each
  end
end

---@param method function
---@return function
local function on_world(method)
  return function(...)
    return method(world.world(), ...)
  end
end

-- Each method of a group is also a function that acts on the world.
for name, method in next, group.methods do
  if name ~= "free" then
    dist[name] = on_world(method)
  end
end

return dist
