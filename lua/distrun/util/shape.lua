-- Checks that data from a user's JSON file has the shape that its reader relies on.
local json = require "distrun.util.json"

local shape = {}

---A shape is the name of a Lua type, a list with the shape of each item, or a table with a shape for each
---field. A field whose name ends in "?" may be absent or null, and is then left absent.
---@alias distrun.DataShape string|table

---@param value any which is changed
---@param expected distrun.DataShape
---@param path? string
---@return string? err like "rows[2].bytes is not a number"
function shape.check(value, expected, path)
  if type(value) == "number" and math.abs(value) > 2 ^ 53 then
    return ("%s is out of range"):format(path or "it")
  elseif type(expected) == "string" then
    return type(value) ~= expected and ("%s is not a %s"):format(path, expected) or nil
  elseif type(value) ~= "table" or expected[1] and next(value) and value[1] == nil then
    return ("%s is not %s"):format(path or "it", expected[1] and "a list" or "an object")
  end
  for i, item in ipairs(expected[1] and value or {}) do
    local err = shape.check(item, expected[1], ("%s[%d]"):format(path, i - 1))
    if err then
      return err
    end
  end
  for key, inner in pairs(not expected[1] and expected or {}) do
    local name, is_optional = key:match "^[^?]*", key:find "%?$"
    if value[name] == json.null then
      value[name] = nil
    end
    local is_due = value[name] ~= nil or not is_optional
    local err = is_due and shape.check(value[name], inner, (path and path .. "." or "") .. name)
    if err then
      return err
    end
  end
  return nil
end

return shape
