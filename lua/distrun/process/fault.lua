-- Faults on purpose: reading them, and carrying them out in a rank.
local duration = require "distrun.util.duration"
local lists = require "distrun.util.lists"
local native = require "distrun.native"
local validate = require "distrun.util.validate"

local fault = {}

---@class distrun.Fault
---@field rank integer
---@field action "kill"|"exit"|"error"|"hang"|"delay"|"corrupt"
---@field call? integer among the rank's collectives, from 1; every one if absent
---@field seconds number of a delay
---@field attempt integer

local KEYS = { "rank", "call", "action", "seconds", "attempt" }
local ACTIONS = { "kill", "exit", "error", "hang", "delay", "corrupt" }
local EXAMPLE = "like rank=1,call=3,action=kill"
local DEFAULT_DELAY = 1

local armed = {} ---@type distrun.Fault[]
local uncounted = 0

---@param text string
---@return table? fields
---@return string? problem
local function split(text)
  local fields = {}
  for item in (text .. ","):gmatch "%s*(.-)%s*," do
    local key, value = item:match "^(.-)%s*=%s*(.*)$"
    if not key or fields[key] then
      return nil, key and key .. " is given twice" or validate.describe(item) .. " is not KEY=VALUE"
    end
    fields[key] = value
  end
  return fields
end

---@param fields table
---@return distrun.Fault? fault
---@return string? problem
local function read(fields)
  for key in pairs(fields) do
    if not lists.index_of(KEYS, key) then
      return nil, validate.unknown("key", key, KEYS)
    end
  end
  if not fields.rank or not fields.action then
    return nil, "it needs a rank and an action"
  elseif not lists.index_of(ACTIONS, fields.action) then
    return nil, validate.unknown("action", fields.action, ACTIONS)
  end
  local made = { action = fields.action, attempt = 0 }
  for key, least in pairs { rank = 0, call = 1, attempt = 0 } do
    local number = validate.to_whole(fields[key], least, 2 ^ 53)
    if fields[key] ~= nil and not number then
      return nil,
        ("%s is a whole number from %d, not %s"):format(key, least, validate.describe(fields[key]))
    end
    made[key] = number or made[key]
  end
  local seconds, expected = duration.parse(fields.seconds or DEFAULT_DELAY)
  if not seconds then
    return nil, "seconds must be " .. expected
  end
  made.seconds = seconds
  return made
end

---Takes one fault or a list of them, each as text or as a table.
---@type distrun.OptionParser
function fault.parse(value)
  local is_list = type(value) == "table" and (value[1] ~= nil or next(value) == nil)
  local faults = {}
  for i, each in ipairs(is_list and value or { value }) do
    local fields = type(each) == "table" and each or nil
    local problem = "it is " .. validate.describe(each) ---@type string?
    if type(each) == "string" then
      fields, problem = split(each)
    end
    if fields then
      faults[i], problem = read(fields)
    end
    if not faults[i] then
      return nil, ("%s: %s"):format(EXAMPLE, problem)
    end
  end
  return faults
end

---@param faults? distrun.Fault[]
---@param rank integer
---@param attempt integer
---@return distrun.Fault[]
function fault.select(faults, rank, attempt)
  local own = {}
  for _, each in ipairs(faults or {}) do
    own[#own + 1] = each.rank == rank and each.attempt == attempt and each or nil
  end
  return own
end

---Their calls are counted from now.
---@param faults distrun.Fault[] this rank's
---@return fun() disarm brings back those that were armed before
function fault.arm(faults)
  local before, calls_before = armed, uncounted
  armed, uncounted = faults, native.instrument(#faults > 0)
  return function()
    armed, uncounted = before, calls_before
    native.instrument(#before > 0)
  end
end

---The host calls this before each collective of a rank that has faults.
---@param number integer the collective's
---@return boolean corrupts whether a bit of its result is to be flipped
function fault.strike(number)
  local corrupts = false
  number = number - uncounted
  for _, each in ipairs(armed) do
    local action = (each.call or number) == number and each.action
    if action == "kill" then
      native.note_end()
      native.raise_signal(native.signals.KILL)
    elseif action == "exit" then
      os.exit(0)
    elseif action == "error" then
      validate.fail("injected error at call %d", number)
    elseif action == "hang" or action == "delay" then
      native.sleep(action == "hang" and math.huge or each.seconds)
    end
    corrupts = corrupts or action == "corrupt"
  end
  return corrupts
end

return fault
