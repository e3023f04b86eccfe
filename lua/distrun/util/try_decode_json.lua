-- Decodes the JSON of a user's file, for which a flaw is a message and not an error.
local json = require "distrun.util.json"

---@param text string
---@return any value
---@return string? err like "is not JSON: ..."
return function(text)
  local ok, value = pcall(json.decode, text)
  if not ok then
    return nil, "is not JSON: " .. tostring(value):gsub("^.-json%.decode: ", "")
  end
  return value
end
