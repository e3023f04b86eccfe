-- Joining and leaving the world.
local backend = require "distrun.process.backend"
local device = require "distrun.process.device"
local group = require "distrun.api.group"
local identity = require "distrun.process.identity"
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local ranks = require "distrun.util.ranks"
local settings = require "distrun.process.settings"
local supervisor_link = require "distrun.process.supervisor_link"
local validate = require "distrun.util.validate"

local environment = lazy "distrun.util.environment"
local failure = lazy "distrun.util.failure"
local manual = lazy "distrun.rendezvous.manual"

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
local leave_manual_world ---@type fun()? set while `init` has joined other processes
local initialized = identity.launcher ~= nil

---The group of all ranks.
---@return distrun.Group
function world.world()
  if not world_group then
    world_group = group.create(ranks.all(identity.world_size), "world")
    initialized = initialized or identity.launcher ~= nil
  end
  return world_group
end

---The group of this host's ranks.
---@return distrun.Group
function world.node()
  if not node_group or not select(2, native.group_name(node_group)) then
    supervisor_link.finish_join()
    node_group = group.create(identity.node_ranks, "node")
  end
  return node_group
end

---@return distrun.RoleSpan[]
local function list_roles()
  return identity.roles or { { name = "main", first = 0, count = identity.world_size } }
end

---@return distrun.RoleSpan
local function own_role()
  local own
  for _, role in ipairs(list_roles()) do
    if role.first <= identity.rank then
      own = role
    end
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
  validate.name("role_group", "role", name or own.name, names)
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
local function join_world(call, options)
  local method = options.init_method or "env://"
  validate.type(call, "init_method", method, "string")
  if method ~= "env://" and not method:find "^tcp://.+:%d+$" and not method:find "^file://." then
    validate.fail(
      "%s: init_method must be env://, tcp://host:port or file://path, not '%s'",
      call,
      method
    )
  end
  local size, rank = options.world_size, options.rank
  local reads_variables = not identity.launcher and (options.init_method or rank or size)
  if reads_variables then
    size = size or environment.number "WORLD_SIZE"
  end
  size = validate.whole(call, "world_size", size or identity.world_size, 1, ranks.WORLD_LIMIT)
  if not rank and reads_variables and size > 1 then
    rank = environment.number "RANK"
  elseif not rank and (identity.launcher or size == 1) then
    rank = identity.rank
  end
  validate.whole(call, "rank", rank, 0, size - 1)
  if size == identity.world_size and rank == identity.rank then
    return
  elseif initialized or identity.launcher then
    local reason = "%s: this process cannot be rank %d of %d: it %s rank %d of %d"
    validate.fail(
      reason,
      call,
      rank,
      size,
      identity.launcher and not leave_manual_world and "was launched as" or "is",
      identity.rank,
      identity.world_size
    )
  end
  group.free_all()
  world_group, node_group = nil, nil
  local timeout = options.timeout and validate.duration(call, "timeout", options.timeout)
    or settings.timeout
  leave_manual_world = manual.join(method, rank --[[@as integer]], size, timeout)
end

---Gives the world the device and backend that the options name.
---@param call string
---@param options table
local function choose_device_and_backend(call, options)
  validate.name(call, "backend", options.backend or "auto", { "auto", unpack(backend.NAMES) })
  validate.name(call, "device", options.device or "auto", { "auto", unpack(device.TYPES) })
  if backend.is_automatic(options) then
    return
  end
  local kind, err = backend.choose_device(options)
  if not kind then
    validate.fail("%s: %s", call, err)
  elseif not device.prefer(kind) then
    local reason = "%s: the device is already %s, with backend %s, and cannot become %s"
    validate.fail(reason, call, device.type(), backend.name(), kind)
  end
  supervisor_link.finish_join()
  local name = options.backend ~= "auto" and options.backend or backend.name()
  err = backend.check_world(
    name,
    identity.world_size,
    identity.node_count,
    identity.is_external or settings.options.backend == name
  )
  if err then
    validate.fail("%s: %s", call, err)
  elseif world_group and name ~= backend.name() then
    validate.fail(
      "%s: the world already has backend %s, and cannot change to %s",
      call,
      backend.name(),
      name
    )
  end
  backend.chosen = name
  backend.start(name)
end

---Joins a world by hand. A launched rank need not call this, since it joins at first use.
---@param options? distrun.InitOptions
function world.init(options)
  options = validate.options("init", options, INIT_OPTIONS)
  join_world("init", options)
  choose_device_and_backend("init", options)
  if options.timeout then
    settings.set_timeout(validate.duration("init", "timeout", options.timeout))
  end
  world.world()
  initialized = true
end

---Cancels pending work and frees every group, without waiting for other ranks.
function world.destroy()
  group.free_all()
  device.unfreeze()
  if leave_manual_world then
    leave_manual_world()
  end
  leave_manual_world, backend.chosen = nil, nil
  world_group, node_group, initialized = nil, nil, false
  settings.set_timeout()
end

---Calls `body` in a world, which is made and destroyed around it unless one exists.
---@param options? distrun.InitOptions
---@param body function
---@param ... any
---@return any ...
function world.with_group(options, body, ...)
  validate.type("with_group", "the body", body, "function")
  local existed, before = initialized, settings.timeout
  world.init(options)
  local function finish(ok, ...)
    settings.set_timeout(before)
    if not existed then
      world.destroy()
    end
    if not ok then
      error((...), 0)
    end
    return ...
  end
  return finish(failure.pass(body, ...))
end

return world
