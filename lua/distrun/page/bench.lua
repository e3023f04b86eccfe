-- The part of a page that shows the runs of one benchmark, the latest over the earlier ones.
local baseline = require "distrun.bench.baseline"
local bench_table = require "distrun.bench.table"
local cases = require "distrun.bench.cases"
local html = require "distrun.page.html"
local lists = require "distrun.util.lists"
local plot = require "distrun.bench.plot"

local bench_page = {}

---@class distrun.BenchFile
---@field path string
---@field report distrun.BenchReport

local SYSTEM_DEFAULTS = { world_size = 0, backend = "", device_name = "", distrun = "", hosts = {} }
local ROW_DEFAULTS = { busbw = 0, algbw = 0, wrong = 0 }

---@param fields table
---@param defaults table
local function fill_in(fields, defaults)
  for name, value in next, defaults do
    fields[name] = fields[name] or value
  end
end

---Whether two reports have a kind of row in common, on one backend.
---@param a distrun.BenchReport
---@param b distrun.BenchReport
---@return boolean
local function is_same_benchmark(a, b)
  local ours = lists.union { lists.map(a.rows, baseline.name_series) }
  local theirs = lists.union { lists.map(b.rows, baseline.name_series) }
  return a.system.backend == b.system.backend and #lists.union { ours, theirs } < #ours + #theirs
end

---@param files distrun.BenchFile[]
---@return distrun.BenchFile[][] groups each with its latest run first
function bench_page.group(files)
  local groups = {}
  for _, each in ipairs(files) do
    fill_in(each.report.system, SYSTEM_DEFAULTS)
    for _, row in ipairs(each.report.rows) do
      fill_in(row, ROW_DEFAULTS)
    end
    local group = lists.filter(groups, function(candidate)
      return is_same_benchmark(candidate[1].report, each.report)
    end)[1]
    if not group then
      group = {}
      table.insert(groups, group)
    end
    local later = lists.filter(group, function(other)
      return (other.report.system.date or "") > (each.report.system.date or "")
    end)
    table.insert(group, #later + 1, each)
  end
  return groups
end

---@param rows distrun.BenchRow[]
---@param earlier? distrun.EarlierRun
---@return distrun.Markup
local function tabulate(rows, earlier)
  local times = {}
  for _, row in ipairs(earlier and earlier.rows or {}) do
    times[cases.name(row)] = row.time_us
  end
  local headings = {
    "Case",
    ">Time (µs)",
    ">Bus bandwidth (GB/s)",
    ">Wrong",
    earlier and ">Time against " .. earlier.label,
  }
  return html.details(
    "All rows",
    html.table(
      headings,
      lists.map(rows, function(row)
        local old = times[cases.name(row)]
        local change = old and ("%+.0f%%"):format((row.time_us / old - 1) * 100)
        return {
          cases.name(row),
          ("%.2f"):format(row.time_us),
          ("%.3f"):format(row.busbw),
          row.wrong,
          change and row.is_regression and html.badge(false, change) or change,
        }
      end)
    )
  )
end

---@param report distrun.BenchReport
---@param path string
---@return distrun.PageFinding[]
local function list_findings(report, path)
  local findings = {}
  local function add(where, test, message)
    table.insert(findings, { where = where, detail = path, test = test, message = message })
  end
  for _, row in ipairs(report.rows) do
    if row.wrong > 0 then
      add(cases.name(row), "wrong data", ("%d elements were wrong"):format(row.wrong))
    elseif row.is_regression and row.baseline_us then
      local text = "%.0f%% slower than the baseline: %.2f µs against %.2f"
      add(
        cases.name(row),
        "baseline",
        text:format((row.time_us / row.baseline_us - 1) * 100, row.time_us, row.baseline_us)
      )
    elseif report.min_busbw and row.busbw < report.min_busbw and row.bytes > 0 then
      add(cases.name(row), "bandwidth", ("%.3f GB/s, below %g"):format(row.busbw, report.min_busbw))
    end
  end
  if report.complete == false then
    add("benchmark", "cut short", ("it ended after %d rows"):format(#report.rows))
  end
  return findings
end

---@param files distrun.BenchFile[] from `group`
---@return distrun.PagePart
function bench_page.describe(files)
  local report, earlier = files[1].report, {}
  for i = 2, #files do
    local date = html.format_date(files[i].report.system.date)
    earlier[i - 1] =
      { label = files[i].path .. (date and ", " .. date or ""), rows = files[i].report.rows }
  end
  local has_baseline_file = lists.filter(files, function(each)
    return report.baseline and each ~= files[1] and each.report.system.date == report.baseline.date
  end)[1]
  earlier =
    lists.union { { not has_baseline_file and baseline.as_series(report.rows) or nil }, earlier }
  local peak, findings = 0, list_findings(report, files[1].path)
  for _, row in ipairs(report.rows) do
    peak = math.max(peak, row.busbw)
  end
  local ops = lists.union { lists.pluck(report.rows, "op") }
  return {
    title = "Benchmark" .. (#ops == 1 and ": " .. ops[1] or ""),
    paths = lists.pluck(files, "path"),
    date = report.system.date,
    is_ok = not findings[1],
    summary = ("up to %.2f GB/s on %s"):format(peak, bench_table.describe_system(report.system)),
    findings = findings,
    content = {
      report.rows[1] and html.figure(plot(report.system, report.rows, earlier)),
      lists.map(report.baseline and report.baseline.warnings or {}, function(warning)
        return html.tag("p.muted", "The baseline differs: ", warning)
      end),
      tabulate(report.rows, earlier[1]),
    },
  }
end

return bench_page
