-- Compares a benchmark's rows with a baseline, which is the JSON report of an earlier run.
local cases = require "distrun.bench.cases"
local json = require "distrun.util.json"

local baseline = {}

baseline.VERSION = 1 -- of the JSON report's format

local REQUIRED_FIELDS = { op = "string", dtype = "string", bytes = "number", time_us = "number" }
local OPTIONAL_FIELDS = { redop = "string", root = "number", busbw = "number" }

---A row that is slower than its baseline by more than the tolerance.
---@class distrun.Regression
---@field op string
---@field bytes integer
---@field dtype string
---@field time_us number
---@field baseline_us number
---@field message string

---@param case distrun.BenchCase
---@return string
local function key_of(case)
  return cases.name(case) .. " " .. case.bytes
end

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

---@param row any
---@return boolean
local function is_row(row)
  if type(row) ~= "table" then
    return false
  end
  for field, kind in next, REQUIRED_FIELDS do
    if type(row[field]) ~= kind then
      return false
    end
  end
  for field, kind in next, OPTIONAL_FIELDS do
    if row[field] ~= nil and type(row[field]) ~= kind then
      return false
    end
  end
  return row.time_us > 0
end

---@param path string
---@return string? text
---@return string? err
local function read_file(path)
  local file, open_err = io.open(path, "rb")
  if not file then
    return nil, open_err
  end
  local text, err = file:read "*a"
  file:close()
  if not text then
    return nil, path .. ": " .. err
  end
  return text
end

---@param text string
---@return table? report
---@return string? err completes a sentence that starts with "the baseline PATH"
local function decode(text)
  local ok, report = pcall(json.decode, text)
  if not ok then
    return nil, "is not JSON: " .. tostring(report):gsub("^.-json%.decode: ", "")
  elseif
    type(report) ~= "table"
    or type(report.rows) ~= "table"
    or type(report.version) ~= "number"
  then
    return nil, "is not the JSON of a benchmark, with a version and rows"
  elseif report.version ~= baseline.VERSION then
    return nil,
      ("has format version %s, but this distrun reads version %d"):format(
        report.version,
        baseline.VERSION
      )
  end
  for i, row in ipairs(report.rows) do
    if not is_row(row) then
      return nil, ("is damaged: row %d lacks an op, a dtype, its bytes or a time above 0"):format(i)
    end
  end
  return report
end

---Reads a baseline. It must come from the same world size and backend, and must have a row for at
---least one of the cases.
---@param path string
---@param system {world_size: integer, backend: string}
---@param list distrun.BenchCase[]
---@param text? string the content of the file, if the caller has it already
---@return table<string, distrun.BenchRow>? rows for `baseline.compare`
---@return string? err
function baseline.read(path, system, list, text)
  if not text then
    local read_err
    text, read_err = read_file(path)
    if not text then
      return nil, "cannot read the baseline " .. read_err
    end
  end
  local report, err = decode(text)
  if not report then
    return nil, ("the baseline %s %s"):format(path, err)
  end
  for _, field in ipairs { "world_size", "backend" } do
    local theirs = type(report.system) == "table" and report.system[field]
    if theirs and theirs ~= system[field] then
      return nil,
        ("the baseline %s is unrelated: its %s is %s, and this run's is %s"):format(
          path,
          field:gsub("_", " "),
          tostring(theirs),
          system[field]
        )
    end
  end
  local rows = {}
  for _, row in ipairs(report.rows) do
    rows[key_of(row)] = row
  end
  for _, case in ipairs(list) do
    if rows[key_of(case)] then
      return rows
    end
  end
  local example = list[1] and ", such as " .. cases.name(list[1]) or ""
  return nil,
    ("the baseline %s has no row that is comparable with this run's%s"):format(path, example)
end

---How many times slower a row is than its baseline. The time and the bus bandwidth normally give the
---same ratio. They differ if a user has edited one of them into a target, and then the worse counts.
---@param row distrun.BenchRow
---@param old distrun.BenchRow
---@return number
local function slowdown_of(row, old)
  local slowdown = row.time_us / old.time_us
  if old.busbw and row.busbw > 0 then
    return math.max(slowdown, old.busbw / row.busbw)
  end
  return slowdown
end

---@param row distrun.BenchRow
---@param slowdown number
---@return distrun.Regression
local function make_regression(row, slowdown)
  local baseline_us = row.time_us / slowdown
  local message = "%s is %.0f%% slower than the baseline: %.4g us against %.4g"
  return {
    op = row.op,
    bytes = row.bytes,
    dtype = row.dtype,
    time_us = row.time_us,
    baseline_us = baseline_us,
    message = message:format(cases.name(row), (slowdown - 1) * 100, row.time_us, baseline_us),
  }
end

---@param rows distrun.BenchRow[]
---@param earlier table<string, distrun.BenchRow> from `baseline.read`
---@param tolerance number a fraction
---@return distrun.Regression[] regressions
---@return integer compared how many of the rows the baseline has
function baseline.compare(rows, earlier, tolerance)
  local regressions, compared = {}, 0
  for _, row in ipairs(rows) do
    local old = earlier[key_of(row)]
    if old then
      compared = compared + 1
      local slowdown = slowdown_of(row, old)
      if slowdown > 1 + tolerance then
        regressions[#regressions + 1] = make_regression(row, slowdown)
      end
    end
  end
  return regressions, compared
end

return baseline
