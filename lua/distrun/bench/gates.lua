-- Judges the rows of `distrun bench`: wrong data, the least bandwidths, and the baseline.
local bench_table = require "distrun.bench.table"
local cases = require "distrun.bench.cases"
local lists = require "distrun.util.lists"
local native = require "distrun.native"

local gates = {}

local WRONG_DATA, GATE_FAILED = 1, 3

---@param report distrun.BenchReport which gets its `baseline`
---@param comparison distrun.Comparison
---@param tolerance number
---@return string[] messages
local function compare(report, comparison, tolerance)
  local regressions = comparison:list_regressions(report.rows, tolerance)
  report.baseline = {
    path = native.repair_utf8(comparison.path),
    date = comparison.date,
    by = comparison.by,
    tolerance = tolerance,
    compared = #lists.filter(report.rows, function(row)
      return row.baseline_us
    end),
    regressions = #regressions,
    warnings = comparison.warnings,
  }
  return lists.pluck(regressions, "message")
end

---@param report distrun.BenchReport
---@param request distrun.BenchRequest
---@param mean number the bus bandwidth over all cycles
---@param comparison? distrun.Comparison
---@return integer status
---@return string[] messages
function gates.judge(report, request, mean, comparison)
  local messages = {}
  report.min_busbw = request.min_busbw
  local wrong = bench_table.sum_up(report.rows)
  for _, row in ipairs(report.rows) do
    if row.wrong > 0 then
      local text = "%s gave %d wrong element%s"
      table.insert(messages, text:format(cases.name(row), row.wrong, row.wrong == 1 and "" or "s"))
    end
    if row.bytes > 0 and row.busbw < (request.min_busbw or 0) then
      local text = "%s has a busbw of %.4g GB/s, below %g"
      table.insert(messages, text:format(cases.name(row), row.busbw, request.min_busbw))
    end
  end
  local is_mean_low = mean < (request.least_mean_busbw or 0)
  if is_mean_low then
    table.insert(
      messages,
      ("the mean busbw of %.4g GB/s is below 90%% of NCCL_TESTS_MIN_BW"):format(mean)
    )
  end
  messages = lists.union { messages, comparison and compare(report, comparison, request.tolerance) }
  if wrong > 0 or is_mean_low then
    return request.failure_status or WRONG_DATA, messages
  end
  return messages[1] and GATE_FAILED or 0, messages
end

---The comment line that says what was compared.
---@param report distrun.BenchReport one that has a baseline
---@return string
function gates.describe_comparison(report)
  local record = assert(report.baseline)
  local repeated = lists.filter(report.rows, function(row)
    return row.repeats
  end)
  return ("# Baseline %s%s: %d rows compared by %s, %d measured again, %d slower by over %g%%\n"):format(
    record.path,
    record.date and " of " .. record.date or "",
    record.compared,
    record.by,
    #repeated,
    record.regressions,
    record.tolerance * 100
  )
end

return gates
