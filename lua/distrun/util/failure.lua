-- Failures, which are the errors that collectives raise, and helpers for errors of any kind.
-- A failure is a table that also behaves as its message: it can be printed, joined and searched.
local lazy = require "distrun.util.lazy"
local ranks = require "distrun.util.ranks"

local duration = lazy "distrun.util.duration"
local json = lazy "distrun.util.json"

local failure = {}

-- A traceback of a deeper stack leaves out the middle, as after a stack overflow.
local DEEPEST_WHOLE_STACK = 60

---@class distrun.Failure
---@field out_of_memory? boolean the kernel has killed the rank for that
---@field kind string
---@field ranks integer[] the culprits, which are the world ranks that caused the failure
---@field origins? integer[] for a timeout: the ranks that hold the culprits up, or else the culprits
---@field message string
---@field summary? string the message without the details that a report shows for each rank anyway
---@field location? string file:line of this rank's call
---@field role? string the role of the first culprit, in a job of `dist.launch`
---@field call? string the call that failed
---@field traceback? string
---@field hosts? string[] those of the culprits, for the cause of a job
---@field exception? {type: string, message: string} what has ended a Python rank
---@field raised_at? string file:line of that exception, or of a crash
---@field is_secondary? boolean that exception says only that another rank has gone or is late
---@field follows_exception? boolean for a mismatch: a rank made its call while it handled an exception
---@field follows? boolean for a skip: this rank skips only because another rank has skipped
---@field is_assertion? boolean luassert raised the error
---@field exit_code? integer the exit status of the job that `spawn` ran
---@field report? string the report of that job
---@field value? any the value that a rank of that job raised, if it was plain data

local metatable = {
  __tostring = function(self)
    return self.message
  end,
  __concat = function(left, right)
    return tostring(left) .. tostring(right)
  end,
  -- String methods work on the message, as in `err:find "timed out"`.
  __index = function(_, key)
    local method = string[key]
    if not method then
      return nil
    end
    return function(self, ...)
      return method(self.message, ...)
    end
  end,
}

---The failure that this process has made last.
---@type distrun.Failure?
failure.latest = nil

---@param fields distrun.Failure
---@return distrun.Failure
function failure.new(fields)
  failure.latest = fields
  return setmetatable(fields, metatable)
end

---Raises a failure that blames no rank, such as one that keeps a job from starting.
---@param kind string
---@param format string
---@param ... any
function failure.raise(kind, format, ...)
  error(failure.new { kind = kind, ranks = {}, message = format:format(...) }, 0)
end

---@param value any
---@return boolean
function failure.is(value)
  return getmetatable(value) == metatable
end

---What the C code knows about a failed call.
---@class distrun.FailureFacts
---@field kind string
---@field ranks integer[]
---@field origins integer[]
---@field detail string
---@field group string
---@field call string
---@field location string
---@field seconds? number absent if the timeout was that of a library
---@field sequence? integer the number of the call in its group; a send has none
---@field relayed_by? integer the rank that gave this send up, because the other half of its sendrecv
---failed. The other fields then describe the failure of that half.
---@field calls table<integer, string> for a mismatch: the call that each world rank made

---@param facts distrun.FailureFacts
---@return string like "failed" or "already finished", to follow "which has"
local function describe_peer_end(facts)
  if facts.kind == "peer_failed" then
    return "failed"
  elseif facts.detail == "" then
    return "already finished"
  end
  return facts.detail
end

---@param facts distrun.FailureFacts
---@param call string
---@return string
local function describe_timeout(facts, call)
  local culprits = ranks.label(facts.ranks)
  local origins = ranks.label(facts.origins)
  local text = call .. " timed out"
  if facts.seconds then
    text = text .. " after " .. duration.format(facts.seconds)
  end
  if #facts.ranks > 0 then
    text = text .. " waiting for " .. culprits
  end
  if #facts.origins > 0 and origins ~= culprits then
    text = text .. ", held up by " .. origins
  end
  if facts.detail ~= "" then
    text = text .. ": " .. facts.detail
  end
  return text
end

