-- Encodes and decodes JSON. Scripts have this module as `dist.json`.
local native = require "distrun.native"
local validate = require "distrun.util.validate"

local json = {}

---Stands for JSON's null, because nil would leave a hole in a list.
json.null = native.json_null

---Marks a table as a JSON object. An empty table needs the mark to be told from an empty array.
---@param members? table
---@return table
function json.object(members)
  return setmetatable(members or {}, native.json_object)
end

---The output has sorted keys, and its numbers keep every digit.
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
  local without_byte_order_mark = text:gsub("^\239\187\191", "")
  return (native.json_decode(without_byte_order_mark))
end

return json
