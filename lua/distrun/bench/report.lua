-- The report of a benchmark, with methods that print it, save it, plot it and compare it.
local backend = require "distrun.process.backend"
local baseline = require "distrun.bench.baseline"
local bench_table = require "distrun.bench.table"
local lazy = require "distrun.util.lazy"
local lists = require "distrun.util.lists"
local native = require "distrun.native"
local validate = require "distrun.util.validate"

local dist = lazy "distrun"
local file = lazy "distrun.util.file"
local json = lazy "distrun.util.json"
local plot = lazy "distrun.bench.plot"

local report = {}

report.DEFAULT_TOLERANCE = 0.05

---@class distrun.BenchRank
---@field host string
---@field node integer
---@field pid integer
---@field device string like "cuda:1"
---@field pci? string

---@class distrun.BenchSystem
---@field distrun string
---@field date string
---@field world_size integer the size of the group
---@field hosts string[]
---@field ranks distrun.BenchRank[]
---@field backend string
---@field backend_version? string
---@field device string the device type
---@field device_name string
---@field kernels string

---@class distrun.BenchReport
---@field version integer
---@field system distrun.BenchSystem
---@field rows distrun.BenchRow[]
---@field baseline? distrun.BaselineRecord
---@field min_busbw? number the gate that it was held to
---@field complete boolean false if the run was cut short
---@field private is_writer boolean only this rank prints and saves
---@field private saved table<string, string> on the other ranks, the JSON of each `save` by its path.
---`compare` uses that text, because the writer may not have written the file yet.
local Report = {}
Report.__index = Report

---Describes the system under test. Every member must call this function, and gets rank 0's description.
---@param group distrun.Group
---@return distrun.BenchSystem
function report.describe_system(group)
  local ranks = group:gather_object {
    host = native.repair_utf8(dist.hostname()),
    node = dist.node_rank(),
    pid = native.process_ids(),
    device = dist.device(),
    pci = dist.device_info().pci,
  }
  local system
  if ranks then
    system = {
      distrun = dist.version,
      date = os.date "!%Y-%m-%dT%H:%M:%SZ",
      world_size = group:size(),
      hosts = lists.union { lists.pluck(ranks, "host") },
      ranks = ranks,
      backend = dist.backend(),
      backend_version = native.probe_backend(
        backend.library_name(dist.backend(), dist.device_type())
      ).version,
      device = dist.device_type(),
      device_name = native.repair_utf8(dist.device_info().name),
      kernels = native.kernel_sets(),
    }
  end
  return group:broadcast_object(system)
end

---@param system distrun.BenchSystem
---@param rows distrun.BenchRow[]
---@param is_writer boolean
---@return distrun.BenchReport
function report.new(system, rows, is_writer)
  local fields = {
    version = baseline.VERSION,
    system = system,
    rows = rows,
    complete = true,
    is_writer = is_writer,
    saved = {},
  }
  return setmetatable(fields, Report)
end

---@param form "json"|"csv"|"svg"
---@return string
function Report:render(form)
  if form == "json" then
    local fields = {
      version = self.version,
      system = self.system,
      rows = self.rows,
      complete = self.complete,
      baseline = self.baseline,
      min_busbw = self.min_busbw,
    }
    return json.encode(fields, { indent = 2 }) .. "\n"
  elseif form == "csv" then
    return bench_table.csv(self.rows)
  end
  return plot(self.system, self.rows, { baseline.as_series(self.rows) })
end

---@param call string
---@param path string
---@param form "json"|"csv"|"svg"
function Report:write(call, path, form)
  validate.type(call, "the path", path, "string")
  if self.is_writer then
    local err = file.write(path, self:render(form))
    if err then
      validate.fail("%s: %s", call, err)
    end
  elseif form == "json" then
    self.saved[path] = self:render(form)
  else
    self.saved[path] = nil
  end
end

---Prints the table of rows, on the group's first rank.
function Report:print()
  local parts = { bench_table.heading(self.system) }
  for i, row in ipairs(self.rows) do
    parts[i + 1] = bench_table.row(row, self.rows[i - 1])
  end
  if self.is_writer then
    io.stdout:write(table.concat(parts), bench_table.footer(self.rows))
  end
end

---Saves the report as JSON, or as CSV if the path ends in .csv.
---@param path string
function Report:save(path)
  self:write("save", path, tostring(path):lower():find "%.csv$" and "csv" or "json")
end

---Saves a plot as SVG.
---@param path string
function Report:plot(path)
  self:write("plot", path, "svg")
end

---Finds the rows that are slower than in an earlier report.
---@param path string the JSON file of the earlier report
---@param options? {tolerance: number|string?}
---@return boolean ok
---@return distrun.Regression[] regressions
function Report:compare(path, options)
  validate.type("compare", "the path", path, "string")
  local given = validate.options("compare", options, { "tolerance" }).tolerance
  local tolerance, expected = baseline.parse_tolerance(given or report.DEFAULT_TOLERANCE)
  if not tolerance then
    validate.fail("compare: tolerance must be %s", expected)
  end
  local comparison, err = baseline.read(path, self.rows, self.system, self.saved[path])
  if not comparison then
    validate.fail("compare: %s", err)
  end
  local regressions = assert(comparison):list_regressions(self.rows, assert(tolerance))
  return #regressions == 0, regressions
end

return report
