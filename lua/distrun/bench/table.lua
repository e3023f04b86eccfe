-- Formats a benchmark's rows as a table or as CSV. The table has the columns of nccl-tests, and then
-- distrun's own.
local bench_table = {}

local COLUMNS = "%14s %12s %6s %6s %5s %11s %8s %8s %7s %10s %10s %8s"
-- stylua: ignore start
local COLUMN_NAMES =
  { "size", "count", "type", "redop", "root", "time", "algbw", "busbw", "#wrong", "p50", "p99", "slowest" }
local COLUMN_UNITS =
  { "(B)", "(elements)", "", "", "", "(us)", "(GB/s)", "(GB/s)", "", "(us)", "(us)", "(rank)" }
-- stylua: ignore end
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
  "used_library",
}
local NO_LIBRARY_NOTE = "# * This row did not use the backend's library. distrun itself runs barriers, and moves data\n"
  .. "#   that is small or stays on one node.\n"
local LEAST_FOR_P99 = 100 -- with fewer samples, the table shows no 99th percentile

---How a table is printed. Other programs' tables have the same three functions.
---@class distrun.TableFormat
---@field heading fun(system: distrun.BenchSystem): string
---@field row fun(row: distrun.BenchRow, previous: distrun.BenchRow?): string
---@field footer fun(rows: distrun.BenchRow[], mean_busbw: number): string

---@param system distrun.BenchSystem
---@return string
function bench_table.describe_system(system)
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
function bench_table.heading(system)
  return ("# distrun %s on %s: %s\n"):format(
    system.distrun,
    table.concat(system.hosts, ", "),
    bench_table.describe_system(system)
  )
end

---@param microseconds number
---@return string
local function show_time(microseconds)
  if microseconds < 10 then
    return ("%.3f"):format(microseconds)
  elseif microseconds < 1000 then
    return ("%.2f"):format(microseconds)
  end
  return ("%.0f"):format(microseconds)
end

---@param gbps number
---@return string
local function show_bandwidth(gbps)
  return (gbps > 0 and gbps < 0.1 and "%.5f" or "%.2f"):format(gbps)
end

---The comment lines above the rows of one collective.
---@param row distrun.BenchRow the first of those rows
---@return string
local function collective_heading(row)
  local title = row.op
  if row.in_place then
    title = title .. ", in place"
  end
  if row.rewrite then
    title = title .. ", input rewritten"
  end
  if row.split then
    title = title .. ", in groups by " .. row.split
  end
  local names = COLUMNS:format(unpack(COLUMN_NAMES))
  local units = COLUMNS:format(unpack(COLUMN_UNITS))
  if row.gate_us then
    names = names .. "     gate"
    units = units .. "     (us)"
  end
  return ("#\n# %s\n#%s\n#%s\n"):format(title, names:sub(2), units:sub(2))
end

---The line of a row. The first row of each collective also gets a heading.
---@param row distrun.BenchRow
---@param previous? distrun.BenchRow
---@return string
function bench_table.row(row, previous)
  local line = COLUMNS:format(
    ("%d"):format(row.bytes),
    ("%d"):format(row.count),
    row.dtype,
    row.redop,
    row.root,
    show_time(row.time_us),
    show_bandwidth(row.algbw),
    show_bandwidth(row.busbw),
    row.wrong,
    show_time(row.p50_us),
    row.samples >= LEAST_FOR_P99 and show_time(row.p99_us) or "-",
    row.slowest_rank
  )
  if row.gate_us then
    line = line .. (" %8.1f"):format(row.gate_us)
  end
  if row.used_library == false then
    line = line .. " *"
  end
  if not previous or previous.op ~= row.op then
    line = collective_heading(row) .. line
  end
  return line .. "\n"
end

---@param rows distrun.BenchRow[]
---@return integer wrong
---@return number busbw the mean
function bench_table.sum_up(rows)
  local wrong, busbw, counted = 0, 0, 0
  for _, row in ipairs(rows) do
    wrong, busbw = wrong + row.wrong, busbw + row.busbw
    counted = counted + (row.bytes > 0 and 1 or 0) -- a barrier has no bandwidth
  end
  return wrong, busbw / math.max(counted, 1)
end

---@param rows distrun.BenchRow[]
---@param mean? number the bus bandwidth, if it is not that of these rows
---@return string
function bench_table.footer(rows, mean)
  local wrong, busbw = bench_table.sum_up(rows)
  local note = ""
  for _, row in ipairs(rows) do
    note = row.used_library == false and NO_LIBRARY_NOTE or note
  end
  local footer = "#\n%s# Out of bounds values : %d %s\n# Avg bus bandwidth    : %.3f\n"
  return footer:format(note, wrong, wrong == 0 and "OK" or "FAILED", mean or busbw)
end

---No value can contain a comma or a quote, so nothing needs escaping.
---@param rows distrun.BenchRow[]
---@return string
function bench_table.csv(rows)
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

return bench_table
