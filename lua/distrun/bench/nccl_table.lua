-- The table of nccl-tests, for the scripts that parse it. A line has two rows: out of place, and in place.
local bench_table = require "distrun.bench.table"

-- stylua: ignore
local TYPE_NAMES = {
  i8 = "int8", u8 = "uint8", i32 = "int32", u32 = "uint32", i64 = "int64", u64 = "uint64", f16 = "half",
  f32 = "float", f64 = "double", bf16 = "bfloat16", f8_e4m3 = "f8e4m3", f8_e5m2 = "f8e5m2",
}
local CASE_COLUMNS, TIME_COLUMNS = "%12s  %12s  %8s  %6s  %6s", "  %7s  %6s  %6s  %6s"
-- nccl-tests does not check these in place, where their result is undefined.
local UNCHECKED_IN_PLACE = { all_to_all = true, all_to_allv = true, sendrecv = true }

---Gives up decimals to stay within a column.
---@param value number
---@param width integer
---@return string
local function fit(value, width)
  local digits = #("%d"):format(value)
  return (digits > width and "%.1e" or "%." .. math.min(math.max(width - digits - 1, 0), 2) .. "f"):format(
    value
  )
end

---@param system distrun.BenchSystem
---@param colors integer[]
---@return string
local function list_devices(system, colors)
  local lines = {}
  for i, rank in ipairs(system.ranks) do
    local pci = (rank.pci or "0000:00:00"):lower():match "%x%x%x%x:%x+:%x+"
    local index = rank.device:match "%d+" or 0
    local line = "#  Rank %2d Group %2d Pid %6d on %10s device %2d [%s] %s\n"
    lines[i] = line:format(i - 1, colors[i], rank.pid, rank.host, index, pci, system.device_name)
  end
  return table.concat(lines)
end

---@param program string like all_reduce_perf
---@param values table its flags, with their defaults
---@param colors integer[] each rank's group
---@return distrun.TableFormat
return function(program, values, colors)
  local format, has_timestamps = {}, values.report_timestamps > 0

  function format.heading(system)
    local by_factor = values.stepfactor > 1
    local function title(...)
      return "#" .. CASE_COLUMNS:format(...):sub(2) .. TIME_COLUMNS:format(select(6, ...)):rep(2)
    end
    return table.concat {
      bench_table.heading(system),
      ("# Collective test starting: %s\n"):format(program),
      ("# nThread %d nGpus %d minBytes %d maxBytes %d "):format(
        values.nthreads,
        values.ngpus,
        values.minbytes,
        values.maxbytes
      ),
      ("step: %d(%s) "):format(
        by_factor and values.stepfactor or values.stepbytes,
        by_factor and "factor" or "bytes"
      ),
      ("warmup iters: %d iters: %d agg iters: 1 "):format(values.warmup_iters, values.iters),
      ("validation: %d graph: 0\n#\n# Using devices\n"):format(values.check),
      list_devices(system, colors),
      ("#\n#%74s%31s\n"):format("out-of-place", "in-place"),
      title("size", "count", "type", "redop", "root", "time", "algbw", "busbw", "#wrong"),
      has_timestamps and ("%21s\n"):format "timestamp" or "\n",
      title("(B)", "(elements)", "", "", "", "(us)", "(GB/s)", "(GB/s)", ""),
      "\n",
    }
  end

  ---@param row distrun.BenchRow
  ---@return string
  local function format_times(row)
    local is_unchecked = values.check == 0 or row.is_second_placement and UNCHECKED_IN_PLACE[row.op]
    local wrong = is_unchecked and row.wrong == 0 and "N/A" or row.wrong
    return TIME_COLUMNS:format(fit(row.time_us, 7), fit(row.algbw, 6), fit(row.busbw, 6), wrong)
  end

  function format.row(row, previous)
    if not row.is_second_placement then
      return ""
    end
    local bytes, count = ("%d"):format(row.bytes), ("%d"):format(row.count)
    local redop = row.op == "sendrecv" and "sum" or row.redop
    return CASE_COLUMNS:format(bytes, count, TYPE_NAMES[row.dtype] or row.dtype, redop, row.root)
      .. format_times(assert(previous))
      .. format_times(row)
      .. (has_timestamps and os.date "  %Y-%m-%d %H:%M:%S\n" or "\n")
  end

  function format.footer(rows, busbw)
    local wrong = bench_table.sum_up(rows)
    local least = values.least_mean_busbw
    local verdict = least and (busbw < least and "FAILED" or "OK") or ""
    return ("# Out of bounds values : %d %s\n"):format(wrong, wrong == 0 and "OK" or "FAILED")
      .. ("# Avg bus bandwidth    : %g %s\n#\n"):format(busbw, verdict)
      .. ("# Collective test concluded: %s\n"):format(program)
  end

  return format
end