---@param facts distrun.FailureFacts
---@param call string names the call at the start of a sentence, as in "CALL timed out"
---@param subject string names the call in "ranks disagree on SUBJECT"
---@return string
local function explain(facts, call, subject)
  local culprits = ranks.label(facts.ranks)
  local is_one = #facts.ranks == 1
  if facts.kind == "mismatch" then
    local detail = facts.detail == "" and "" or ": " .. facts.detail
    return "ranks disagree on " .. subject .. detail
  elseif facts.kind == "peer_exited" or facts.kind == "peer_failed" then
    local verb = is_one and "has" or "have"
    return ("%s needs %s, which %s %s"):format(call, culprits, verb, describe_peer_end(facts))
  elseif facts.kind == "deadlock" then
    local verb = is_one and "waits for itself" or "wait for each other"
    return ("deadlock: %s %s"):format(culprits, verb)
  elseif facts.kind == "timeout" then
    return describe_timeout(facts, call)
  end
  local verb = facts.kind == "interrupted" and "was interrupted" or "failed"
  local where = #facts.ranks > 0 and " on " .. culprits or ""
  return ("%s %s%s: %s"):format(call, verb, where, facts.detail)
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

---Makes the failure for a call that has failed in C. bind/work.c calls this function.
---@param facts distrun.FailureFacts
---@return distrun.Failure
function failure.from_facts(facts)
  local summary = summarise(facts)
  local sides = {}
  for i, side in ipairs(ranks.fold(facts.calls)) do
    sides[i] = ranks.label(side.ranks) .. " called " .. side.text
  end
  local message = summary
  if #sides > 0 then
    message = summary .. ": " .. table.concat(sides, "; ")
  end
  return failure.new {
    kind = facts.kind,
    ranks = facts.ranks,
    origins = facts.origins[1] and facts.origins,
    summary = summary,
    message = message,
    location = facts.location,
    call = facts.call,
  }
end

---The error that `failure.pass` caught last, with the traceback of where it was first raised.
---@type {value: any, traceback: string}?
local last_caught

---@param frame debuginfo
---@return string line as in LuaJIT's own tracebacks
local function describe_frame(frame)
  local place = frame.short_src .. (frame.currentline > 0 and ":" .. frame.currentline or "")
  if frame.name then
    return ("%s: in function '%s'"):format(place, frame.name)
  elseif frame.what == "main" then
    return place .. ": in main chunk"
  elseif frame.what == "C" then
    return place .. ": in a function"
  end
  return ("%s: in function <%s:%d>"):format(place, frame.short_src, frame.linedefined)
end

---LuaJIT leaves out the middle of a stack of more than 22 frames. With distrun's frames above and
---below, that is where all of the user's may be.
---@param level integer
---@return string[] lines of a traceback
local function list_frames(level)
  local lines = {}
  if debug.getinfo(DEEPEST_WHOLE_STACK, "l") then
    for line in debug.traceback("", level):gmatch "\n\t([^\n]*)" do
      lines[#lines + 1] = line
    end
    return lines
  end
  while debug.getinfo(level + #lines, "l") do
    lines[#lines + 1] = describe_frame(debug.getinfo(level + #lines, "Snl"))
  end
  return lines
end

---The traceback of the error that is being raised, without distrun's own frames. Call this function
---directly from the message handler of an xpcall.
---@param value any the error
---@return string
function failure.traceback(value)
  if last_caught and rawequal(last_caught.value, value) then
    return last_caught.traceback
  end
  local lines = {}
  for _, line in ipairs(list_frames(4)) do
    if not line:find "^%[distrun%] " then
      lines[#lines + 1] = "  " .. line
    elseif lines[1] and lines[#lines]:find "^  %[C%]" then
      -- distrun called that C function, and not the user.
      lines[#lines] = nil
    elseif lines[1] then
      -- Lua names a function after its caller's variable, and our name means nothing to the user.
      lines[#lines] = lines[#lines]:gsub("in function 'chunk'$", "in main chunk")
    end
  end
  while #lines > 0 and lines[#lines]:find "^  %[C%]" do
    lines[#lines] = nil
  end
  if #lines == 0 then
    return ""
  end
  return "stack traceback:\n" .. table.concat(lines, "\n")
end

---Like pcall, for a caller that cleans up and then raises the error again. `failure.traceback` then
---still gives the place where the error was first raised.
---@param body function
---@param ... any
---@return boolean ok
---@return any ...
function failure.pass(body, ...)
  last_caught = nil
  return xpcall(body, function(value)
    last_caught = { value = value, traceback = failure.traceback(value) }
    return value
  end, ...)
end

---Converts any error value to text.
---@param value any
---@return string
function failure.text(value)
  local has_tostring = (debug.getmetatable(value) or {}).__tostring
  if type(value) == "table" and not has_tostring then
    if type(value.message) == "string" then
      return value.message
    end
    local ok, encoded = pcall(json.encode, value)
    return ok and encoded or "(a table)"
  end
  local ok, text = pcall(tostring, value)
  if ok and type(text) == "string" then
    return text
  end
  return "(an error that cannot be shown)"
end

return failure
