-- A benchmark's rows as text: nccl-tests' columns and ours, and CSV.
local format = {}

local COLUMNS = "%14s %12s %6s %6s %5s %11s %8s %8s %7s %10s %10s %8s"
local CSV_FIELDS = {
  "op",
  "bytes",
  "count",
  "dtype",
  "time_us",
  "p50_us",
  "p99_us",
  "algbw",
  "busbw",
  "wrong",
  "slowest_rank",
  "redop",
  "root",
  "in_place",
  "rewrite",
  "iters",
  "samples",
  "gate_us",
}
local LEAST_FOR_P99 = 100

---@param system distrun.BenchSystem
---@return string
function format.describe_system(system)
  return ("%d rank%s, %s %s, %s"):format(
    system.world_size,
    system.world_size == 1 and "" or "s",
    system.backend,
    system.backend_version or "",
    system.device_name
  )
end

---@param system distrun.BenchSystem
---@return string
function format.heading(system)
  return ("# distrun %s on %s: %s\n"):format(
    system.distrun,
    table.concat(system.hosts, ", "),
    format.describe_system(system)
  )
end

---@param microseconds number
---@return string
local function show_time(microseconds)
  return (microseconds < 10 and "%.3f" or microseconds < 1000 and "%.2f" or "%.0f"):format(
    microseconds
  )
end

---A row's line, after a heading if it is the first of its collective.
---@param row distrun.BenchRow
---@param previous? distrun.BenchRow
---@return string
function format.row(row, previous)
  local text = ""
  if not previous or previous.op ~= row.op then
    local mode = (row.in_place and ", in place" or "")
      .. (row.rewrite and ", input rewritten" or "")
    local names = COLUMNS:format(
      "size",
      "count",
      "type",
      "redop",
      "root",
      "time",
      "algbw",
      "busbw",
      "#wrong",
      "p50",
      "p99",
      "slowest"
    )
    local units = COLUMNS:format(
      "(B)",
      "(elements)",
      "",
      "",
      "",
      "(us)",
      "(GB/s)",
      "(GB/s)",
      "",
      "(us)",
      "(us)",
      "(rank)"
    )
    local gate = row.gate_us and { "     gate", "     (us)" } or { "", "" }
    text = ("#\n# %s%s\n#%s%s\n#%s%s\n"):format(
      row.op,
      mode,
      names:sub(2),
      gate[1],
      units:sub(2),
      gate[2]
    )
  end
  return text
    .. COLUMNS:format(
      ("%d"):format(row.bytes),
      ("%d"):format(row.count),
      row.dtype,
      row.redop,
      row.root,
      show_time(row.time_us),
      ("%.2f"):format(row.algbw),
      ("%.2f"):format(row.busbw),
      row.wrong,
      show_time(row.p50_us),
      row.samples >= LEAST_FOR_P99 and show_time(row.p99_us) or "-",
      row.slowest_rank
    )
    .. (row.gate_us and (" %8.1f"):format(row.gate_us) or "")
    .. "\n"
end

---@param rows distrun.BenchRow[]
---@return string
function format.footer(rows)
  local wrong, busbw, counted = 0, 0, 0
  for _, row in ipairs(rows) do
    wrong, busbw, counted =
      wrong + row.wrong, busbw + row.busbw, counted + (row.bytes > 0 and 1 or 0)
  end
  local footer = "#\n# Out of bounds values : %d %s\n# Avg bus bandwidth    : %.3f\n"
  return footer:format(wrong, wrong == 0 and "OK" or "FAILED", busbw / math.max(counted, 1))
end

---No field can hold a comma or a quote.
---@param rows distrun.BenchRow[]
---@return string
function format.csv(rows)
  local lines = { table.concat(CSV_FIELDS, ",") }
  for i, row in ipairs(rows) do
    local fields = {}
    for j, name in ipairs(CSV_FIELDS) do
      fields[j] = row[name] == nil and "" or tostring(row[name])
    end
    lines[i + 1] = table.concat(fields, ",")
  end
  return table.concat(lines, "\n") .. "\n"
end

return format
