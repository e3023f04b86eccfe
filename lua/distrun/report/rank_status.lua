-- Where a rank is, as its supervisor has found it, and the rows in which reports, notices and
-- `distrun status` show that.
local duration = require "distrun.util.duration"
local lazy = require "distrun.util.lazy"
local python_stack = require "distrun.report.python_stack"
local ranks = require "distrun.util.ranks"

local native_stack = lazy "distrun.report.native_stack"

local rank_status = {}

---The RANK_LOCATION_FIELDS of src/base/message_types.h.
---@class distrun.Location
---@field is_in_call? boolean the rank is inside `call`, and not past it
---@field call? string its last collective call
---@field call_location? string
---@field blocked_in? string a function of distrun or of C that the script has called
---@field script_location? string
---@field traceback? string
---@field has_python? boolean
---@field limitation? string why its calls are not logged

---A rank_status message.
---@class distrun.RankStatus: distrun.Location
---@field rank integer
---@field host string
---@field pid? integer absent once it has ended
---@field state "running"|"asleep"|"waiting"|"stopped"|"finished"|"failed"
---@field waited_ms integer in its call
---@field awaited integer[]
---@field group? string of the logged call that awaits those ranks
---@field call_number? integer
---@field straggler_percent? integer the share of the job's time that it costs, if it is a straggler
---@field calls integer
---@field cpu_percent? integer
---@field rss? integer in bytes
---@field last_output? string
---@field silent_ms? integer
---@field is_in_mpi? boolean `blocked_in` is a call of MPI
---@field missing_stack? string why its native stack could not be taken

---@class distrun.Row
---@field text string
---@field traceback? string
---@field process? string the rank's host and pid, if it deserves a look

---Gives a program's stack the form that a Lua rank's has.
---@param message distrun.Event a rank_status
---@return distrun.RankStatus
function rank_status.read(message)
  setmetatable(message, nil) -- It gets fields that no message has.
  if message.python_stack then
    local stack = python_stack.describe(message.python_stack)
    message.script_location, message.traceback = stack.location, stack.traceback
  end
  if message.native_stack then
    local stack = native_stack.describe(message.native_stack)
    message.is_in_mpi, message.missing_stack = stack.is_in_mpi, stack.note
    if not message.python_stack then
      message.script_location, message.traceback = stack.location, stack.traceback
    end
    if stack.is_in_mpi or not message.python_stack then
      message.blocked_in = stack.call
    end
  end
  return message --[[@as distrun.RankStatus]]
end

---Sorts by rank, since the nodes answer in any order.
---@param statuses distrun.RankStatus[]
---@return distrun.RankStatus[]
function rank_status.sort(statuses)
  table.sort(statuses, function(a, b)
    return a.rank < b.rank
  end)
  return statuses
end

---The best file and line that are known.
---@param location distrun.Location
---@return string?
function rank_status.location(location)
  return location.script_location or location.call_location
end

---Like "running in sleep()  job.lua:7" or "killed by SIGKILL after barrier()  job.lua:3".
---@param state string
---@param location distrun.Location
---@return string
function rank_status.describe(state, location)
  local line = rank_status.location(location)
  local at = line and "  " .. line or ""
  if location.script_location and location.blocked_in then
    return ("%s in %s()%s"):format(state, location.blocked_in, at)
  elseif location.script_location and location.has_python and location.call then
    return ("%s%s, after %s"):format(state, at, location.call)
  elseif location.script_location then
    return state .. at
  elseif location.call then
    return ("%s %s %s%s"):format(state, location.is_in_call and "in" or "after", location.call, at)
  end
  return state
end

---A Python rank that waits also shows its stack, less what the call and its line have said already.
---@param status distrun.RankStatus
---@return distrun.Row
local function describe_wait(status)
  local text = status.call or ""
  if status.group and status.group ~= "world" then
    text = text .. " in group " .. status.group
  end
  if status.call_location then
    text = text .. "  " .. status.call_location
  end
  if not status.has_python or not status.traceback then
    return { text = text }
  end
  local traceback = status.traceback:gsub("^torch/distributed/distributed_c10d.py[^\n]*\n", "")
  local is_repetition = traceback == tostring(status.call_location) .. ": in <module>"
  return { text = text, traceback = not is_repetition and traceback or nil }
end

---@param status distrun.RankStatus
---@return distrun.Row
function rank_status.row(status)
  if status.state == "waiting" then
    return describe_wait(status)
  elseif not status.pid then
    return { text = status.state }
  end
  local state = status.state ---@type string
  if state == "stopped" then
    state = "stopped by a signal"
  elseif status.blocked_in then
    state = "blocked"
  end
  local row = { text = rank_status.describe(state, status) }
  local outermost = (status.traceback or ""):match "^([^\n]*): in <module>$"
    or (status.traceback or ""):match "^([^\n]*): in main$"
  if not outermost or outermost ~= status.script_location then
    row.traceback = status.traceback
  end
  return row
