-- Where a rank is, as the supervisor tells it, and the rows in which reports, notices and
-- `distrun status` show that.
local lazy = require "distrun.util.lazy"
local ranks = require "distrun.util.ranks"

local duration = lazy "distrun.util.duration"

local place = {}

---@class distrun.Place
---@field inside boolean it is in `call`, and not past it
---@field call? string its latest
---@field call_location? string
---@field activity? string the function, not the script's own, that the script is inside
---@field script_location? string
---@field traceback? string

---@class distrun.Sighting: distrun.Place
---@field rank integer
---@field host string
---@field pid? integer absent once it has ended
---@field state "running"|"asleep"|"waiting"|"stopped"|"finished"|"failed"
---@field waited number seconds, in its call
---@field awaited integer[]

---@class distrun.Row
---@field text string
---@field traceback? string
---@field process? string its host and pid, for a rank that deserves a look

---@param fields string[]
---@param first integer where the place starts
---@return distrun.Place
function place.read(fields, first)
  local read = { inside = fields[first] == "1" }
  for i, name in ipairs { "call", "call_location", "activity", "script_location", "traceback" } do
    read[name] = fields[first + i]:match ".+"
  end
  return read
end

---@param fields string[] of a `where` frame
---@return distrun.Sighting
function place.read_sighting(fields)
  local seen = place.read(fields, 6) --[[@as distrun.Sighting]]
  seen.rank = tonumber(fields[1]) --[[@as integer]]
  seen.pid = fields[2] ~= "0" and tonumber(fields[2]) or nil --[[@as integer?]]
  seen.state, seen.waited, seen.awaited, seen.host = fields[3], fields[4] / 1000, {}, fields[12]
  for rank in fields[5]:gmatch "%d+" do
    table.insert(seen.awaited, tonumber(rank))
  end
  return seen
end

---The nodes answer in any order.
---@param sightings distrun.Sighting[]
---@return distrun.Sighting[]
function place.sort(sightings)
  table.sort(sightings, function(a, b)
    return a.rank < b.rank
  end)
  return sightings
end

---The best line that is known.
---@param known distrun.Place
---@return string?
function place.location(known)
  return known.script_location or known.call_location
end

---Like "running in sleep()  job.lua:7" or "killed by SIGKILL after barrier()  job.lua:3".
---@param fate string
---@param known distrun.Place
---@return string
function place.describe(fate, known)
  local location = place.location(known)
  local at = location and "  " .. location or ""
  if known.script_location then
    return fate .. (known.activity and " in " .. known.activity .. "()" or "") .. at
  end
  return known.call and fate .. (known.inside and " in " or " after ") .. known.call .. at or fate
end

---@param seen distrun.Sighting
---@return distrun.Row
function place.row(seen)
  if seen.state == "waiting" then
    return { text = seen.call .. (seen.call_location and "  " .. seen.call_location or "") }
  elseif not seen.pid then
    return { text = seen.state }
  end
  local fate = seen.state == "stopped" and "stopped by a signal"
    or seen.activity and "blocked"
    or seen.state
  return { text = place.describe(fate, seen), traceback = seen.traceback }
end

---@param host string
---@param pid? integer
---@return string?
function place.process(host, pid)
  return pid and ("on %s, pid %d"):format(host, pid)
end

---@param text? string
---@param margin string
---@return string
function place.indent(text, margin)
  return text and text ~= "" and text:gsub("[^\n]+", margin .. "%0"):gsub("\n?$", "\n", 1) or ""
end

---A line for each set of ranks with equal rows, and its traceback below.
---@param rows table<integer, distrun.Row> by rank
---@return string
function place.format_rows(rows)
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
      .. place.indent(row.traceback, "    ")
  end
  return table.concat(lines)
end

---The ranks that hold the others up: those that are awaited, and do not wait themselves.
---@param sightings distrun.Sighting[]
---@return integer[]
function place.find_late(sightings)
  local is_awaited, late = {}, {}
  for _, seen in ipairs(sightings) do
    for _, rank in ipairs(seen.awaited) do
      is_awaited[rank] = true
    end
  end
  for _, seen in ipairs(sightings) do
    is_awaited[seen.rank] = is_awaited[seen.rank] and seen.state ~= "waiting"
      or seen.state == "stopped"
      or nil
  end
  for rank in pairs(is_awaited) do -- with those whose node has not answered
    late[#late + 1] = rank
  end
  return late
end

---The rows of a job that is running.
---@param sightings distrun.Sighting[]
---@return string
function place.format_sightings(sightings)
  local rows = {}
  for _, seen in ipairs(sightings) do
    rows[seen.rank] = place.row(seen)
    rows[seen.rank].process = seen.state ~= "waiting" and place.process(seen.host, seen.pid) or nil
  end
  return place.format_rows(rows)
end

---Like "ranks 0-2 have waited 30 s for rank 3"; nil if nobody waits or is stopped.
---@param sightings distrun.Sighting[]
---@return string?
function place.summarise_wait(sightings)
  local waiting, longest, late = {}, 0, place.find_late(sightings)
  for _, seen in ipairs(sightings) do
    waiting[#waiting + 1] = seen.state == "waiting" and seen.rank or nil
    longest = math.max(longest, seen.waited)
  end
  if #waiting == 0 then
    return late[1] and ranks.label(late) .. (#late == 1 and " is" or " are") .. " stopped"
  end
  return ("%s %s waited %s%s"):format(
    ranks.label(waiting),
    #waiting == 1 and "has" or "have",
    duration.format(longest < 10 and longest or math.floor(longest)),
    late[1] and " for " .. ranks.label(late) or ""
  )
end

return place
