-- Holding a benchmark's rows to those of an earlier report.
local cases = require "distrun.bench.cases"
local json = require "distrun.util.json"

local baseline = {}

baseline.VERSION = 1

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
---@return string? expected
function baseline.parse_tolerance(value)
  local percent = type(value) == "string" and tonumber(value:match "^(.-)%s*%%%s*$" or "")
  local fraction = percent and percent / 100 or tonumber(value)
  return fraction and fraction >= 0 and fraction or nil,
    "a fraction like 0.05, or a percentage like 5%"
end

---@param row any
---@return boolean
local function is_row(row)
  local kinds = {
    op = "string",
    dtype = "string",
    bytes = "number",
    time_us = "number",
    redop = "string?",
    root = "number?",
    busbw = "number?",
  }
  for field, kind in next, type(row) == "table" and kinds or {} do
    if type(row[field]) ~= kind:match "%a+" and not (row[field] == nil and kind:find "?$") then
      return false
    end
  end
  return type(row) == "table" and row.time_us > 0
end

---@param text string
---@return table? report
---@return string? problem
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

---Reads a baseline, and checks that it says something about these cases on this system.
---@param path string
---@param system {world_size: integer, backend: string}
---@param list distrun.BenchCase[]
---@param text? string the file's, if that is known
---@return table<string, distrun.BenchRow>? rows
---@return string? problem
function baseline.read(path, system, list, text)
  local file, problem = io.open(path, "rb")
  if file then
    local contents
    contents, problem = file:read "*a"
    text = text or contents
    file:close()
  end
  if not text then
    return nil, "cannot read the baseline " .. (file and path .. ": " or "") .. problem
  end
  local report, damage = decode(text)
  if not report then
    return nil, ("the baseline %s %s"):format(path, damage)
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

---@param rows distrun.BenchRow[]
---@param earlier table<string, distrun.BenchRow>
---@param tolerance number
---@return distrun.Regression[] regressions
---@return integer compared
function baseline.compare(rows, earlier, tolerance)
  local regressions, compared = {}, 0
  for _, row in ipairs(rows) do
    local old = earlier[key_of(row)]
    -- The two figures say the same, unless somebody has set one of them as a target.
    local slowdown = old
      and math.max(row.time_us / old.time_us, row.busbw > 0 and (old.busbw or 0) / row.busbw or 0)
    compared = compared + (old and 1 or 0)
    if old and slowdown > 1 + tolerance then
      local message = "%s is %.0f%% slower than the baseline: %.4g us against %.4g"
      regressions[#regressions + 1] = {
        op = row.op,
        bytes = row.bytes,
        dtype = row.dtype,
        time_us = row.time_us,
        baseline_us = row.time_us / slowdown,
        message = message:format(
          cases.name(row),
          (slowdown - 1) * 100,
          row.time_us,
          row.time_us / slowdown
        ),
      }
    end
  end
  return regressions, compared
end

return baseline
