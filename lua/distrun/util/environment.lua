-- Environment variables as options give them.
local lists = require "distrun.util.lists"

local environment = {}

---Takes a table of values by name, or a list of "NAME=value". `false` removes a variable.
---@param given any
---@return table<string, string|false>? variables
---@return string? expected
function environment.parse(given)
  local expected = "NAME=VALUE, or a table of values by name"
  if type(given) ~= "table" then
    return nil, expected
  end
  local variables = {}
  for name, value in pairs(given) do
    if type(name) == "number" and type(value) == "string" then
      name, value = value:match "^([^=]*)=(.*)$"
    end
    local text = lists.index_of({ "string", "number", "boolean" }, type(value)) and tostring(value)
    if type(name) ~= "string" or not name:find "^[^=%z]+$" or not text or text:find "%z" then
      return nil, expected
    end
    variables[name] = value and text
  end
  return variables
end

---The form that starting a process takes: "NAME=value" sets and "NAME" removes.
---@param variables table<string, string|number|false>
---@param list? string[] to add to
---@return string[]
function environment.changes(variables, list)
  list = list or {}
  for name, value in pairs(variables) do
    list[#list + 1] = value and name .. "=" .. value or name
  end
  return list
end

---A variable of this process, if it is a whole number.
---@param name string
---@return integer?
function environment.number(name)
  return tonumber((os.getenv(name) or ""):match "^%d+$") --[[@as integer?]]
end

return environment
