-- :help for a function, from the tables of the manual, which the build puts in the binary.
local lazy = require "distrun.util.lazy"

local validate = lazy "distrun.util.validate"

local help = {}

local WIDTH = 96

---@class distrun.HelpEntry
---@field usage string
---@field meaning string
---@field page string

---@param text string Markdown
---@return string
local function plain(text)
  return (
    text
      :gsub("%[([^%]]*)%]%(([%w.-]+%.md)[^)]*%)", "%1 (%2)")
      :gsub("%[([^%]]*)%]%(#[^)]*%)", "%1")
      :gsub("`", "")
      :gsub("\1", "|")
  )
end

---@return table<string, distrun.HelpEntry[]> by name
local function read_manual()
  local entries = {}
  for page, text in pairs(require "distrun.manual") do
    for usage, meaning in text:gsub("\\|", "\1"):gmatch "\n| (`[^|\n]*) |([^\n]*)" do
      local entry = {
        usage = plain(usage),
        meaning = plain(meaning:gsub(" ?|$", ""):gsub(" | ", "; ")),
        page = page,
      }
      for code in usage:find "[({]" and usage:gmatch "`([^`]*)`" or function() end do
        local name = code:match "^[%w_.:]-([%a_][%w_]*)[({]" or code:match "^[%a_][%w_]*$"
        local own = name and (entries[name] or {})
        if own and own[#own] ~= entry then
          entries[name], own[#own + 1] = own, entry
        end
      end
    end
  end
  return entries
end

---@param text string
---@param margin string
---@return string
local function wrap(text, margin)
  local lines = {}
  for word in text:gmatch "%S+" do
    local joins = lines[1] and #lines[#lines] + #word < WIDTH
    lines[#lines + (joins and 0 or 1)] = (joins and lines[#lines] .. " " or margin) .. word
  end
  return table.concat(lines, "\n") .. "\n"
end

---@return string[] sorted
function help.topics()
  local names = {}
  for name in pairs(read_manual()) do
    names[#names + 1] = name
  end
  return names
end

---@param topic string like "all_reduce", "dist.all_reduce" or "t:add"
---@return string? text
---@return string? refusal
function help.look_up(topic)
  local name, parts = topic:match "([%w_]*)[()]*$", {}
  for i, entry in ipairs(read_manual()[name] or {}) do
    parts[i] = wrap(entry.usage, "")
      .. wrap(("%s (docs/%s)"):format(entry.meaning, entry.page), "  ")
  end
  local unknown = validate.unknown("function", name, help.topics())
  return parts[1] and table.concat(parts), (unknown:gsub("expected one of.*", "Tab lists them"))
end

return help
