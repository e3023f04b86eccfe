-- The REPL's `:help NAME`. It looks functions up in the tables of docs/reference, which the build puts into
-- the binary. A row of such a table starts with a usage in backticks, and then gives the meaning:
--
--   | `t:add(x)`, `t:mul(x)` | Changes each element |
local lists = require "distrun.util.lists"
local manual = require "distrun.manual"
local validate = require "distrun.util.validate"

local help = {}

local WIDTH = 96
-- Stands in for an escaped | while a row is split into its cells.
local ESCAPED_BAR = "\1"

---@class distrun.HelpEntry
---@field usage string
---@field meaning string
---@field page string

---Removes the Markdown of links and code.
---@param text string
---@return string
local function plain(text)
  return (
    text
      :gsub("%[([^%]]*)%]%([%w./]-([%w.-]+%.md)[^)]*%)", "%1 (%2)")
      :gsub("%[([^%]]*)%]%([#.][^)]*%)", "%1")
      :gsub("`", "")
      :gsub(ESCAPED_BAR, "|")
  )
end

---Lists the functions that a row documents. A row without any call, such as an option's, has none.
---@param usage string the first cell of the row
---@return string[] names
local function function_names(usage)
  local names = {}
  if usage:find "[({]" then
    for code in usage:gmatch "`([^`]*)`" do
      local name = code:match "^[%w_.:]-([%a_][%w_]*)[({]" or code:match "^[%a_][%w_]*$"
      if name and not lists.index_of(names, name) then
        names[#names + 1] = name
      end
    end
  end
  return names
end

---@return table<string, distrun.HelpEntry[]> entries by function name
local function read_manual()
  local entries = {}
  for page, text in pairs(manual) do
    text = page == "reports.md" and "" or text -- Its calls are rows of a report.
    for usage, meaning in text:gsub("\\|", ESCAPED_BAR):gmatch "\n| (`[^|\n]*) |([^\n]*)" do
      local entry = {
        usage = plain(usage),
        meaning = plain(meaning:gsub(" ?|$", ""):gsub(" | ", "; ")),
        page = page,
      }
      for _, name in ipairs(function_names(usage)) do
        entries[name] = entries[name] or {}
        table.insert(entries[name], entry)
      end
    end
  end
  return entries
end

---Breaks text into lines of at most WIDTH bytes, each of which starts with the margin.
---@param text string
---@param margin string
---@return string
local function wrap(text, margin)
  local lines = {}
  for word in text:gmatch "%S+" do
    local last = lines[#lines]
    if last and #last + #word < WIDTH then
      lines[#lines] = last .. " " .. word
    else
      lines[#lines + 1] = margin .. word
    end
  end
  return table.concat(lines, "\n") .. "\n"
end

---@return string[] names of all the functions that have help, sorted
function help.topics()
  local names = {}
  for name in pairs(read_manual()) do
    names[#names + 1] = name
  end
  return names
end

---@param topic string like "all_reduce", "dist.all_reduce" or "t:add"
---@return string? text
---@return string? err
function help.look_up(topic)
  local name = topic:match "([%w_]*)[()]*$"
  local entries = read_manual()[name]
  if not entries then
    local err = validate.unknown("function", name, help.topics())
    return nil, (err:gsub("expected one of.*", "Tab lists them"))
  end
  local parts = {}
  for i, entry in ipairs(entries) do
    parts[i] = wrap(entry.usage, "")
      .. wrap(("%s (docs/reference/%s)"):format(entry.meaning, entry.page), "  ")
  end
  return table.concat(parts)
end

return help
