-- JSON for scripts.
local native = require "distrun.native"
local validate = require "distrun.util.validate"

local json = {}

---Stands for null, where nil would leave a hole.
json.null = native.json_null

---Marks a table as an object, which matters for an empty one.
---@param members? table
---@return table
function json.object(members)
  return setmetatable(members or {}, native.json_object)
end

---Keys are sorted, and numbers keep every digit.
---@param value any
---@param options? {indent: integer?}
---@return string
function json.encode(value, options)
  local indent = validate.options("json.encode", options, { "indent" }).indent or 0
  return (native.json_encode(value, validate.whole("json.encode", "indent", indent, 0, 16)))
end

---@param text string
---@return any
function json.decode(text)
  validate.type("json.decode", "the text", text, "string")
  return (native.json_decode((text:gsub("^\239\187\191", ""))))
end

return json
