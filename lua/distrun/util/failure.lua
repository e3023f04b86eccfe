-- The error that a failed collective raises: a table that also behaves as its message.
local duration = require "distrun.util.duration"
local lazy = require "distrun.util.lazy"
local ranks = require "distrun.util.ranks"

local json = lazy "distrun.util.json"

local failure = {}

---@class distrun.Failure
---@field kind string
---@field ranks integer[] the culprits, as world ranks
---@field origins? integer[] of a timeout: the ranks that hold the culprits up, or they themselves
---@field message string
---@field summary? string the message without what a report shows for each rank anyway
---@field location? string file:line of this rank's call
---@field role? string that of its first culprit, in a job of `launch`
---@field call? string the one that failed
---@field traceback? string
---@field follows? boolean of a skip: it only follows from that of another rank
---@field is_assertion? boolean luassert raised it
---@field exit_code? integer of the job that `spawn` ran
---@field report? string that job's report
---@field value? any what a rank of that job raised, if it was plain data

local metatable = {
  __tostring = function(self)
    return self.message
  end,
  __concat = function(left, right)
    return tostring(left) .. tostring(right)
  end,
  __index = function(_, key) -- err:find(...) and the like
    local method = string[key]
    return method and function(self, ...)
      return method(self.message, ...)
    end
  end,
}

---@param fields distrun.Failure
---@return distrun.Failure
function failure.new(fields)
  return setmetatable(fields, metatable)
end

---@param value any
---@return boolean
function failure.is(value)
  return getmetatable(value) == metatable
end

---@class distrun.FailureFacts
---@field kind string
---@field ranks integer[]
---@field origins integer[]
---@field detail string
---@field group string
---@field call string
---@field location string
---@field seconds number
---@field sequence? integer absent for a send
---@field relayed_by? integer the rank that gave this send up; the rest tells of its other half
---@field calls table<integer, string> by world rank, for a mismatch

---@param facts distrun.FailureFacts
---@param call string the call, as what failed
---@param subject string the call, as what ranks disagree on
---@return string
local function explain(facts, call, subject)
  local who, one = ranks.label(facts.ranks), #facts.ranks == 1
  if facts.kind == "mismatch" then
    return "ranks disagree on " .. subject .. (facts.detail == "" and "" or ": " .. facts.detail)
  elseif facts.kind == "peer_exited" or facts.kind == "peer_failed" then
    local fate = facts.kind == "peer_failed" and "failed"
      or facts.detail == "" and "already finished"
      or facts.detail
    return ("%s needs %s, which %s %s"):format(call, who, one and "has" or "have", fate)
  elseif facts.kind == "deadlock" then
    return ("deadlock: %s %s"):format(who, one and "waits for itself" or "wait for each other")
  elseif facts.kind == "timeout" then
    local awaited = #facts.ranks > 0 and " waiting for " .. who or ""
    local origins = ranks.label(facts.origins)
    awaited = awaited .. (facts.origins[1] and origins ~= who and ", held up by " .. origins or "")
    return ("%s timed out after %s%s"):format(call, duration.format(facts.seconds), awaited)
  end
  local verb = facts.kind == "interrupted" and "was interrupted" or "failed"
  return ("%s %s%s: %s"):format(call, verb, #facts.ranks > 0 and " on " .. who or "", facts.detail)
end

---@param facts distrun.FailureFacts
---@return string
local function summarise(facts)
  if facts.sequence then
    local where = ("call %d of group %s"):format(facts.sequence, facts.group)
    return explain(facts, ("%s, %s,"):format(facts.call, where), where)
  end
  local call = ("%s in group %s"):format(facts.call, facts.group)
  if facts.relayed_by then
    local half = "the other half of a sendrecv"
    local cause = explain(facts, half, half)
    return ("%s was given up by rank %d, where %s"):format(call, facts.relayed_by, cause)
  end
  return explain(facts, call, "a send in group " .. facts.group)
end

---Words what the native call has found.
---@param facts distrun.FailureFacts
---@return distrun.Failure
function failure.from_facts(facts)
  local summary = summarise(facts)
  local sides = {}
  for i, side in ipairs(ranks.fold(facts.calls)) do
    sides[i] = ranks.label(side.ranks) .. " called " .. side.text
  end
  return failure.new {
    kind = facts.kind,
    ranks = facts.ranks,
    origins = facts.origins[1] and facts.origins,
    summary = summary,
    message = #sides > 0 and summary .. ": " .. table.concat(sides, "; ") or summary,
    location = facts.location,
    call = facts.call,
  }
end

---The error that a call of ours has caught in order to raise it again, and where it came from.
---@type {value: any, traceback: string}?
local passing

---The traceback of the error being raised, without our own frames.
---@param value any the error
---@return string
function failure.traceback(value)
  if passing and rawequal(passing.value, value) then
    return passing.traceback
  end
  local lines = {}
  for line in debug.traceback("", 3):gmatch "\n\t([^\n]*)" do
    if not line:find "^%[distrun%] " then
      lines[#lines + 1] = "  " .. line
    elseif lines[1] and lines[#lines]:find "^  %[C%]" then -- we called it, and not the user
      lines[#lines] = nil
    elseif lines[1] then -- the name that our variable has for the script means nothing to the user
      lines[#lines] = lines[#lines]:gsub("in function 'chunk'$", "in main chunk")
    end
  end
  while #lines > 0 and lines[#lines]:find "^  %[C%]" do
    lines[#lines] = nil
  end
  return #lines > 0 and "stack traceback:\n" .. table.concat(lines, "\n") or ""
end

---Like pcall, for an error that will be raised again and should keep its traceback.
---@param body function
---@param ... any
---@return boolean ok
---@return any ...
function failure.pass(body, ...)
  passing = nil
  return xpcall(body, function(value)
    passing = { value = value, traceback = failure.traceback(value) }
    return value
  end, ...)
end

---Any error value as text.
---@param value any
---@return string
function failure.text(value)
  local shows_itself = (debug.getmetatable(value) or {}).__tostring
  if type(value) == "table" and not shows_itself then
    local ok, encoded = pcall(json.encode, value)
    return type(value.message) == "string" and value.message or ok and encoded or "(a table)"
  end
  local ok, text = pcall(tostring, value)
  return ok and type(text) == "string" and text or "(an error that cannot be shown)"
end

return failure
