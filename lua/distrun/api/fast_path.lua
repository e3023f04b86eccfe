-- The fast path for the commonest small collectives. Loading this module wraps their native functions.
--
-- A call to a native function ends a compiled trace, and reads its arguments through Lua's C API. That
-- costs more than a small collective itself. A wrapper stays inside the trace, and reaches
-- src/bind/fast_path.c through the FFI. It passes every call that is not plain to the native function,
-- which is the full path.
local ffi = require "ffi"
local native = require "distrun.native"

local fast_path = {}

---The native group methods that this module has wrapped, by name.
---@type table<string, function>
fast_path.full_path = {}

local getmetatable, next, type = getmetatable, next, type
local TENSOR = native.tensor_metatable
local GROUP = native.group_metatable
local RANK_LIMIT = native.node_rank_limit
local OPS = native.ops
local SUM = OPS.sum
fast_path.OPS = OPS

local collective_type = ffi.typeof "int (*const *)(const void *, const void *, const void *, int)"

---Returns a `fast_path_function` of src/bind/fast_path.h.
---@param name string
---@return fun(group: distrun.Group?, data: any, out: any, op_or_root: integer): integer
local function c_collective(name)
  return ffi.cast(collective_type, native.fast_path[name])[0]
end

local barrier = c_collective "barrier"
local all_reduce = c_collective "all_reduce"
local broadcast = c_collective "broadcast"
local all_gather = c_collective "all_gather"
local reduce_scatter = c_collective "reduce_scatter"
local all_to_all = c_collective "all_to_all"

---@type fun(group: distrun.Group?): integer
local group_size = ffi.cast("int (*const *)(const void *)", native.fast_path.group_size)[0]

---@param value any
---@return boolean
local function is_tensor(value)
  return getmetatable(value) == TENSOR and type(value) == "userdata"
end

---Returns the value of the option `name` if it is the only option, and `default` if there are no
---options. Otherwise returns nil.
---@param options any
---@param name string
---@param default any
---@return any
local function only_option(options, name, default)
  if options == nil then
    return default
  elseif type(options) ~= "table" then
    return nil
  end
  local key, value = next(options)
  if key == nil then
    return default
  elseif key == name and next(options, name) == nil then
    return value
  end
  return nil
end

---Reads the options `out` and `op` of a reduction.
---@param options any
---@param default_out any
---@return any out
---@return integer? op nil if the op is unknown, or if there is any other option
local function reduction_options(options, default_out)
  if options == nil then
    return default_out, SUM
  elseif type(options) ~= "table" then
    return nil, nil
  end
  local first_key, first_value = next(options)
  if first_key == nil then
    return default_out, SUM
  end
  local second_key, second_value = next(options, first_key)
  if second_key == nil then
    if first_key == "out" then
      return first_value, SUM
    elseif first_key == "op" then
      return default_out, OPS[first_value]
    end
  elseif next(options, second_key) == nil then
    if first_key == "out" and second_key == "op" then
      return first_value, OPS[second_value]
    elseif first_key == "op" and second_key == "out" then
      return second_value, OPS[first_value]
    end
  end
  return nil, nil
end

---For each group size, a function that returns a list with the same count for every member. Each
---function is generated without a loop, so that the JIT can leave out a list that the caller ignores.
---@type table<integer, fun(rows: integer): integer[]>
local equal_counts = setmetatable({}, {
  __index = function(makers, size)
    local text = "return function(rows) return {" .. ("rows,"):rep(size) .. "} end"
    makers[size] = assert(load(text, "=[distrun] counts"))()
    return makers[size]
  end,
})

---Each function tries one collective on the fast path. It returns true and the call's results, or
---false if the call has not been made. A `group` of nil means the world.
---@type table<string, fun(group: distrun.Group?, ...): boolean, any, any>
local attempts = {}

function attempts.barrier(group, options)
  if options ~= nil then
    return false
  end
  return barrier(group, nil, nil, 0) == 0
end

function attempts.all_reduce(group, data, options)
  local out, op = reduction_options(options, data)
  if not (op and is_tensor(data) and is_tensor(out)) then
    return false
  end
  return all_reduce(group, data, out, op) == 0, out
end

function attempts.reduce_scatter(group, data, options)
  local out, op = reduction_options(options, nil)
  if not (op and is_tensor(data) and is_tensor(out)) then
    return false
  end
  return reduce_scatter(group, data, out, op) == 0, out
end

function attempts.broadcast(group, data, options)
  local root = only_option(options, "root", 0)
  local is_rank = type(root) == "number" and root >= 0 and root < RANK_LIMIT and root % 1 == 0
  if not (is_rank and is_tensor(data)) then
    return false
  end
  return broadcast(group, data, data, root) == 0, data
end

function attempts.all_gather(group, data, options)
  local out = only_option(options, "out", nil)
  if not (is_tensor(data) and is_tensor(out)) then
    return false
  end
  return all_gather(group, data, out, 0) == 0, out
end

function attempts.all_to_all(group, data, options)
  local out = only_option(options, "out", nil)
  if not (is_tensor(data) and is_tensor(out)) then
    return false
  end
  local rows = all_to_all(group, data, out, 0)
  if rows < 0 then
    return false
  end
  return true, out, equal_counts[group_size(group)](rows)
end

-- A call with too many arguments goes to the full path, which raises the error.
for name, attempt in next, attempts do
  local on_world = native.world_functions[name]
  local on_group = native.group_methods[name]
  fast_path.full_path[name] = on_group
  local gives_counts = name == "all_to_all"
  native.world_functions[name] = function(first, second, third)
    if third == nil and (second == nil or name ~= "barrier") then
      local made, result, counts = attempt(nil, first, second)
      if made and gives_counts then
        return result, counts
      elseif made then
        return result
      end
    end
    return on_world(first, second, third)
  end
  native.group_methods[name] = function(group, first, second, third)
    if
      third == nil
      and (second == nil or name ~= "barrier")
      and getmetatable(group) == GROUP
      and type(group) == "userdata"
    then
      local made, result, counts = attempt(group, first, second)
      if made and gives_counts then
        return result, counts
      elseif made then
        return result
      end
    end
    return on_group(group, first, second, third)
  end
end

return fast_path
