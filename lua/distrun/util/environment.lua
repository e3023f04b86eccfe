-- Parses the `env` option, and converts it to the form that starting a process needs.
local lazy = require "distrun.util.lazy"

local uv = lazy "luv"

local environment = {}

local VALUE_TYPES = { string = true, number = true, boolean = true }

---Copies a variable of this process, or with "PREFIX*" all that start so. One that is not set here
---is removed, so that it is the same on all hosts.
---@param variables table<string, string|false>
---@param name string
local function copy_own(variables, name)
  local prefix = name:match "^(.*)%*$"
  if not prefix then
    variables[name] = os.getenv(name) or false
    return
  end
  for each, value in next, uv.os_environ() do
    if each:sub(1, #prefix) == prefix then
      variables[each] = value
    end
  end
end

---Takes a table of values by name, or a list of "NAME=value", "NAME" and "PREFIX*". `false` removes a
---variable.
---@param given any
---@return table<string, string|false>? variables
---@return string? expected describes a valid value, for an error message
function environment.parse(given)
  local expected = "NAME=VALUE, NAME or PREFIX*, or a table of values by name"
  if type(given) ~= "table" then
    return nil, expected
  end
  local variables = {}
  for name, value in pairs(given) do
    local is_listed = type(name) == "number" and type(value) == "string"
    if is_listed and value:find "^[%a_][%w_]*%*?$" then
      copy_own(variables, value)
    else
      if is_listed then
        name, value = value:match "^([^=]*)=(.*)$"
      end
      local is_valid_name = type(name) == "string" and name:find "^[^=%z]+$"
      if not is_valid_name or not VALUE_TYPES[type(value)] or tostring(value):find "%z" then
        return nil, expected
      end
      variables[name] = value and tostring(value)
    end
  end
  return variables
end

---Lists the changes to a child's environment: "NAME=value" sets a variable, and "NAME" removes it.
---@param variables table<string, string|number|false>
---@param list? string[] an existing list to append to
---@return string[]
function environment.changes(variables, list)
  list = list or {}
  for name, value in pairs(variables) do
    if value then
      list[#list + 1] = name .. "=" .. value
    else
      list[#list + 1] = name
    end
  end
  return list
end

---Reads a variable of this process. The result is nil unless the value is a whole number.
---@param name string
---@return integer?
function environment.number(name)
  return tonumber((os.getenv(name) or ""):match "^%d+$") --[[@as integer?]]
end

return environment
