-- Keeps text from being read as XML or HTML.
local native = require "distrun.native"

local markup = {}

local ENTITIES = { ["&"] = "&amp;", ["<"] = "&lt;", [">"] = "&gt;", ['"'] = "&quot;" }

---XML cannot hold bytes that are not UTF-8, or most control characters, so they become question marks.
---@param text string
---@return string
function markup.clean(text)
  return (
    native.repair_utf8(text):gsub("[%z\1-\8\11\12\14-\31]", "?"):gsub("\239\191[\190\191]", "?")
  )
end

---@param text string
---@return string text for an element or an attribute
function markup.escape(text)
  return (markup.clean(text):gsub('[&<>"]', ENTITIES))
end

return markup
