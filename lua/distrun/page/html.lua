-- Builds HTML. A string is always text, and only what these functions give is markup.
local lists = require "distrun.util.lists"
local markup = require "distrun.util.markup"

local html = {}

---@class distrun.Markup
---@field markup string

---@alias distrun.Content distrun.Markup|string|number|false|distrun.Content[]

---@param content? distrun.Content
---@return string
function html.render(content)
  if type(content) ~= "table" then
    return content and markup.escape(tostring(content)) or ""
  end
  local parts = {}
  for i = 1, table.maxn(content) do
    parts[i] = html.render(content[i])
  end
  return content.markup or table.concat(parts)
end

---@param selector string a name, with a class and an id if wanted, like "td.number" or "section#jobs"
---@param ... distrun.Content?
---@return distrun.Markup
function html.tag(selector, ...)
  local name, class, id =
    selector:match "^%w+", selector:match "%.([%w -]+)", selector:match "#([%w-]+)"
  local attributes = (class and (' class="%s"'):format(class) or "")
    .. (id and (' id="%s"'):format(id) or "")
  return { markup = ("<%s%s>%s</%s>"):format(name, attributes, html.render { ... }, name) }
end

---@param id string
---@param content distrun.Content
---@return distrun.Markup
function html.link(id, content)
  return { markup = ('<a href="#%s">%s</a>'):format(id, html.render(content)) }
end

---@param drawing string an SVG document of ours
---@return distrun.Markup
function html.figure(drawing)
  return html.tag("figure", { markup = drawing })
end

---@param is_ok boolean
---@param text string
---@return distrun.Markup
function html.badge(is_ok, text)
  return html.tag(is_ok and "span.badge ok" or "span.badge bad", text)
end

---@param headings string[] one that starts with ">" has a column of numbers
---@param rows distrun.Content[][]
---@return distrun.Markup
function html.table(headings, rows)
  local function make_row(name, cells)
    local made = {}
    for i, heading in ipairs(headings) do
      local content = cells and cells[i] or not cells and heading:match "^>?(.*)"
      made[i] = html.tag(heading:find "^>" and name .. ".number" or name, content)
    end
    return html.tag("tr", made)
  end
  local body = lists.map(rows, function(cells)
    return make_row("td", cells)
  end)
  return html.tag("div.scroll", html.tag("table", make_row "th", body))
end

---@param summary distrun.Content
---@param ... distrun.Content
---@return distrun.Markup
function html.details(summary, ...)
  return html.tag("details", html.tag("summary", summary), ...)
end

---Drops the middle of a text that is too long for a page.
---@param text string
---@param limit integer
---@return string
function html.shorten(text, limit)
  return #text > limit and text:sub(1, limit * 0.75) .. "\n...\n" .. text:sub(-limit * 0.25) or text
end

---@param date? string like 2026-01-31T02:00:00Z
---@return string?
function html.format_date(date)
  return date and (date:gsub("T(%d+:%d+).*", " %1 UTC"))
end

return html
