-- Parses the options of `distrun bench`. An option that nccl-tests also has keeps its letter from
-- there. The exception is -n, which is distrun's number of ranks.
local baseline = require "distrun.bench.baseline"
local cases = require "distrun.bench.cases"
local duration = require "distrun.util.duration"
local lazy = require "distrun.util.lazy"
local lists = require "distrun.util.lists"
local parsers = require "distrun.plan.option_parsers"
local size = require "distrun.util.size"
local subcommand = require "distrun.cli.command_options"

local bench_report = lazy "distrun.bench.report"

---@class distrun.BenchRequest
---@field options distrun.BenchOptions
---@field json? string
---@field csv? string
---@field plot? string
---@field baseline? string
---@field tolerance number
---@field min_busbw? number
---@field least_mean_busbw? number
---@field failure_status? integer for wrong data, and for too low a mean
---@field required_ranks? integer
---@field make_format? fun(colors: integer[]): distrun.TableFormat by default the table is our own

local bench_options = {}

local path, whole_from = subcommand.path, subcommand.whole_from

local DEFAULT_MIN_BYTES = 8
local DEFAULT_MAX_BYTES = 64 * 2 ^ 20

---@type distrun.OptionParser
local function number(text)
  local value = tonumber(text)
  if value and value >= 0 then
    return value
  end
  return nil, "a number from 0"
end

---@type distrun.OptionParser
local function names(text)
  local list = {}
  for name in text:gmatch "[^,%s]+" do
    list[#list + 1] = name
  end
  return list
end

---Parses the path of an input file. "-" means standard input.
---@type distrun.OptionParser
local function input_path(text)
  return path(text == "-" and "/dev/stdin" or text)
end

---A plain number of 1 or more is refused. "5" more likely means 5% than six times as slow.
---@type distrun.OptionParser
local function tolerance(text)
  local expected = "a percentage like 5%, or a fraction below 1"
  if (tonumber(text) or 0) >= 1 then
    return nil, expected
  end
  return baseline.parse_tolerance(text), expected
end

-- stylua: ignore
bench_options.FOR_ALL_PROGRAMS = {
  { "--json", "FILE", path, "Save the report as JSON. A FILE of - is standard output." },
  { "--csv", "FILE", path, "Save the rows as CSV." },
  { "--plot", "FILE", path, "Draw bandwidth and latency as SVG." },
  { "--baseline", "FILE", input_path, "Exit with 3 if a row is slower than in this JSON report." },
  { "--tolerance", "X%", tolerance, "By how much it may be (5%)." },
  { "--min-busbw", "GBPS", number, "Exit with 3 if a row's busbw is lower." },
}

-- stylua: ignore
local OPTIONS = lists.union { {
  { "-b --minbytes", "SIZE", size.parse, "The first size (8)." },
  { "-e --maxbytes", "SIZE", size.parse, "The last size (64M)." },
  { "-f --stepfactor", "F", number, "From one size to the next (2)." },
  { "-i --stepbytes", "SIZE", size.parse, "Add this much in place of a factor." },
  { "-d --datatype --dtype", "TYPES", names, "Like f32,bf16, or all (f32)." },
  { "-o --op", "OPS", names, "sum, prod, min, max, avg or all (sum)." },
  { "-r --root", "RANK", whole_from(0), "Of the collectives that have one (0)." },
  { "--iters", "N", whole_from(1), "Timed calls for each row, in place of a duration." },
  { "--duration", "T", duration.parse, "Of a row's timed calls (20ms)." },
  { "-w --warmup-iters --warmup_iters", "N", whole_from(0), "Calls before those (5)." },
  { "--in-place", nil, nil, "The result replaces the input." },
  { "--rewrite", nil, nil, "Write the input again before each call, as a real program does." },
  { "--rotate", "SIZE", size.parse, "Move each call further on in buffers of this size, as nccl-tests does." },
  { "--split", "HOW", parsers.one_of("rail", "node"), "Run in all rails, or in all nodes, at once." },
  { "--cycles", "N", whole_from(0), "Repeat the sweep, and keep each row's slowest; 0 is for ever." },
}, bench_options.FOR_ALL_PROGRAMS }

local HELP = [[
Usage: distrun bench [OP...] [-n N] [options]

Measures collectives, by default all_reduce. An OP is all, or one of:
  %s
all leaves out the last four. Without -n there is a rank for each device or core. The options of
distrun --help apply too. For the flags and the table of nccl-tests or OSU, where -n or -i are the
iterations, give the program's name, as in: distrun -n 8 bench all_reduce_perf --help
]]

---@param values table the parsed options
---@return integer[]? sizes
---@return string? err
local function list_sizes(values)
  local least = values.minbytes or math.min(DEFAULT_MIN_BYTES, values.maxbytes or math.huge)
  local most = values.maxbytes or math.max(least, DEFAULT_MAX_BYTES)
  local step = values.stepbytes
  if values.stepfactor and values.stepfactor > 1 then -- as in nccl-tests, a factor wins over a step
    step = nil
  end
  return cases.sweep(least, most, values.stepfactor or 2, step)
end

---@param values table the parsed options, among them those for all programs
---@param options distrun.BenchOptions
---@return distrun.BenchRequest? request
---@return string? err
function bench_options.finish(values, options)
  if values.tolerance and not values.baseline then
    return nil, "--tolerance needs --baseline"
  end
  values.tolerance, values.options = values.tolerance or bench_report.DEFAULT_TOLERANCE, options
  return values
end

---After --help, this function returns neither a request nor an error.
---@param line distrun.CommandLine
---@return distrun.BenchRequest? request
---@return string? err
function bench_options.parse(line)
  local ops = table.concat(lists.union { cases.NAMES, cases.FURTHER_NAMES }, " ")
  local values, err = subcommand.parse(line, OPTIONS, HELP:format(ops))
  if not values then
    return nil, err
  end
  local sizes, sizes_err = list_sizes(values)
  if not sizes then
    return nil, sizes_err
  end
  return bench_options.finish(values, {
    ops = values.arguments[1] and names(table.concat(values.arguments, ",")),
    sizes = sizes,
    dtype = values.datatype,
    op = values.op,
    root = values.root,
    iters = values.iters,
    duration = values.duration,
    warmup = values.warmup_iters,
    in_place = values.in_place,
    rewrite = values.rewrite,
    rotate = values.rotate,
    split = values.split,
    cycles = values.cycles,
  })
end

return bench_options
