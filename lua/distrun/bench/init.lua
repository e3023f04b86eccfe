-- The public module for benchmarks.
local cases = require "distrun.bench.cases"
local lazy = require "distrun.util.lazy"
local measure = require "distrun.bench.measure"
local native = require "distrun.native"
local report = require "distrun.bench.report"
local validate = require "distrun.util.validate"

local collective = lazy "distrun.bench.collective"
local dist = lazy "distrun"

local bench = {}

local DEFAULT_WORKLOAD_SECONDS = 0.5

---The sizes from `least` up to `most`, each `factor` (2) times the one before.
---@param least distrun.Size
---@param most distrun.Size
---@param factor? number
---@return integer[]
function bench.sizes(least, most, factor)
  local sizes, refusal = cases.sweep(least, most, factor or 2)
  return sizes or validate.fail("bench.sizes: %s", refusal) --[[@as integer[] ]]
end

---@param call string
---@param group any
---@return distrun.Group
local function check_group(call, group)
  if group ~= nil and not native.group_name(group) then
    validate.fail("%s: group must be a group, not %s", call, validate.describe(group))
  end
  return group or dist.world()
end

---Measures collectives. Every member of the group calls it, and gets the report.
---@param options? distrun.BenchOptions
---@return distrun.BenchReport
function bench.run(options)
  local call = "bench.run"
  options = validate.options(call, options, cases.OPTIONS)
  local group = check_group(call, options.group)
  local on_row, on_start = options.on_row or function(_) end, options.on_start or function(_) end
  validate.type(call, "on_row", on_row, "function")
  local effort = measure.read_effort(call, options)
  local list, refusal = cases.list(options, group:size())
  if not list then
    validate.fail("%s: %s", call, refusal)
  end
  local rows = {}
  for i, case in
    ipairs(list --[[@as distrun.BenchCase[] ]])
  do
    on_start(case)
    rows[i] = collective(case, group, effort)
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
  validate.type(call, "the workload", body, "function")
  options = validate.options(call, options, { "group", "warmup", "iters", "duration" })
  local effort = measure.read_effort(call, options)
  effort.duration = effort.duration or DEFAULT_WORKLOAD_SECONDS
  return measure.run(check_group(call, options.group), effort, function(calls)
    return native.time_calls({ calls = calls, sampled = true, synchronizes = true }, body)
  end)
end

return bench
