-- A benchmark's report, and the forms in which it is shown and saved.
local baseline = require "distrun.bench.baseline"
local format = require "distrun.bench.table"
local lazy = require "distrun.util.lazy"
local lists = require "distrun.util.lists"
local native = require "distrun.native"
local validate = require "distrun.util.validate"

local file = lazy "distrun.util.file"
local json = lazy "distrun.util.json"
local plot = lazy "distrun.bench.plot"

local report = {}

report.DEFAULT_TOLERANCE = 0.05

---@class distrun.BenchSystem
---@field distrun string
---@field date string
---@field world_size integer of the group
---@field hosts string[]
---@field backend string
---@field backend_version? string
---@field device string the type
---@field device_name string
---@field kernels string

---@class distrun.BenchReport
---@field version integer
---@field system distrun.BenchSystem
---@field rows distrun.BenchRow[]
---@field complete boolean false if the run was cut short
---@field private leads boolean this rank prints and saves
---@field private saved table<string, string> what rank 0 is writing, and may not have written yet
local Report = {}
Report.__index = Report

---A collective. Every member gets rank 0's description.
---@param group distrun.Group
---@return distrun.BenchSystem
function report.describe_system(group)
  local dist, hosts = require "distrun", {}
  for _, host in ipairs(group:all_gather_object(native.repair_utf8(dist.hostname()))) do
    hosts[#hosts + 1] = not lists.index_of(hosts, host) and host or nil
  end
  return group:broadcast_object(group:rank() == 0 and {
    distrun = dist.version,
    date = os.date "!%Y-%m-%dT%H:%M:%SZ",
    world_size = group:size(),
    hosts = hosts,
    backend = dist.backend(),
    backend_version = native.probe_backend(dist.backend()).version,
    device = dist.device_type(),
    device_name = native.repair_utf8(dist.device_info().name),
    kernels = native.kernel_sets(),
  })
end

---@param system distrun.BenchSystem
---@param rows distrun.BenchRow[]
---@param leads boolean
---@return distrun.BenchReport
function report.new(system, rows, leads)
  local fields = {
    version = baseline.VERSION,
    system = system,
    rows = rows,
    complete = true,
    leads = leads,
    saved = {},
  }
  return setmetatable(fields, Report)
end

---@param form "json"|"csv"|"svg"
---@return string
function Report:render(form)
  if form == "json" then
    local fields =
      { version = self.version, system = self.system, rows = self.rows, complete = self.complete }
    return json.encode(fields, { indent = 2 }) .. "\n"
  end
  return form == "csv" and format.csv(self.rows) or plot(self.system, self.rows)
end

---@param call string
---@param path string
---@param form "json"|"csv"|"svg"
function Report:write(call, path, form)
  validate.type(call, "the path", path, "string")
  self.saved[path] = not self.leads and form == "json" and self:render(form) or nil
  local problem = self.leads and file.write(path, self:render(form))
  if problem then
    validate.fail("%s: %s", call, problem)
  end
end

function Report:print()
  local parts = { format.heading(self.system) }
  for i, row in ipairs(self.rows) do
    parts[i + 1] = format.row(row, self.rows[i - 1])
  end
  if self.leads then
    io.stdout:write(table.concat(parts), format.footer(self.rows))
  end
end

---As JSON, or as CSV if the name ends in .csv.
---@param path string
function Report:save(path)
  self:write("save", path, tostring(path):lower():find "%.csv$" and "csv" or "json")
end

---@param path string of an SVG file
function Report:plot(path)
  self:write("plot", path, "svg")
end

---@param path string an earlier report's JSON
---@param options? {tolerance: number|string?}
---@return boolean ok
---@return distrun.Regression[] regressions
function Report:compare(path, options)
  validate.type("compare", "the path", path, "string")
  local given = validate.options("compare", options, { "tolerance" }).tolerance
  local tolerance, expected = baseline.parse_tolerance(given or report.DEFAULT_TOLERANCE)
  local earlier, problem = baseline.read(path, self.system, self.rows, self.saved[path])
  if not tolerance or not earlier then
    validate.fail("compare: %s", not tolerance and "tolerance must be " .. expected or problem)
  end
  local regressions = baseline.compare(self.rows, assert(earlier), assert(tolerance))
  return #regressions == 0, regressions
end

return report
