-- Reads the JSON report of a benchmark, and compares a run's rows with such a report, its baseline.
local cases = require "distrun.bench.cases"
local file = require "distrun.util.file"
local lists = require "distrun.util.lists"
local shape = require "distrun.util.shape"
local try_decode_json = require "distrun.util.try_decode_json"

local baseline = {}

baseline.VERSION = 1 -- of the JSON report's format

-- stylua: ignore
local ROW = {
  op = "string", dtype = "string", bytes = "number", time_us = "number", ["redop?"] = "string",
  ["root?"] = "number", ["busbw?"] = "number", ["algbw?"] = "number", ["wrong?"] = "number",
  ["split?"] = "string", ["baseline_us?"] = "number", ["baseline_busbw?"] = "number",
}
-- stylua: ignore
local HEADING = {
  ["system?"] = {
    ["world_size?"] = "number", ["backend?"] = "string", ["backend_version?"] = "string", ["date?"] = "string",
    ["device_name?"] = "string", ["distrun?"] = "string",
    ["hosts?"] = { "string" }, ["ranks?"] = { { node = "number" } },
  },
  ["min_busbw?"] = "number",
  ["baseline?"] = { path = "string", tolerance = "number", by = "string", ["warnings?"] = { "string" } },
}
-- With other numbers of ranks, sizes are rounded differently, but by less than this factor.
local SIZE_SLACK = 1.3

---A row that is slower than its baseline by more than the tolerance.
---@class distrun.Regression
---@field op string
---@field bytes integer
---@field dtype string
---@field time_us number
---@field baseline_us number
---@field message string

---What a report keeps of its comparison.
---@class distrun.BaselineRecord
---@field path string
---@field date? string
---@field by "time"|"busbw"
---@field tolerance number
---@field compared integer
---@field regressions integer
---@field warnings string[]

---@class distrun.Comparison
---@field path string
---@field date? string
---@field by "time"|"busbw"
---@field warnings string[]
---@field earlier table<integer, distrun.BenchRow> by the index of this run's case
local Comparison = {}
Comparison.__index = Comparison

---@param value any 0.05, or "5%"
---@return number? fraction
---@return string? expected describes a valid value, for an error message
function baseline.parse_tolerance(value)
  local percent = type(value) == "string" and tonumber(value:match "^(.-)%s*%%%s*$" or "")
  local fraction = percent and percent / 100 or tonumber(value)
  if fraction and fraction >= 0 then
    return fraction
  end
  return nil, "a fraction like 0.05, or a percentage like 5%"
end

---@param report any decoded JSON, which is changed
---@return string? err completes a sentence that starts with the file's name
function baseline.validate(report)
  if
    type(report) ~= "table"
    or type(report.rows) ~= "table"
    or type(report.version) ~= "number"
  then
    return "is not the JSON of a benchmark, with a version and rows"
  elseif report.version ~= baseline.VERSION then
    local text = "has format version %s, but this distrun reads version %d"
    return text:format(report.version, baseline.VERSION)
  end
  for i, row in ipairs(report.rows) do
    if shape.check(row, ROW) or row.time_us <= 0 then
      return ("is damaged: row %d lacks an op, a dtype, its bytes or a time above 0"):format(i)
    end
  end
  local err = shape.check(report, HEADING)
  report.system = report.system or {}
  return err and "is damaged: " .. err
end

---@param system distrun.BenchSystem
---@return integer? count nil if a file does not say
local function count_nodes(system)
  return system.ranks and #lists.union { lists.pluck(system.ranks, "node") }
    or system.hosts and #system.hosts
end

---A run that has lost or gained hosts can still be compared by its bus bandwidth, which is meant not to
---depend on the number of ranks.
---@param theirs distrun.BenchSystem
---@param ours distrun.BenchSystem
---@return string? err
function Comparison:compare_systems(theirs, ours)
  local size, nodes, own_nodes =
    theirs.world_size or ours.world_size, count_nodes(theirs), count_nodes(ours)
  local layouts = ("it had %d ranks on %s node(s), and this run has %d on %d"):format(
    size,
    nodes,
    ours.world_size,
    own_nodes
  )
  if theirs.backend and theirs.backend ~= ours.backend then
    return ("its backend is %s, and this run's is %s"):format(theirs.backend, ours.backend)
  elseif size ~= ours.world_size and (nodes or 1) > 1 and own_nodes > 1 then
    self.by = "busbw"
    table.insert(self.warnings, layouts .. ", so bus bandwidths are compared")
  elseif size ~= ours.world_size then
    return ("its world size is %s, and this run's is %s"):format(size, ours.world_size)
  elseif nodes and nodes ~= own_nodes then
    table.insert(self.warnings, layouts)
  end
  return nil
end

---@param case distrun.BenchCase
---@return string name without the size
local function name_series(case)
  return cases.name(setmetatable({ bytes = 0 }, { __index = case }))
end
baseline.name_series = name_series

