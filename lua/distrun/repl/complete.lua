-- The names that could follow what has been typed. Nothing is called to find them.
local native = require "distrun.native"

local TENSOR_FIELDS = { shape = "", dtype = "", device = "" }

---@param value any
---@return table[] tables whose keys `value` has
local function sources_of(value)
  if native.is_tensor(value) then
    return { native.tensor_methods, TENSOR_FIELDS }
  end
  local sources = {}
  while value ~= nil and #sources < 8 do
    sources[#sources + 1] = type(value) == "table" and value or {}
    value = (debug.getmetatable(value) or {}).__index
    value = type(value) == "table" and value or nil
  end
  return sources
end

---@param scope distrun.Scope
---@param line string up to the cursor
---@return string[] names sorted
return function(scope, line)
  local path, separator, start = line:match "([%a_][%w_.]*)([.:])([%w_]*)$"
  local sources = { scope.cells, unpack(sources_of(scope.globals)) }
  if path and not path:find "%.$" then
    local ok, value = pcall(function()
      local found
      for name in path:gsub("^.*%.%.", ""):gmatch "[^.]+" do
        found = found == nil and scope:get(name) or found[name]
      end
      return found
    end)
    sources = ok and sources_of(value) or {}
  else
    start, separator = line:match "[%w_]*$", nil
  end
  local names, listed = {}, {}
  for _, source in ipairs(sources) do
    for name, value in next, source do
      local fits = type(name) == "string"
        and name:find "^[%a_][%w_]*$"
        and name:sub(1, #start) == start
      if fits and not listed[name] and (separator ~= ":" or type(value) == "function") then
        names[#names + 1], listed[name] = name, true
      end
    end
  end
  table.sort(names)
  return names
end