end

---@param host string
---@param pid? integer
---@return string?
function rank_status.process(host, pid)
  return pid and ("on %s, pid %d"):format(host, pid)
end

---Puts a margin before each line, and ends the last line.
---@param text? string
---@param margin string
---@return string
function rank_status.indent(text, margin)
  if not text or text == "" then
    return ""
  end
  return (text:gsub("[^\n]+", margin .. "%0"):gsub("\n?$", "\n", 1))
end

---A line for each set of ranks with equal rows, with its traceback below it.
---@param rows table<integer, distrun.Row> by rank
---@return string
function rank_status.format_rows(rows)
  local keys, width, lines = {}, 0, {}
  for rank, row in next, rows do
    keys[rank] = row.text .. "\n" .. (row.traceback or "")
  end
  local folded = ranks.fold(keys)
  for _, fold in ipairs(folded) do
    width = math.max(width, math.min(#ranks.label(fold.ranks), 24))
  end
  for i, fold in ipairs(folded) do
    local row = rows[fold.ranks[1]]
    local process = #fold.ranks == 1 and row.process and "   " .. row.process or ""
    lines[i] = ("  %-" .. width .. "s  %s%s\n"):format(ranks.label(fold.ranks), row.text, process)
      .. rank_status.indent(row.traceback, "    ")
  end
  return table.concat(lines)
end

---The ranks that hold the others up: those that are stopped, and those that are awaited and do not
---wait themselves. An awaited rank whose node has not answered counts too.
---@param statuses distrun.RankStatus[]
---@return integer[]
function rank_status.find_late(statuses)
  local is_late, late = {}, {}
  for _, status in ipairs(statuses) do
    for _, rank in ipairs(status.awaited) do
      is_late[rank] = true
    end
  end
  for _, status in ipairs(statuses) do
    if status.state == "stopped" then
      is_late[status.rank] = true
    elseif status.state == "waiting" then
      is_late[status.rank] = nil
    end
  end
  for rank in pairs(is_late) do
    late[#late + 1] = rank
  end
  return late
end

---@param statuses distrun.RankStatus[]
---@return string notes
function rank_status.format_missing_stacks(statuses)
  local reasons, lines = {}, {}
  for _, status in ipairs(statuses) do
    reasons[status.rank] = status.missing_stack
  end
  for i, fold in ipairs(ranks.fold(reasons)) do
    lines[i] = ("  note: there is no stack of %s, since %s\n"):format(
      ranks.label(fold.ranks),
      fold.text
    )
  end
  return table.concat(lines)
end

---The rows of a job that is running.
---@param statuses distrun.RankStatus[]
---@return string
function rank_status.format(statuses)
  local rows = {}
  for _, status in ipairs(statuses) do
    rows[status.rank] = rank_status.row(status)
    if status.state ~= "waiting" then
      rows[status.rank].process = rank_status.process(status.host, status.pid)
    end
  end
  return rank_status.format_rows(rows) .. rank_status.format_missing_stacks(statuses)
end

---The ranks that are in a call of MPI, with their stacks as one text.
---@param statuses distrun.RankStatus[]
---@return integer[] ranks
---@return string stacks
function rank_status.find_in_mpi(statuses)
  local found, stacks = {}, {}
  for _, status in ipairs(statuses) do
    if status.is_in_mpi then
      found[#found + 1] = status.rank
      stacks[#found] = ("%d %s %s"):format(status.rank, status.blocked_in, status.traceback)
    end
  end
  return found, table.concat(stacks, "\n")
end

---Like "rank 2 is a straggler: ...".
---@param rank integer
---@param percent integer
---@return string
function rank_status.describe_straggler(rank, percent)
  local text = "rank %d is a straggler: the other ranks wait for it %d%% of the time"
  return text:format(rank, percent)
end

---Like "ranks 0-2 have waited 30 s for rank 3". It gives nil if no rank waits or is stopped.
---@param statuses distrun.RankStatus[]
---@return string?
function rank_status.summarise_wait(statuses)
  local waiting, longest, late = {}, 0, rank_status.find_late(statuses)
  for _, status in ipairs(statuses) do
    if status.state == "waiting" then
      waiting[#waiting + 1] = status.rank
      longest = math.max(longest, status.waited_ms / 1000)
    end
  end
  if #waiting > 0 then
    return ("%s %s waited %s%s"):format(
      ranks.label(waiting),
      #waiting == 1 and "has" or "have",
      duration.format(longest < 10 and longest or math.floor(longest)),
      #late > 0 and " for " .. ranks.label(late) or ""
    )
  elseif #late > 0 then
    return ("%s %s stopped"):format(ranks.label(late), #late == 1 and "is" or "are")
  end
  return nil
end

return rank_status