---@param list distrun.BenchCase[]
---@param rows distrun.BenchRow[] the baseline's
function Comparison:match_rows(list, rows)
  local by_series = {}
  for _, row in ipairs(rows) do
    if self.by == "time" or (row.busbw or 0) > 0 then
      by_series[name_series(row)] = by_series[name_series(row)] or {}
      table.insert(by_series[name_series(row)], row)
    end
  end
  for i, case in ipairs(list) do
    local nearest = self.by == "time" and 0 or math.log(SIZE_SLACK)
    for _, row in ipairs(by_series[name_series(case)] or {}) do
      local distance = row.bytes == case.bytes and 0 or math.abs(math.log(row.bytes / case.bytes))
      if distance <= nearest then
        self.earlier[i], nearest = row, distance
      end
    end
  end
end

---Reads a baseline, which must have a row for at least one of the cases.
---@param path string
---@param list distrun.BenchCase[]
---@param system distrun.BenchSystem this run's world size, backend and ranks
---@param text? string the content of the file, if the caller has it already
---@return distrun.Comparison? comparison
---@return string? err
function baseline.read(path, list, system, text)
  local report, err
  if not text then
    text, err = file.read_text(path)
  end
  if not text then
    return nil, (assert(err):gsub("^cannot read", "%0 the baseline"))
  end
  report, err = try_decode_json(text)
  err = err or baseline.validate(report)
  if err then
    return nil, ("the baseline %s %s"):format(path, err)
  end
  local self = { path = path, date = report.system.date, by = "time", warnings = {}, earlier = {} }
  err = setmetatable(self, Comparison):compare_systems(report.system, system)
  if err then
    return nil, ("the baseline %s is unrelated: %s"):format(path, err)
  end
  self:match_rows(list, report.rows)
  local count = #lists.keys(self.earlier)
  if count == 0 then
    local example = list[1] and ", such as " .. cases.name(list[1]) or ""
    return nil,
      ("the baseline %s has no row that is comparable with this run's%s"):format(path, example)
  elseif count < #list then
    table.insert(self.warnings, ("it has only %d of the %d rows"):format(count, #list))
  end
  return self
end

---The time in which a case would equal its baseline. The baseline's time and its bus bandwidth normally
---give the same. They differ if a user has edited one of them into a target, and then the shorter counts.
---@param index integer
---@param bus_bytes number what the case's bus bandwidth is reckoned from
---@return number microseconds
function Comparison:equal_time(index, bus_bytes)
  local old = self.earlier[index]
  local by_busbw = (old.busbw or 0) > 0 and bus_bytes > 0 and bus_bytes / old.busbw / 1e3
    or math.huge
  return self.by == "time" and math.min(old.time_us, by_busbw) or by_busbw
end

---@param list distrun.BenchCase[]
---@param ranks integer of each group
---@param tolerance number
---@return table<integer, number> limits the longest time that passes, by the index of a case
function Comparison:list_limits(list, ranks, tolerance)
  local limits = {}
  for i in next, self.earlier do
    limits[i] = self:equal_time(i, cases.bus_bytes(list[i], ranks)) * (1 + tolerance)
  end
  return limits
end

---@param microseconds number
---@return string
local function show_time(microseconds)
  return (microseconds < 1000 and "%.4g us" or "%.0f us"):format(microseconds)
end

---Also records the comparison in each row.
---@param rows distrun.BenchRow[]
---@param tolerance number a fraction
---@return distrun.Regression[]
function Comparison:list_regressions(rows, tolerance)
  local regressions = {}
  for i, row in ipairs(rows) do
    local time = self.earlier[i] and self:equal_time(i, row.busbw * row.time_us * 1e3)
    row.baseline_us, row.baseline_busbw = time, time and row.busbw * row.time_us / time
    row.is_regression = time and row.time_us > time * (1 + tolerance)
    if row.is_regression then
      local figures = self.by == "time" and show_time(row.time_us) .. " against " .. show_time(time)
        or ("%.4g GB/s against %.4g"):format(row.busbw, row.baseline_busbw)
      local message = ("%s is %.0f%% slower than the baseline%s: %s"):format(
        cases.name(row),
        (row.time_us / time - 1) * 100,
        row.repeats and (" at the best of %d tries"):format(row.repeats + 1) or "",
        figures
      )
      table.insert(regressions, {
        op = row.op,
        bytes = row.bytes,
        dtype = row.dtype,
        time_us = row.time_us,
        baseline_us = time,
        message = message,
      })
    end
  end
  return regressions
end

---The baseline that rows have been compared with, for a plot.
---@param rows distrun.BenchRow[]
---@return distrun.EarlierRun? run nil if they have not
function baseline.as_series(rows)
  local earlier = lists.map(rows, function(row)
    local figures = { time_us = row.baseline_us, busbw = row.baseline_busbw or 0 }
    figures.algbw = row.baseline_us and row.bytes / row.baseline_us / 1e3
    return row.baseline_us and setmetatable(figures, { __index = row }) or nil
  end)
  return earlier[1] and { label = "baseline", rows = earlier }
end

return baseline
