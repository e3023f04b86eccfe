-- Builds SVG documents, for the plots of `distrun bench` and `distrun check`.
local markup = require "distrun.util.markup"

local svg = {}

svg.INK = "#1f2328" -- the colour of titles
svg.MUTED = "#59636e" -- the colour of labels and axes
svg.GRID = "#e3e7eb"
svg.PAPER = "white"
svg.ALERT = "#cf222e"

---Makes a value safe as XML text or as an attribute. A number is rounded to two decimals.
---@param value string|number
---@return string
local function escape(value)
  if type(value) == "number" then
    value = ("%.6g"):format(math.floor(value * 100 + 0.5) / 100)
  end
  return markup.escape((value:gsub("%c", " ")))
end

---@class distrun.Drawing
---@field private parts string[]
local Drawing = {}
Drawing.__index = Drawing

---Adds an element.
---@param name string
---@param attributes table<string, string|number> in a name, _ stands for -, as in font_size
---@param text? string
function Drawing:add(name, attributes, text)
  local words = { name }
  for key, value in pairs(attributes) do
    words[#words + 1] = ('%s="%s"'):format(key:gsub("_", "-"), escape(value))
  end
  local ending = text and (">%s</%s>"):format(escape(text), name) or "/>"
  table.insert(self.parts, "<" .. table.concat(words, " ") .. ending)
end

---@param x number
---@param y number
---@param text string
---@param style? table<string, string|number>
function Drawing:text(x, y, text, style)
  local attributes = { x = x, y = y, fill = svg.MUTED }
  for key, value in next, style or {} do
    attributes[key] = value
  end
  self:add("text", attributes, text)
end

---@param width number
---@param height number
---@return string document
function Drawing:finish(width, height)
  local head = '<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" viewBox="0 0 %d %d" '
    .. 'font-family="Helvetica, Arial, sans-serif" font-size="12">\n<rect width="100%%" height="100%%" fill="white"/>\n'
  return head:format(width, height, width, height) .. table.concat(self.parts, "\n") .. "\n</svg>\n"
end

---@return distrun.Drawing
function svg.new()
  return setmetatable({ parts = {} }, Drawing)
end

return svg
