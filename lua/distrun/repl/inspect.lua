-- Formats values for the REPL. The text has no memory addresses, so equal values on different ranks give
-- equal text, which the console shows only once.
local failure = require "distrun.util.failure"
local native = require "distrun.native"

local inspect = {}

-- The limits on what is shown.
local WIDTH = 80
local DEEPEST = 4
local MOST_ENTRIES = 60
local LONGEST_STRING = 2000

-- The limits on what a fingerprint covers, and the elements of a tensor that it reads at a time.
local FINGERPRINT_VALUES = 1e6
local FINGERPRINT_DEPTH = 50
local FINGERPRINT_CHUNK = 2 ^ 20

local ESCAPES = { ["\n"] = "\\n", ["\t"] = "\\t", ["\r"] = "\\r", ['"'] = '\\"', ["\\"] = "\\\\" }

---Quotes a string. Bytes above 127 are escaped too, unless the string is valid UTF-8.
---@param text string
---@return string
local function quote(text)
  local shown = text:sub(1, LONGEST_STRING)
  local is_text = native.repair_utf8(shown) == shown
  shown = shown:gsub(is_text and '[%c"\\]' or '[%c"\\\128-\255]', function(character)
    return ESCAPES[character] or ("\\%03d"):format(character:byte())
  end)
  if #text > LONGEST_STRING then
    return '"' .. shown .. ('"... (%d bytes)'):format(#text)
  end
  return '"' .. shown .. '"'
end

---@param value function
---@return string
local function show_function(value)
  local info = debug.getinfo(value, "S")
  if info.linedefined > 0 and not info.source:find "^=%[distrun%]" then -- the user's own function
    return ("function at %s:%d"):format(info.short_src, info.linedefined)
  end
  return "function"
end

---Shows a number with enough digits to tell it from every other number.
---@param value number
---@return string
local function show_number(value)
  if value % 1 == 0 and value ~= 0 and math.abs(value) <= 2 ^ 53 then
    return ("%d"):format(value)
  elseif tonumber(tostring(value)) == value then
    return tostring(value)
  end
  return ("%.17g"):format(value)
end

local show

---@param key any
---@param position integer the key's position among the table's keys
---@param margin string
---@param open table<table, true>
---@return string label like "name = " or "[3] = "; empty for an item of a list
local function show_key(key, position, margin, open)
  if key == position then
    return ""
  elseif type(key) == "string" and key:find "^[%a_][%w_]*$" then
    return key .. " = "
  end
  return "[" .. show(key, margin, open) .. "] = "
end

---Gives each entry a line, except that short items of a list share lines.
---@param entries string[]
---@param margin string
---@return string[] lines
local function break_into_lines(entries, margin)
  local lines = {}
  for _, entry in ipairs(entries) do
    local last = lines[#lines]
    if last and not (last .. entry):find "[=\n]" and #last + #entry + #margin < WIDTH - 4 then
      lines[#lines] = last .. " " .. entry .. ","
    else
      lines[#lines + 1] = entry .. ","
    end
  end
  return lines
end

---@param t table
---@param margin string
---@param open table<table, true>
---@return string
local function show_table(t, margin, open)
  local inner_margin = margin .. "  "
  local entries, count = {}, 0
  open[t] = true
  for key, value in pairs(t) do
    count = count + 1
    if count <= MOST_ENTRIES then
      entries[count] = show_key(key, count, inner_margin, open) .. show(value, inner_margin, open)
    end
  end
  open[t] = nil
  if count > MOST_ENTRIES then
    entries[#entries + 1] = ("... (%d entries)"):format(count)
  end
  local flat = table.concat(entries, ", ")
  if #flat + #margin <= WIDTH - 4 and not flat:find "\n" then
    return count == 0 and "{}" or "{ " .. flat .. " }"
  end
  local lines = break_into_lines(entries, margin)
  return "{\n  " .. margin .. table.concat(lines, "\n  " .. margin) .. "\n" .. margin .. "}"
end

---@param value any
---@param margin string the indentation, which is two spaces for each enclosing table
---@param open table<table, true> the enclosing tables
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
  elseif kind == "cdata" then
    return failure.text(value)
  elseif kind ~= "table" or (debug.getmetatable(value) or {}).__tostring then
    return (failure.text(value):gsub(":? %(?0x%x+%)?$", "")) -- without the address
  elseif open[value] then
    return "<cycle>"
  elseif #margin >= 2 * DEEPEST then
    return "{...}"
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

---Appends digests of all of a tensor's elements.
---@param parts string[]
---@param tensor distrun.Tensor
local function add_elements(parts, tensor)
  local count = tensor:numel()
  for first = 1, count, FINGERPRINT_CHUNK do
    local chunk = tensor:view(count):narrow(first, math.min(FINGERPRINT_CHUNK, count - first + 1))
    parts[#parts + 1] = native.digest(chunk:bytes())
  end
end

---A digest of values, which also covers what `inspect.show` leaves out, such as most elements of a
---tensor. Equal values give equal digests on all ranks, and different values almost never do.
---@param ... any
---@return string
function inspect.fingerprint(...)
  local parts, seen = {}, {}
  local function add(value, depth)
    if type(value) == "string" then
      parts[#parts + 1] = native.digest(value)
    elseif type(value) ~= "table" then
      parts[#parts + 1] = show(value, "", {})
      local _, is_live_tensor = native.is_tensor(value)
      if is_live_tensor then
        add_elements(parts, value)
      end
    elseif not seen[value] and depth < FINGERPRINT_DEPTH and #parts < FINGERPRINT_VALUES then
      seen[value] = true
      for key, item in pairs(value) do
        add(key, depth + 1)
        add(item, depth + 1)
      end
    end
  end
  add({ ... }, 0)
  return native.digest(table.concat(parts, " "))
end

return inspect
