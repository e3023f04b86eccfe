-- distrun bench: measures collectives on fresh ranks, shows the rows as they come, and judges them.
local baseline = require "distrun.bench.baseline"
local cases = require "distrun.bench.cases"
local format = require "distrun.bench.table"
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local run = require "distrun.cli.run"
local subcommand = require "distrun.cli.command_options"

local bench_options = lazy "distrun.cli.bench_options"
local bench_report = lazy "distrun.bench.report"
local file = lazy "distrun.util.file"
local owner_output = lazy "distrun.job.owner_output"

local WRONG_DATA, GATE_FAILED = 1, 3
local FAILURE_MESSAGES = {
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
  if event.kind ~= "rank_event" then
    return show_progress ""
  end
  local topic, value = event.topic, event.value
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

---By default there is one rank for each device or core. On the CPUs of one node, each rank is bound
---to a core of its own if there are enough.
---@param owner distrun.Owner
---@return distrun.Plan? plan
---@return string? err
local function make_plan(owner)
  local options = owner.options
  if not options.nproc_per_node then
    options.nproc = options.nproc or "auto"
  end
  local plan, err = owner:plan()
  if
    not plan
    or options.bind
    or plan.device ~= "cpu"
    or owner.cluster
    or #plan.ranks > plan.cores
  then
    return plan, err
  end
  options.bind = "core"
  local bound = owner:plan()
  if bound and #bound.ranks * #bound.ranks[1].cpus <= #native.allowed_cpus() then
    return bound
  end
  return plan
end

---@param rows distrun.BenchRow[]
---@param request distrun.BenchRequest
---@param earlier? table<string, distrun.BenchRow>
---@return integer status
local function judge(rows, request, earlier)
  local status = 0
  local function flag(own_status, message)
    io.stderr:write("distrun: ", message, "\n")
    if status ~= WRONG_DATA then
      status = own_status
    end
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
    local err = path and file.write(path, report:render(form[2]))
    if err then
      saved = false
      io.stderr:write("distrun: ", err, "\n")
    end
  end
  return saved
end

---Checks all that can be wrong with the request, before any time is spent on it.
---@param request distrun.BenchRequest
---@param plan distrun.Plan
---@return distrun.BenchCase[]? list
---@return table<string, distrun.BenchRow>|string? earlier_or_err
local function prepare(request, plan)
  local list, err = cases.list(request.options, #plan.ranks)
  if list and request.min_busbw and #list == 1 and list[1].bytes == 0 then
    err = "--min-busbw would check nothing, since a barrier has no bandwidth"
  end
  for _, form in ipairs(FORMS) do
    err = err or request[form[1]] and file.check_writable(request[form[1]])
  end
  if err or not request.baseline then
    return not err and list or nil, err
  end
  local earlier, read_err = baseline.read(
    request.baseline,
    { world_size = #plan.ranks, backend = plan.backend },
    assert(list)
  )
  return earlier and list, earlier or read_err
end

---@param line distrun.CommandLine
---@return integer? status
---@return string? err
return function(line)
  local request, err = bench_options(line)
  if not request then
    return not err and 0 or nil, err
  end
  local owner = run.new_owner(line, { arguments = { "distrun", "bench" }, title = "bench" })
  local plan, plan_err = make_plan(owner)
  if not plan then
    return nil, plan_err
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
      outcome:overrule(status ~= 0 and status or 1, FAILURE_MESSAGES[status])
    end
  end
  local call = { "distrun.bench.rank", "run", request.options }
  local outcome, run_err =
    owner:run(plan, { request = { call = call }, watcher = watcher, judge = conclude })
  if not outcome then
    return nil, run_err
  elseif
    not outcome.ok
    and not outcome.is_overruled
    and outcome.stopped_by ~= native.signals.INT
  then
    owner_output.print_report(outcome)
  end
  return outcome.exit_code
end
