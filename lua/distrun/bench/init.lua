-- The public module for benchmarks.
local cases = require "distrun.bench.cases"
local check = require "distrun.util.validate"
local measure = require "distrun.bench.measure"
local native = require "distrun.native"
local report = require "distrun.bench.report"

local bench = {}

local DEFAULT_WORKLOAD_SECONDS = 0.5

---The sizes from `least` up to `most`, each `factor` (2) times the one before.
---@param least distrun.Size
---@param most distrun.Size
---@param factor? number
---@return integer[]
function bench.sizes(least, most, factor)
  local sizes, refusal = cases.sweep(least, most, factor or 2)
  return sizes or check.fail("bench.sizes: %s", refusal) --[[@as integer[] ]]
end

---@param call string
---@param group any
---@return distrun.Group
local function check_group(call, group)
  if group ~= nil and not native.group_name(group) then
    check.fail("%s: group must be a group, not %s", call, check.describe(group))
  end
  return group or require("distrun").world()
end

---Measures collectives. Every member of the group calls it, and gets the report.
---@param options? distrun.BenchOptions
---@return distrun.BenchReport
function bench.run(options)
  local call = "bench.run"
  options = check.options(call, options, cases.OPTIONS)
  local group = check_group(call, options.group)
  local on_row, on_start = options.on_row or function(_) end, options.on_start or function(_) end
  check.type(call, "on_row", on_row, "function")
  local effort = measure.read_effort(call, options)
  local list, refusal = cases.list(options, group:size())
  if not list then
    check.fail("%s: %s", call, refusal)
  end
  local rows = {}
  for i, case in
    ipairs(list --[[@as distrun.BenchCase[] ]])
  do
    on_start(case)
    rows[i] = require "distrun.bench.collective"(case, group, effort)
    on_row(rows[i])
  end
  return report.new(report.describe_system(group), rows, group:rank() == 0)
end

---Times any function. Every member of the group calls it equally often, and gets the same figures.
---@param body function
---@param options? {group: distrun.Group?, warmup: integer?, iters: integer?, duration: distrun.Duration?}
---@return distrun.BenchStats
function bench.time(body, options)
  local call = "bench.time"
  check.type(call, "the workload", body, "function")
  options = check.options(call, options, { "group", "warmup", "iters", "duration" })
  local effort = measure.read_effort(call, options)
  effort.duration = effort.duration or DEFAULT_WORKLOAD_SECONDS
  return measure.run(check_group(call, options.group), effort, function(calls)
    return native.time_calls({ calls = calls, sampled = true, synchronizes = true }, body)
  end)
end

return bench
