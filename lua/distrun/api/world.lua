-- Joining and leaving the world.
local backend = require "distrun.process.backend"
local check = require "distrun.util.validate"
local device = require "distrun.process.device"
local group = require "distrun.api.group"
local native = require "distrun.native"
local ranks = require "distrun.util.ranks"
local runtime = require "distrun.process.runtime"

local world = {}

---@class distrun.InitOptions
---@field backend? string
---@field device? string
---@field rank? integer
---@field world_size? integer
---@field init_method? string
---@field timeout? distrun.Duration

local INIT_OPTIONS = { "backend", "device", "rank", "world_size", "init_method", "timeout" }

local world_group, node_group ---@type distrun.Group?, distrun.Group?
local role_group ---@type distrun.Group?
local guest ---@type distrun.Guest? where `init` has joined other processes
local initialized = runtime.launcher ~= nil
local timeout = runtime.options.timeout or runtime.DEFAULT_TIMEOUT
native.set_timeout(timeout)

---@param seconds number
local function set_timeout(seconds)
  timeout = seconds
  native.set_timeout(seconds)
end

---The timeout of calls that give none.
---@return number seconds
function world.timeout()
  return timeout
end

---The group of all ranks.
---@return distrun.Group
function world.world()
  if not world_group then
    world_group = group.create(ranks.all(runtime.world_size), "world")
    initialized = initialized or runtime.launcher ~= nil
  end
  return world_group
end

---The group of this host's ranks.
---@return distrun.Group
function world.node()
  if not node_group or not select(2, native.group_name(node_group)) then
    if runtime.join then
      runtime.join()
    end
    node_group = group.create(runtime.node_ranks, "node")
  end
  return node_group
end

---@return {name: string, first: integer, count: integer}[]
local function list_roles()
  return runtime.roles or { { name = "main", first = 0, count = runtime.world_size } }
end

---@return {name: string, first: integer, count: integer}
local function own_role()
  local own
  for _, role in ipairs(list_roles()) do
    own = role.first <= runtime.rank and role or own
  end
  return own
end

---The name of this rank's role in `launch`; otherwise "main".
---@return string
function world.role()
  return own_role().name
end

---The group of a role's ranks, by default this rank's. Others get nil.
---@param name? string
---@return distrun.Group?
function world.role_group(name)
  local own, names = own_role(), {}
  for i, role in ipairs(list_roles()) do
    names[i] = role.name
  end
  check.name("role_group", "role", name or own.name, names)
  if name and name ~= own.name then
    return nil
  elseif not role_group or not select(2, native.group_name(role_group)) then
    local members = {}
    for i = 1, own.count do
      members[i] = own.first + i - 1
    end
    role_group = group.create(members, "role " .. own.name)
  end
  return role_group
end

---@return boolean
function world.is_initialized()
  return initialized
end

---@param call string
---@param options distrun.InitOptions
local function take_place(call, options)
  local method = options.init_method or "env://"
  check.type(call, "init_method", method, "string")
  if method ~= "env://" and not method:find "^tcp://.+:%d+$" and not method:find "^file://." then
    check.fail(
      "%s: init_method must be env://, tcp://host:port or file://path, not '%s'",
      call,
      method
    )
  end
  local number = require("distrun.util.environment").number
  local reads = not runtime.launcher and (options.init_method or options.rank or options.world_size)
  local size = options.world_size or reads and number "WORLD_SIZE" or runtime.world_size
  check.whole(call, "world_size", size, 1, ranks.WORLD_LIMIT)
  local rank = options.rank
    or reads and size > 1 and number "RANK"
    or (runtime.launcher or size == 1) and runtime.rank
    or nil
  check.whole(call, "rank", rank, 0, size - 1)
  if size == runtime.world_size and rank == runtime.rank then
    return
  elseif initialized or runtime.launcher then
    local reason = "%s: this process cannot be rank %d of %d: it %s rank %d of %d"
    check.fail(
      reason,
      call,
      rank,
      size,
      runtime.launcher and not guest and "was launched as" or "is",
      runtime.rank,
      runtime.world_size
    )
  end
  group.free_all()
  world_group, node_group = nil, nil
  local waits = options.timeout and check.duration(call, "timeout", options.timeout) or timeout
  guest = require("distrun.rendezvous.external_rank").join_by_hand(
    method,
    rank --[[@as integer]],
    size,
    waits
  )
end

---Gives the world the device and backend that the options name.
---@param call string
---@param options table
local function apply_choices(call, options)
  check.name(call, "backend", options.backend or "auto", { "auto", unpack(backend.NAMES) })
  check.name(call, "device", options.device or "auto", { "auto", unpack(device.TYPES) })
  if backend.is_automatic(options) then
    return
  end
  local kind, refusal = backend.choose_device(options)
  if not kind then
    check.fail("%s: %s", call, refusal)
  elseif not device.prefer(kind) then
    local reason = "%s: the device is already %s, with backend %s, and cannot become %s"
    check.fail(reason, call, device.type(), backend.name(), kind)
  elseif runtime.join then
    runtime.join()
  end
  local name = options.backend ~= "auto" and options.backend or backend.name()
  refusal =
    backend.refuse_for_world(name, runtime.world_size, runtime.node_count, runtime.leave ~= nil)
  if refusal or world_group and name ~= backend.name() then
    check.fail(
      "%s: %s",
      call,
      refusal
        or ("the world already has backend %s, and cannot change to %s"):format(
          backend.name(),
          name
        )
    )
  end
  backend.chosen = name
  backend.start(name)
end

---Joins by hand. A launched rank need not, since it joins at first use.
---@param options? distrun.InitOptions
function world.init(options)
  options = check.options("init", options, INIT_OPTIONS)
  take_place("init", options)
  apply_choices("init", options)
  if options.timeout then
    set_timeout(check.duration("init", "timeout", options.timeout))
  end
  world.world()
  initialized = true
end

---Cancels pending work and frees every group, without waiting for other ranks.
function world.destroy()
  group.free_all()
  device.unsettle()
  if guest then
    guest:depart()
  end
  guest, backend.chosen = nil, nil
  world_group, node_group, initialized = nil, nil, false
  set_timeout(runtime.options.timeout or runtime.DEFAULT_TIMEOUT)
end

---Calls `body` in a world, which is made and destroyed around it unless one exists.
---@param options? distrun.InitOptions
---@param body function
---@param ... any
---@return any ...
function world.with_group(options, body, ...)
  check.type("with_group", "the body", body, "function")
  local existed, before = initialized, timeout
  world.init(options)
  local function finish(ok, ...)
    set_timeout(before)
    if not existed then
      world.destroy()
    end
    if not ok then
      error((...), 0)
    end
    return ...
  end
  return finish(require("distrun.util.failure").pass(body, ...))
end

return world
