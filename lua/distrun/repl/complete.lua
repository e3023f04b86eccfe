-- Tab completion: lists the names that could finish what has been typed. It only looks into tables, and
-- never calls a function that the typed text names.
local native = require "distrun.native"

local TENSOR_FIELDS = { shape = "", dtype = "", device = "" }
local MOST_SOURCES = 8 -- a chain of metatables may be a loop

---Lists the tables that give a value its fields: the value itself, and its chain of __index tables.
---@param value any
---@return table[]
local function sources_of(value)
  if native.is_tensor(value) then
    return { native.tensor_methods, TENSOR_FIELDS }
  end
  local sources = { type(value) == "table" and value or {} }
  while #sources < MOST_SOURCES do
    value = (debug.getmetatable(value) or {}).__index
    if type(value) ~= "table" then
      break
    end
    sources[#sources + 1] = value
  end
  return sources
end

---Finds the value at a path like "dist.store". It raises an error if a step cannot be taken.
---@param scope distrun.Scope
---@param path string
---@return any
local function follow_path(scope, path)
  local last_operand = path:gsub("^.*%.%.", "") -- in `a..b`, the dots join two strings
  local value
  for name in last_operand:gmatch "[^.]+" do
    if value == nil then
      value = assert(scope:get(name))
    else
      value = value[name]
    end
  end
  return value
end

---@param scope distrun.Scope
---@param line string the text up to the cursor
---@return string[] names sorted
return function(scope, line)
  local path, separator = line:match "([%a_][%w_.]*)([.:])[%w_]*$"
  local prefix = line:match "[%w_]*$"
  local sources = {}
  local wants_method = false
  if path and not path:find "%.$" then
    local ok, value = pcall(follow_path, scope, path)
    if ok and value ~= nil then
      sources = sources_of(value)
    end
    wants_method = separator == ":"
  else
    sources = { scope.cells, unpack(sources_of(scope.globals)) }
  end
  local names, is_listed = {}, {}
  for _, source in ipairs(sources) do
    for name, value in next, source do
      local fits = type(name) == "string"
        and name:find "^[%a_][%w_]*$"
        and name:sub(1, #prefix) == prefix
      if fits and not is_listed[name] and (not wants_method or type(value) == "function") then
        is_listed[name] = true
        names[#names + 1] = name
      end
    end
  end
  table.sort(names)
  return names
end
