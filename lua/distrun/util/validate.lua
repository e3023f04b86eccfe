-- Checks the arguments of public functions. A wrong argument raises a string that starts with the
-- user's file and line, however deep inside distrun the check runs. In this file, `call` is the name
-- of the public function, and `what` is the name of the argument.
local lazy = require "distrun.util.lazy"
local lists = require "distrun.util.lists"
local native = require "distrun.native"

local duration = lazy "distrun.util.duration"

local validate = {}

---Describes a value for an error message, like "'abc'", "3" or "a table".
---@param value any
---@return string
function validate.describe(value)
  local kind = type(value)
  if kind == "string" then
    return ("'%s'"):format(#value > 60 and value:sub(1, 57) .. "..." or value)
  elseif native.is_tensor(value) then
    return "a tensor"
  elseif native.group_name(value) then
    return "a group"
  elseif kind == "userdata" and io.type(value) then
    return "a file"
  elseif kind == "nil" or kind == "number" or kind == "boolean" then
    return tostring(value)
  end
  return "a " .. (kind == "thread" and "coroutine" or kind)
end

---Raises an error at the user's line.
---@param format string
---@param ... any
function validate.fail(format, ...)
  local message = format:format(...)
  local location = native.locate()
  if location ~= "" then
    message = location .. ": " .. message
  end
  error(message, 0)
end

---Counts the edits that turn one word into another. Swapping two neighbours counts as one edit.
---@param a string
---@param b string
---@return integer
local function edit_distance(a, b)
  local rows = { [0] = {} }
  for j = 0, #b do
    rows[0][j] = j
  end
  for i = 1, #a do
    rows[i] = { [0] = i }
    for j = 1, #b do
      local change = a:byte(i) == b:byte(j) and 0 or 1
      local best = math.min(rows[i - 1][j] + 1, rows[i][j - 1] + 1, rows[i - 1][j - 1] + change)
      if i > 1 and j > 1 and a:byte(i) == b:byte(j - 1) and a:byte(i - 1) == b:byte(j) then
        best = math.min(best, rows[i - 2][j - 2] + 1)
      end
      rows[i][j] = best
    end
  end
  return rows[#a][#b]
end

---The message for a name that is not among `known`. It suggests the nearest known name, or lists
---all of them if none is near.
---@param what string
---@param name any
---@param known string[]
---@return string
function validate.unknown(what, name, known)
  local nearest, least = nil, math.huge
  if type(name) == "string" and #name <= 60 then
    for _, candidate in ipairs(known) do
      local edits = edit_distance(name:lower(), candidate:lower())
      if edits < least and edits <= math.max(1, #name / 2) then
        nearest, least = candidate, edits
      end
    end
  end
  local hint
  if nearest then
    hint = ("did you mean '%s'?"):format(nearest)
  else
    hint = "expected one of " .. table.concat(known, ", ")
  end
  return ("unknown %s %s; %s"):format(what, validate.describe(name), hint)
end

---@param call string
---@param what string
---@param name any
---@param known string[]
function validate.name(call, what, name, known)
  if not lists.index_of(known, name) then
    validate.fail("%s: %s", call, validate.unknown(what, name, known))
  end
end

---Checks that a table of options has only known keys. nil stands for an empty table.
---@param call string
---@param options any
---@param known string[]
---@return table
function validate.options(call, options, known)
  if options ~= nil and type(options) ~= "table" then
    validate.fail("%s: options go in one trailing table, not %s", call, validate.describe(options))
  end
  for key in next, options or {} do
    validate.name(call, "option", key, known)
  end
  return options or {}
end

---@param call string
---@param what string
---@param value any
---@param expected type
function validate.type(call, what, value, expected)
  if type(value) ~= expected then
    validate.fail("%s: %s must be a %s, not %s", call, what, expected, validate.describe(value))
  end
end

---Converts a number, or a string of digits, to a whole number within the bounds. Anything else
---gives nil.
---@param value any
---@param least integer
---@param most integer
---@return integer?
function validate.to_whole(value, least, most)
  if type(value) == "string" then
    value = tonumber(value:match "^%s*%d+%s*$")
  end
  if type(value) == "number" and value % 1 == 0 and value >= least and value <= most then
    return value
  end
  return nil
end

---@param call string
---@param what string
---@param value any
---@param least integer
---@param most integer
---@return integer
function validate.whole(call, what, value, least, most)
  if type(value) ~= "number" or value % 1 ~= 0 or value < least or value > most then
    local message = "%s: %s must be a whole number from %d to %d, not %s"
    validate.fail(message, call, what, least, most, validate.describe(value))
  end
  return value
end

---@param call string
---@param what string
---@param value any
---@return number seconds
function validate.duration(call, what, value)
  local seconds, expected = duration.parse(value)
  if not seconds then
    validate.fail("%s: %s must be %s, not %s", call, what, expected, validate.describe(value))
  end
  return seconds --[[@as number]]
end

return validate
