-- Fault injection: parses the `--inject` option, and makes the faults happen in a rank.
local duration = require "distrun.util.duration"
local lazy = require "distrun.util.lazy"
local lists = require "distrun.util.lists"
local native = require "distrun.native"
local validate = require "distrun.util.validate"

local failure = lazy "distrun.util.failure"
local plural = lazy "distrun.util.plural"

local fault = {}

---@class distrun.Fault
---@field rank integer
---@field action "kill"|"exit"|"error"|"hang"|"delay"|"corrupt"
---@field call? integer the number of the rank's collective, from 1; nil means every collective
---@field seconds number the length of a delay
---@field attempt integer the fault happens only after this many restarts

local KEYS = { "rank", "call", "action", "seconds", "attempt" }
local ACTIONS = { "kill", "exit", "error", "hang", "delay", "corrupt" }
local NUMBER_MINIMUMS = { rank = 0, call = 1, attempt = 0 }
local EXAMPLE = "like rank=1,call=3,action=kill"
local DEFAULT_DELAY = 1

local armed = {} ---@type distrun.Fault[]
-- How many collectives this rank had begun when the faults were armed.
local calls_before_arming = 0
local has_fired = {} ---@type table<distrun.Fault, boolean>

---@param text string like "rank=1,action=kill"
---@return table? fields
---@return string? err
local function split(text)
  local fields = {}
  for item in (text .. ","):gmatch "%s*(.-)%s*," do
    local key, value = item:match "^(.-)%s*=%s*(.*)$"
    if not key then
      return nil, validate.describe(item) .. " is not KEY=VALUE"
    elseif fields[key] then
      return nil, key .. " is given twice"
    end
    fields[key] = value
  end
  return fields
end

---@param fields table
---@return distrun.Fault? fault
---@return string? err
local function from_fields(fields)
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
  local parsed = { action = fields.action, attempt = 0 }
  for key, least in pairs(NUMBER_MINIMUMS) do
    if fields[key] ~= nil then
      parsed[key] = validate.to_whole(fields[key], least, 2 ^ 53)
      if not parsed[key] then
        local shown = validate.describe(fields[key])
        return nil, ("%s is a whole number from %d, not %s"):format(key, least, shown)
      end
    end
  end
  local seconds, expected = duration.parse(fields.seconds or DEFAULT_DELAY)
  if not seconds then
    return nil, "seconds must be " .. expected
  end
  parsed.seconds = seconds
  return parsed
end

---@param given any a fault as text or as a table
---@return distrun.Fault? fault
---@return string? err
local function parse_one(given)
  if type(given) == "table" then
    return from_fields(given)
  elseif type(given) ~= "string" then
    return nil, "it is " .. validate.describe(given)
  end
  local fields, err = split(given)
  if not fields then
    return nil, err
  end
  return from_fields(fields)
end

---Takes one fault or a list of faults, each as text or as a table.
---@type distrun.OptionParser
function fault.parse(value)
  local is_list = type(value) == "table" and (value[1] ~= nil or next(value) == nil)
  if not is_list then
    value = { value }
  end
  local faults = {}
  for i, given in ipairs(value) do
    local parsed, err = parse_one(given)
    if not parsed then
      return nil, ("%s: %s"):format(EXAMPLE, err)
    end
    faults[i] = parsed
  end
  return faults
end

---The faults that apply to one rank in one attempt.
---@param faults? distrun.Fault[]
---@param rank integer
---@param attempt integer
---@return distrun.Fault[]
function fault.select(faults, rank, attempt)
  return lists.filter(faults or {}, function(each)
    return each.rank == rank and each.attempt == attempt
  end)
end

---The value of DISTRUN_FAULTS, which python/distrun_observer/faults.py reads.
---@param faults distrun.Fault[] one rank's faults
---@return string
function fault.format_for_python(faults)
  local words = {}
  for i, each in ipairs(faults) do
    words[i] = ("%d,%s,%.17g"):format(each.call or 0, each.action, each.seconds)
  end
  return table.concat(words, " ")
end

---Makes these faults the active ones. This rank's next collective counts as call 1.
---@param faults distrun.Fault[] this rank's faults
---@return fun() disarm brings back the faults that were armed before
function fault.arm(faults)
  local previous_faults, previous_calls = armed, calls_before_arming
  armed = faults
  for _, each in ipairs(faults) do
    has_fired[each] = nil
  end
  calls_before_arming = native.instrument(#faults > 0)
  return function()
    armed, calls_before_arming = previous_faults, previous_calls
    native.instrument(#previous_faults > 0)
  end
end

---@return string? text says which active fault has not happened, if there is one
function fault.describe_unfired()
  for _, each in ipairs(armed) do
    if not has_fired[each] then
      local text = "the fault rank=%d,%saction=%s never fired, since that rank made %s"
      local calls = native.instrument(true) - calls_before_arming
      return text:format(
        each.rank,
        each.call and ("call=%d,"):format(each.call) or "",
        each.action,
        plural(calls, "call")
      )
    end
  end
  return nil
end

---A test of recovery that has met no fault has tested nothing. No `expect` matches this kind.
function fault.require_fired()
  local text = fault.describe_unfired()
  if text then
    error(failure.new { kind = "unfired_fault", ranks = { armed[1].rank }, message = text }, 0)
  end
end

---Makes a collective that is only the second half of a script's call, and so has no number.
---@param collective function
---@param ... any
---@return boolean ok
---@return any err
function fault.pcall_uncounted(collective, ...)
  local faults = armed
  armed = {}
  local ok, err = pcall(collective, ...)
  armed, calls_before_arming = faults, calls_before_arming + 1
  return ok, err
end

---Carries out the faults that are due. bind/instrument.c calls this function before each collective
---of a rank that has faults.
---@param number integer the number of the collective, counted from the start of the process
---@return boolean corrupts whether the caller must flip a bit of the collective's result
function fault.before_collective(number)
  local call = number - calls_before_arming
  local corrupts = false
  for _, each in ipairs(armed) do
    if each.call == nil or each.call == call then
      has_fired[each] = true
      if each.action == "kill" then
        native.write_final_snapshot()
        native.raise_signal(native.signals.KILL)
      elseif each.action == "exit" then
        os.exit(0)
      elseif each.action == "error" then
        validate.fail("injected error at call %d", call)
      elseif each.action == "hang" then
        native.sleep(math.huge)
      elseif each.action == "delay" then
        native.sleep(each.seconds)
      elseif each.action == "corrupt" then
        corrupts = true
      end
    end
  end
  return corrupts
end

return fault
