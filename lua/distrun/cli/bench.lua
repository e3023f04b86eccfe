-- distrun bench: measures collectives on fresh ranks, shows the rows as they come, and judges them.
local baseline = require "distrun.bench.baseline"
local cases = require "distrun.bench.cases"
local codec = require "distrun.util.codec"
local format = require "distrun.bench.table"
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local subcommand = require "distrun.cli.subcommand"

local bench_options = lazy "distrun.cli.bench_options"
local bench_report = lazy "distrun.bench.report"
local file = lazy "distrun.util.file"
local report_text = lazy "distrun.report.text"
local restart = lazy "distrun.job.restart"

local WRONG_DATA, GATE_FAILED = 1, 3
local VERDICTS = {
  [0] = "the benchmark could not be saved",
  [WRONG_DATA] = "the benchmark got wrong data",
  [GATE_FAILED] = "the benchmark missed a gate",
}
local FORMS = { { "json", "json" }, { "csv", "csv" }, { "plot", "svg" } }

---Shows the rows of a running benchmark.
---@class distrun.BenchWatcher: distrun.Watcher
---@field system? distrun.BenchSystem
---@field rows distrun.BenchRow[]
---@field total integer
---@field out file*
local Watcher = {}
Watcher.__index = Watcher

local show_progress = subcommand.show_progress

---@param _ distrun.Job
---@param event distrun.Event
function Watcher:watch(_, event)
  if event.kind ~= "note" then
    return show_progress ""
  end
  local topic, value = event.fields[2], codec.decode(event.fields[3])
  show_progress(
    topic == "start" and ("%d of %d: %s "):format(#self.rows + 1, self.total, cases.name(value))
      or ""
  )
  if topic == "system" then
    self.system, self.rows = value, {}
    self.out:write(format.heading(value))
  elseif topic == "row" then
    self.out:write(format.row(value, self.rows[#self.rows]))
    table.insert(self.rows, value)
  end
  self.out:flush()
end

---One rank for each device or core, and each on a core of its own if there are enough.
---@param options distrun.JobOptions
---@return distrun.Plan? plan
---@return string? refusal
local function make_plan(options)
  local plans, program =
    require "distrun.plan", { arguments = { "distrun", "bench" }, title = "bench" }
  options.nproc = options.nproc or not options.nproc_per_node and "auto" or nil
  local plan, refusal = plans.make(options, program)
  if
    plan
    and not options.bind
    and plan.device == "cpu"
    and not plan.cluster
    and #plan.ranks <= plan.cores
  then
    options.bind = "core"
    local bound = plans.make(options, program)
    return bound and #bound.ranks * #bound.ranks[1].cpus <= #native.allowed_cpus() and bound or plan
  end
  return plan, refusal
end

---@param rows distrun.BenchRow[]
---@param request distrun.BenchRequest
---@param earlier? table<string, distrun.BenchRow>
---@return integer status
local function judge(rows, request, earlier)
  local status = 0
  local function flag(own_status, message)
    io.stderr:write("distrun: ", message, "\n")
    status = status == WRONG_DATA and status or own_status
  end
  for _, row in ipairs(rows) do
    if row.wrong > 0 then
      flag(
        WRONG_DATA,
        ("%s gave %d wrong element%s"):format(
          cases.name(row),
          row.wrong,
          row.wrong == 1 and "" or "s"
        )
      )
    end
    if row.bytes > 0 and row.busbw < (request.min_busbw or 0) then
      flag(
        GATE_FAILED,
        ("%s has a busbw of %.4g GB/s, below %g"):format(
          cases.name(row),
          row.busbw,
          request.min_busbw
        )
      )
    end
  end
  if earlier then
    local regressions, compared = baseline.compare(rows, earlier, request.tolerance)
    for _, regression in ipairs(regressions) do
      flag(GATE_FAILED, regression.message)
    end
    if compared < #rows then
      io.stderr:write(
        ("distrun: warning: the baseline has only %d of the %d rows\n"):format(compared, #rows)
      )
    end
  end
  return status
end

---@param watcher distrun.BenchWatcher
---@param request distrun.BenchRequest
---@return boolean saved
local function save(watcher, request)
  local report, saved = bench_report.new(assert(watcher.system), watcher.rows, true), true
  report.complete = #watcher.rows == watcher.total
  watcher.out:write(format.footer(watcher.rows))
  if not report.complete then
    watcher.out:write(("# Cut short after %d of %d rows\n"):format(#watcher.rows, watcher.total))
  end
  watcher.out:flush()
  for _, form in ipairs(FORMS) do
    local path = request[form[1]]
    local problem = path and file.write(path, report:render(form[2]))
    if problem then
      saved = false
      io.stderr:write("distrun: ", problem, "\n")
    end
  end
  return saved
end

---All that can be wrong with the request, before any time is spent on it.
---@param request distrun.BenchRequest
---@param plan distrun.Plan
---@return distrun.BenchCase[]? list
---@return table<string, distrun.BenchRow>|string? earlier_or_refusal
local function prepare(request, plan)
  local list, refusal = cases.list(request.options, #plan.ranks)
  if list and request.min_busbw and #list == 1 and list[1].bytes == 0 then
    refusal = "--min-busbw would check nothing, since a barrier has no bandwidth"
  end
  for _, form in ipairs(FORMS) do
    refusal = refusal or request[form[1]] and file.check(request[form[1]])
  end
  if refusal or not request.baseline then
    return not refusal and list or nil, refusal
  end
  local earlier, problem = baseline.read(
    request.baseline,
    { world_size = #plan.ranks, backend = plan.backend },
    assert(list)
  )
  return earlier and list, earlier or problem
end

---@param line distrun.CommandLine
---@return integer? status
---@return string? refusal
return function(line)
  local request, refusal = bench_options(line)
  if not request then
    return not refusal and 0 or nil, refusal
  end
  local plan, unplanned = make_plan(line.options)
  if not plan then
    return nil, unplanned
  end
  local list, earlier = prepare(request, plan)
  if not list then
    return nil, earlier --[[@as string]]
  end
  local takes_stdout = request.json == "/dev/stdout"
    or request.csv == "/dev/stdout"
    or request.plot == "/dev/stdout"
  local watcher = setmetatable(
    { rows = {}, total = #list, out = takes_stdout and io.stderr or io.stdout },
    Watcher
  )
  local function conclude(outcome)
    local saved = not watcher.rows[1] or save(watcher, request)
    local status = outcome.ok and judge(watcher.rows, request, earlier --[[@as table]]) or 0
    if outcome.ok and (status ~= 0 or not saved) then
      outcome:overrule(status ~= 0 and status or 1, VERDICTS[status])
    end
  end
  local call = { "distrun.bench.rank", "run", request.options }
  local outcome, problem = restart.run(plan, { call = call }, watcher, conclude)
  if not outcome then
    return nil, problem
  elseif
    not outcome.ok
    and not outcome.is_overruled
    and outcome.stopped_by ~= native.signals.INT
  then
    io.stderr:write(report_text.format(outcome))
  end
  return outcome.exit_code
end
