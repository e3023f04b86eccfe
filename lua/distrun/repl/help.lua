-- The REPL's `:help NAME`. It looks functions up in the tables of docs/reference, which the build puts into
-- the binary. A row of such a table starts with a usage in backticks, and then gives the meaning:
--
--   | `t:add(x)`, `t:mul(x)` | Changes each element |
local lists = require "distrun.util.lists"
local manual = require "distrun.manual"
local validate = require "distrun.util.validate"

local help = {}

local WIDTH = 96
-- What the manual calls a value of these types.
local OWNER_OF_TYPE = { tensor = "t", group = "g" }
-- Stands in for an escaped | while a row is split into its cells.
local ESCAPED_BAR = "\1"

---@class distrun.HelpEntry
---@field usage string
---@field meaning string
---@field page string
---@field names distrun.HelpName[]

---A function or a field, such as `t:add`.
---@class distrun.HelpName
---@field owner string what stands before the dot or the colon
---@field name string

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

---Lists the functions and fields that a row documents. An option's row has none.
---@param usage string the first cell of the row
---@return distrun.HelpName[]
local function names_in(usage)
  local names = {}
  for code in usage:gmatch "`([^`]*)`" do
    local owner, name = code:match "^(%a+)[.:]([%a_][%w_]*)"
    name = name or code:match "^([%a_][%w_]*)[({]" or code:match "^{(%a+) ="
    if name then
      table.insert(names, { owner = owner or "dist", name = name })
    end
  end
  return names
end

---@return distrun.HelpEntry[]
local function read_manual()
  local entries = {}
  for page, text in pairs(manual) do
    text = page == "reports.md" and "" or text -- Its calls are rows of a report.
    for usage, meaning in text:gsub("\\|", ESCAPED_BAR):gmatch "\n| (`[^|\n]*) |([^\n]*)" do
      table.insert(entries, {
        usage = plain(usage),
        meaning = plain(meaning:gsub(" ?|$", ""):gsub(" | ", "; ")),
        page = page,
        names = names_in(usage),
      })
    end
  end
  return entries
end

---@param entries distrun.HelpEntry[]
---@param owner? string nil for any
---@param name? string nil for any
---@return distrun.HelpEntry[]
local function find(entries, owner, name)
  return lists.filter(entries, function(entry)
    return lists.filter(entry.names, function(each)
      return each.owner == (owner or each.owner) and each.name == (name or each.name)
    end)[1] ~= nil
  end)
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

---@return string[] names of all that has help, sorted
function help.topics()
  local is_known, names = {}, {}
  for _, entry in ipairs(read_manual()) do
    for _, each in ipairs(entry.names) do
      is_known[each.name] = true
      if #each.owner > 1 then -- A single letter, as in `t:add`, only stands for a variable.
        is_known[each.owner] = true
      end
    end
  end
  for name in pairs(is_known) do
    table.insert(names, name)
  end
  return names
end

---A user's variable may have any name, so an owner that the manual lacks is passed over.
---@param topic string like "all_reduce", "dist.all_reduce", "t:add" or "store"
---@return string? text
---@return string? err
function help.look_up(topic)
  local owner, name = topic:match "([%w_]-)[.:]?%f[%w_]([%w_]+)[()]*$"
  local all = read_manual()
  local entries = find(all, owner or "", name)
  if name and #entries == 0 then
    entries = lists.union { find(all, nil, name), find(all, OWNER_OF_TYPE[name] or name, nil) }
  end
  if #entries == 0 then
    local err = validate.unknown("function", name or topic, help.topics())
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
