-- The screen of `distrun top`. The view folds ranks, and then hosts, until it fits the terminal.
local ranks = require "distrun.util.ranks"

local top_view = {}

---@class distrun.TopRow
---@field hosts string[]
---@field statuses distrun.RankStatus[]
---@field is_unusual? boolean

local ROW = "%-14s %-11s %-9s %8s %5s %8s  %s"
local UNUSUAL_STATES = { stopped = true, failed = true }

---@param count number
---@param units string[] each 1000 or 1024 times the one before
---@param step number
---@return string
local function abbreviate(count, units, step)
  local index = 1
  while count >= 1000 and units[index + 1] do
    count, index = count / step, index + 1
  end
  return ((count < 10 and count > 0) and "%.1f%s" or "%.0f%s"):format(count, units[index])
end

---@param status distrun.RankStatus
---@param is_late table<integer, true>
---@return string
local function state_of(status, is_late)
  if UNUSUAL_STATES[status.state] then
    return status.state
  end
  return status.straggler_percent and "straggler"
    or is_late[status.rank] and "awaited"
    or status.state
end

---The commonest value among some ranks.
---@param statuses distrun.RankStatus[]
---@param value_of fun(status: distrun.RankStatus): string
---@return string
local function find_commonest(statuses, value_of)
  local counts, commonest = {}, nil
  for _, status in ipairs(statuses) do
    local value = value_of(status)
    counts[value] = (counts[value] or 0) + 1
    commonest = counts[value] > (counts[commonest] or 0) and value or commonest
  end
  return commonest or ""
end

---A row has the mean call rate and CPU use of its ranks, and the memory of the largest.
---@param row distrun.TopRow
---@param rates table<integer, number>
---@param is_late table<integer, true>
---@return string
local function format_row(row, rates, is_late)
  local numbers, rate, cpu, memory = {}, 0, 0, 0
  for i, status in ipairs(row.statuses) do
    numbers[i], rate = status.rank, rate + (rates[status.rank] or 0)
    cpu, memory = cpu + (status.cpu_percent or 0), math.max(memory, status.rss or 0)
  end
  local count = #numbers
  local listed = ranks.format(numbers)
  return ROW:format(
    #row.hosts == 1 and row.hosts[1]:match("^[^.]*"):sub(-14) or #row.hosts .. " hosts",
    #listed <= 11 and listed or count .. " ranks",
    find_commonest(row.statuses, function(status)
      return state_of(status, is_late)
    end),
    abbreviate(rate / count, { "", "k", "M" }, 1000),
    ("%.0f%%"):format(cpu / count),
    abbreviate(memory, { " B", " KiB", " MiB", " GiB" }, 1024),
    find_commonest(row.statuses, function(status)
      return (status.call or "") .. (status.call_location and "  " .. status.call_location or "")
    end)
  )
end

---@param statuses distrun.RankStatus[]
---@param key_of fun(status: distrun.RankStatus): any
---@param is_unusual fun(status: distrun.RankStatus): any
---@return distrun.TopRow[]
local function group(statuses, key_of, is_unusual)
  local rows, row_of_key = {}, {}
  for _, status in ipairs(statuses) do
    local key = key_of(status)
    local row = row_of_key[key] or { hosts = {}, statuses = {}, is_unusual = is_unusual(status) }
    if not row_of_key[key] then
      rows[#rows + 1], row_of_key[key] = row, row
    end
    if not row.hosts[status.host] then
      row.hosts[#row.hosts + 1], row.hosts[status.host] = status.host, true
    end
    table.insert(row.statuses, status)
  end
  return rows
end

---The finest grouping that fits. Ranks that deserve a look keep rows of their own for as long as possible.
---@param statuses distrun.RankStatus[]
---@param is_late table<integer, true>
---@param room integer
---@return distrun.TopRow[]
local function choose_rows(statuses, is_late, room)
  local function is_unusual(status)
    return UNUSUAL_STATES[status.state] or status.straggler_percent or is_late[status.rank]
  end
  local rows
  for level = 1, 4 do
    rows = group(statuses, function(status)
      if level == 1 or is_unusual(status) and level < 4 then
        return status.rank
      end
      return level == 2 and status.host or state_of(status, is_late)
    end, is_unusual)
    if #rows <= room then
      break
    end
  end
  return rows
end

---@param heading string
---@param statuses distrun.RankStatus[] in the order of their ranks
---@param rates table<integer, number> calls per second, by rank
---@param late integer[] the ranks that hold others up
---@param size distrun.TerminalSize
---@return string[] lines none wider than the terminal, with its codes for bold text
function top_view.format(heading, statuses, rates, late, size)
  local is_late = {}
  for _, rank in ipairs(late) do
    is_late[rank] = true
  end
  local lines = {}
  local function add(text, style)
    -- A job's texts must not steer the terminal.
    text = text:gsub("[^ -~]", "?"):sub(1, size.columns)
    lines[#lines + 1] = #lines < size.rows and (style and style .. text .. "\27[m" or text) or nil
  end
  add(heading)
  add(
    ROW:format("HOST", "RANKS", "STATE", "CALLS/S", "CPU", "MEMORY", "LAST CALL")
      .. (" "):rep(size.columns),
    "\27[7m"
  )
  for _, row in ipairs(choose_rows(statuses, is_late, size.rows - #lines)) do
    add(format_row(row, rates, is_late), row.is_unusual and "\27[1m" or nil)
  end
  return lines
end

return top_view
