-- The public module `distrun.bench`, which measures collectives or any other workload.
local cases = require "distrun.bench.cases"
local lazy = require "distrun.util.lazy"
local measure = require "distrun.bench.measure"
local native = require "distrun.native"
local report = require "distrun.bench.report"
local validate = require "distrun.util.validate"

local dist = lazy "distrun"
local sweep = lazy "distrun.bench.sweep"

local bench = {}

local DEFAULT_WORKLOAD_SECONDS = 0.5

---The sizes from `least` up to `most`, each `factor` times the one before. The default factor is 2.
---@param least distrun.Size
---@param most distrun.Size
---@param factor? number
---@return integer[]
function bench.sizes(least, most, factor)
  local sizes, err = cases.sweep(least, most, factor or 2)
  if not sizes then
    validate.fail("bench.sizes: %s", err)
  end
  return sizes --[[@as integer[] ]]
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

---Measures collectives. Every member of the group must call this function, and gets the report.
---@param options? distrun.BenchOptions
---@return distrun.BenchReport
function bench.run(options)
  local call = "bench.run"
  options = validate.options(call, options, cases.OPTIONS)
  local group = check_group(call, options.group)
  validate.type(call, "on_row", options.on_row or print, "function")
  local rows = sweep.run(call, group, options)
  return report.new(report.describe_system(group), rows, group:rank() == 0)
end

---Times any function. Every member of the group runs `body` equally often, and gets the same figures.
---@param body function
---@param options? {group: distrun.Group?, warmup: integer?, iters: integer?, duration: distrun.Duration?}
---@return distrun.BenchStats
function bench.time(body, options)
  local call = "bench.time"
  validate.type(call, "the workload", body, "function")
  options = validate.options(call, options, { "group", "warmup", "iters", "duration" })
  local length = measure.read_run_length(call, options)
  length.duration = length.duration or DEFAULT_WORKLOAD_SECONDS
  return measure.run(check_group(call, options.group), length, function(calls)
    return native.time_calls({ calls = calls, sampled = true, synchronizes = true }, body)
  end)
end

return bench
