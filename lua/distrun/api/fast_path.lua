-- The commonest small collectives, put in front of their native functions. A native function ends a
-- compiled trace and reads its arguments through Lua's C API, which costs more than such a collective
-- itself. These stay inside the trace, and leave all that is not plain to the native function.
local ffi = require "ffi"
local native = require "distrun.native"

local express = {}

---The native methods that these stand in front of.
---@type table<string, function>
express.in_full = {}

local getmetatable, next, type = getmetatable, next, type
local TENSOR, GROUP, RANK_LIMIT =
  native.tensor_metatable, native.group_metatable, native.node_rank_limit
local OPS = { sum = 0, prod = 1, min = 2, max = 3, avg = 4 } -- as in compute/dtype.h
express.OPS = OPS
local signature = ffi.typeof "int (*const *)(const void *, const void *, const void *, int)"

---@param name string
---@return fun(group: distrun.Group?, data: any, out: any, choice: integer): integer
local function bind(name)
  return ffi.cast(signature, native.fast_path[name])[0]
end

local barrier, all_reduce, broadcast = bind "barrier", bind "all_reduce", bind "broadcast"
local all_gather, reduce_scatter, all_to_all =
  bind "all_gather", bind "reduce_scatter", bind "all_to_all"

---@param value any
---@return boolean
local function is_tensor(value)
  return getmetatable(value) == TENSOR and type(value) == "userdata"
end

---The value of the only option, if it has this name; `default` if there is none; else nil.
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
  if key == name and next(options, name) == nil then
    return value
  end
  return key == nil and default or nil
end

---@param options any
---@param out any the default
---@return any out
---@return integer? op nil unless the options are only these two
local function reduction_options(options, out)
  if options == nil then
    return out, 0
  elseif type(options) ~= "table" then
    return nil, nil
  end
  local first, value = next(options)
  if first == nil then
    return out, 0
  end
  local second, other = next(options, first)
  if second == nil then
    if first == "out" then
      return value, 0
    end
    return out, first == "op" and OPS[value] or nil
  elseif next(options, second) ~= nil then
    return nil, nil
  elseif first == "out" then
    return value, second == "op" and OPS[other] or nil
  end
  return second == "out" and other, first == "op" and OPS[value] or nil
end

---For each size of group, a function that gives a list of equal counts. Without a loop in it, the
---compiler leaves out a list that nobody takes.
---@type table<integer, fun(rows: integer): integer[]>
local equal_counts = setmetatable({}, {
  __index = function(makers, size)
    local text = "return function(rows) return {" .. ("rows,"):rep(size) .. "} end"
    makers[size] = assert(load(text, "=[distrun] counts"))()
    return makers[size]
  end,
})

---Each gives true and the call's results, or false if the call has not been made.
---@type table<string, fun(group: distrun.Group?, ...): boolean?, any, any>
local attempts = {}

function attempts.barrier(group, options)
  return options == nil and barrier(group, nil, nil, 0) == 0
end

function attempts.all_reduce(group, data, options)
  local out, op = reduction_options(options, data)
  return op and is_tensor(data) and is_tensor(out) and all_reduce(group, data, out, op) == 0, out
end

function attempts.reduce_scatter(group, data, options)
  local out, op = reduction_options(options, nil)
  return op and is_tensor(data) and is_tensor(out) and reduce_scatter(group, data, out, op) == 0,
    out
end

function attempts.broadcast(group, data, options)
  local root = only_option(options, "root", 0)
  local is_rank = type(root) == "number" and root >= 0 and root < RANK_LIMIT and root % 1 == 0
  return is_rank and is_tensor(data) and broadcast(group, data, data, root) == 0, data
end

function attempts.all_gather(group, data, options)
  local out = only_option(options, "out", nil)
  return is_tensor(data) and is_tensor(out) and all_gather(group, data, out, 0) == 0, out
end

function attempts.all_to_all(group, data, options)
  local out = only_option(options, "out", nil)
  local shape = is_tensor(data) and is_tensor(out) and all_to_all(group, data, out, 0) or -1
  return shape >= 0,
    out,
    shape >= 0 and equal_counts[shape % RANK_LIMIT + 1](math.floor(shape / RANK_LIMIT))
end

for name, attempt in next, attempts do
  local on_world, on_group = native.world_functions[name], native.group_methods[name]
  express.in_full[name] = on_group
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

return express
