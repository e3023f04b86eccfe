-- distrun bench: measures collectives on fresh ranks, shows the rows as they come, and judges them.
local baseline = require "distrun.bench.baseline"
local bench_options = require "distrun.cli.bench_options"
local bench_programs = require "distrun.cli.bench_programs"
local bench_report = require "distrun.bench.report"
local bench_table = require "distrun.bench.table"
local cases = require "distrun.bench.cases"
local file = require "distrun.util.file"
local gates = require "distrun.bench.gates"
local lists = require "distrun.util.lists"
local native = require "distrun.native"
local owner_output = require "distrun.job.owner_output"
local run = require "distrun.cli.run"
local subcommand = require "distrun.cli.command_options"
local sweep = require "distrun.bench.sweep"

local FORMS = { { "json", "json" }, { "csv", "csv" }, { "plot", "svg" } }

---The owner's side of a running benchmark.
---@class distrun.Bench: distrun.Watcher
---@field request distrun.BenchRequest
---@field list distrun.BenchCase[]
---@field format distrun.TableFormat
---@field comparison? distrun.Comparison
---@field limits table<integer, number>
---@field system? distrun.BenchSystem
---@field rows distrun.BenchRow[] of the cycle that is running
---@field kept distrun.BenchRow[] of the cycles that have ended
---@field out file*
---@field mean_busbw number of all the rows that were printed
---@field counted integer those rows
local Bench = {}
Bench.__index = Bench

local show_progress = subcommand.show_progress

---@param rows distrun.BenchRow[]
function Bench:end_cycle(rows)
  for i, row in ipairs(rows) do
    self.kept[i] = sweep.keep_slowest(self.kept[i], row)
  end
  self.rows = {}
end

---@param _ distrun.Job
---@param event distrun.Event
function Bench:watch(_, event)
  if event.kind ~= "rank_event" then
    return show_progress ""
  end
  local topic, value = event.topic, event.value
  show_progress(
    topic == "start" and ("%d of %d: %s "):format(#self.rows + 1, #self.list, cases.name(value))
      or ""
  )
  if topic == "system" then
    self.system, self.rows, self.kept = value, {}, {}
    self.out:write(self.format.heading(value))
  elseif topic == "row" then
    self.out:write(self.format.row(value, self.rows[#self.rows]))
    table.insert(self.rows, value)
    if value.bytes > 0 then -- A barrier has no bandwidth.
      self.counted = self.counted + 1
      self.mean_busbw = self.mean_busbw + (value.busbw - self.mean_busbw) / self.counted
    end
  elseif topic == "cycle" then
    self:end_cycle(value)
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

---Prints the end of the table, and writes the files.
---@param report distrun.BenchReport
---@return string[] errors
function Bench:publish(report)
  self.out:write(self.format.footer(report.rows, self.mean_busbw))
  if not report.complete then
    self.out:write(("# Cut short after %d of %d rows\n"):format(#report.rows, #self.list))
  end
  if report.baseline then
    self.out:write(gates.describe_comparison(report))
  end
  self.out:flush()
  return lists.map(FORMS, function(form)
    local path = self.request[form[1]]
    return path and file.write(path, report:render(form[2]))
  end)
end

---@param outcome distrun.Outcome
function Bench:conclude(outcome)
  self:end_cycle(self.rows)
  if not self.kept[1] then
    return
  end
  local report = bench_report.new(assert(self.system), self.kept, true)
  report.complete = #self.kept == #self.list
  -- A run of endless cycles can end only by an interrupt.
  local has_all_rows = outcome.ok or report.complete and outcome.stopped_by == native.signals.INT
  local status, messages =
    gates.judge(report, self.request, self.mean_busbw, has_all_rows and self.comparison or nil)
  messages = lists.union { messages, self:publish(report) }
  for _, message in ipairs(messages) do
    io.stderr:write("distrun: ", message, "\n")
  end
  if outcome.ok and messages[1] then
    outcome:overrule(status ~= 0 and status or 1, table.concat(messages, "\n"))
  end
end

---@param plan distrun.Plan
---@param size integer of each group
---@return string? err
function Bench:read_baseline(plan, size)
  local ranks = lists.map(plan.ranks, function(rank)
    return { node = rank.node_rank }
  end)
  local system = { world_size = #plan.ranks, backend = plan.backend, ranks = ranks }
  local err
  self.comparison, err = baseline.read(self.request.baseline, self.list, system)
  if self.comparison then
    self.limits = self.comparison:list_limits(self.list, size, self.request.tolerance)
    for _, warning in ipairs(self.comparison.warnings) do
      io.stderr:write("distrun: warning: the baseline differs: ", warning, "\n")
    end
  end
  return err
end

---Checks all that can be wrong with the request, before any time is spent on it.
---@param plan distrun.Plan
---@return string? err
function Bench:prepare(plan)
  local request = self.request
  if #plan.ranks ~= (request.required_ranks or #plan.ranks) then
    return ("this benchmark needs exactly %d ranks, not %d"):format(
      request.required_ranks,
      #plan.ranks
    )
  end
  local colors, size = cases.split(request.options.split, lists.pluck(plan.ranks, "node_rank"))
  if not colors then
    return size --[[@as string]]
  end
  ---@cast size integer
  local list, err = cases.list(request.options, size)
  if list and request.min_busbw and #list == 1 and list[1].bytes == 0 then
    err = "--min-busbw would check nothing, since a barrier has no bandwidth"
  end
  for _, form in ipairs(FORMS) do
    local path = request[form[1]]
    err = err or path and file.check_writable(path)
    self.out = path == "/dev/stdout" and io.stderr or self.out
  end
  self.list = list or {}
  self.format = request.make_format and request.make_format(colors) or bench_table
  return err or request.baseline and self:read_baseline(plan, size)
end

---@param line distrun.CommandLine
---@return integer? status
---@return string? err
return function(line)
  local request, err = (bench_programs.find(line.rest[1]) or bench_options).parse(
    line,
    line.rest[1]
  )
  if not request then
    return not err and 0 or nil, err
  end
  local self =
    setmetatable({ request = request, rows = {}, kept = {}, limits = {}, out = io.stdout }, Bench)
  self.mean_busbw, self.counted = 0, 0
  local owner = run.new_owner(line, { arguments = { "distrun", "bench" }, title = "bench" })
  local plan, plan_err = make_plan(owner)
  err = plan_err or self:prepare(assert(plan))
  if err then
    return nil, err
  end
  local outcome, run_err = owner:run(assert(plan), {
    request = { call = { "distrun.bench.rank", "run", request.options, self.limits } },
    watcher = self,
    judge = function(outcome)
      self:conclude(outcome)
    end,
  })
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
