-- Values as the REPL shows them. No address appears, so that equal values on different ranks fold.
local failure = require "distrun.util.failure"
local native = require "distrun.native"

local inspect = {}

local WIDTH, DEEPEST, MOST_ENTRIES, LONGEST_STRING = 80, 4, 60, 2000
local DIGESTED_VALUES, DIGESTED_DEPTH, DIGESTED_ELEMENTS_AT_ONCE = 1e6, 50, 2 ^ 20
local ESCAPES = { ["\n"] = "\\n", ["\t"] = "\\t", ["\r"] = "\\r", ['"'] = '\\"', ["\\"] = "\\\\" }

---@param text string
---@return string
local function quote(text)
  local shown = text:sub(1, LONGEST_STRING)
  local is_text = native.repair_utf8(shown) == shown
  shown = shown:gsub(is_text and '[%c"\\]' or '[%c"\\\128-\255]', function(character)
    return ESCAPES[character] or ("\\%03d"):format(character:byte())
  end)
  return '"' .. shown .. '"' .. (#text > LONGEST_STRING and ("... (%d bytes)"):format(#text) or "")
end

---@param value function
---@return string
local function show_function(value)
  local info = debug.getinfo(value, "S")
  local is_users = info.linedefined > 0 and not info.source:find "^=%[distrun%]"
  return is_users and ("function at %s:%d"):format(info.short_src, info.linedefined) or "function"
end

---@param value number
---@return string
local function show_number(value)
  if value % 1 == 0 and value ~= 0 and math.abs(value) <= 2 ^ 53 then
    return ("%d"):format(value)
  end
  return tonumber(tostring(value)) == value and tostring(value) or ("%.17g"):format(value)
end

local show

---@param t table
---@param margin string
---@param open table<table, true>
---@return string
local function show_table(t, margin, open)
  local entries, count = {}, 0
  open[t] = true
  for key, value in pairs(t) do
    count = count + 1
    if count <= MOST_ENTRIES then
      local is_name = type(key) == "string" and key:find "^[%a_][%w_]*$"
      local label = key == count and ""
        or (is_name and key or "[" .. show(key, margin .. "  ", open) .. "]") .. " = "
      entries[count] = label .. show(value, margin .. "  ", open)
    end
  end
  open[t] = nil
  entries[#entries + 1] = count > MOST_ENTRIES and ("... (%d entries)"):format(count) or nil
  local flat = table.concat(entries, ", ")
  if #flat + #margin <= WIDTH - 4 and not flat:find "\n" then
    return count == 0 and "{}" or "{ " .. flat .. " }"
  end
  local lines = {}
  for _, entry in ipairs(entries) do -- short items share a line
    local joins = lines[1]
      and not (lines[#lines] .. entry):find "[=\n]"
      and #lines[#lines] + #entry + #margin < WIDTH - 4
    lines[#lines + (joins and 0 or 1)] = (joins and lines[#lines] .. " " or "") .. entry .. ","
  end
  return "{\n  " .. margin .. table.concat(lines, "\n  " .. margin) .. "\n" .. margin .. "}"
end

---@param value any
---@param margin string
---@param open table<table, true> the tables that we are inside of
---@return string
function show(value, margin, open)
  local kind = type(value)
  if kind == "string" then
    return quote(value)
  elseif kind == "number" then
    return show_number(value)
  elseif kind == "function" then
    return show_function(value)
  elseif kind == "userdata" and debug.getmetatable(value) == native.work_metatable then
    return value:done() and "work (done)" or "work (pending)"
  elseif failure.is(value) then
    return ("failure(%s): %s"):format(value.kind, value.message)
  elseif kind ~= "table" or (debug.getmetatable(value) or {}).__tostring then
    local text = failure.text(value)
    return kind == "cdata" and text or text:gsub(":? %(?0x%x+%)?$", "") .. ""
  elseif open[value] or #margin >= 2 * DEEPEST then
    return open[value] and "<cycle>" or "{...}"
  end
  return show_table(value, margin, open)
end

---@param ... any
---@return string? text nil for no values
function inspect.show(...)
  local texts = {}
  for i = 1, select("#", ...) do
    texts[i] = show((select(i, ...)), "", {})
  end
  return texts[1] and table.concat(texts, ", ")
end

---Equal for equal values on different ranks, and otherwise hardly ever.
---@param ... any
---@return string
function inspect.fingerprint(...)
  local parts, seen = {}, {}
  local function add(value, depth)
    local count = select(2, native.is_tensor(value)) and value:numel()
    if type(value) == "string" then
      parts[#parts + 1] = native.digest(value)
    elseif type(value) == "table" and not seen[value] and depth < DIGESTED_DEPTH then
      seen[value] = true
      for key, item in pairs(#parts < DIGESTED_VALUES and value or {}) do
        add(key, depth + 1)
        add(item, depth + 1)
      end
    elseif type(value) ~= "table" then
      parts[#parts + 1] = show(value, "", {})
    end
    for first = 1, count or 0, DIGESTED_ELEMENTS_AT_ONCE do
      add(
        value
          :view(count)
          :narrow(first, math.min(DIGESTED_ELEMENTS_AT_ONCE, count - first + 1))
          :bytes(),
        depth
      )
    end
  end
  add({ ... }, 0)
  return native.digest(table.concat(parts, " "))
end

return inspect
