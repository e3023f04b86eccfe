-- The options of `distrun bench`. Those that nccl-tests has keep its letters, but for -n.
local baseline = require "distrun.bench.baseline"
local cases = require "distrun.bench.cases"
local check = require "distrun.util.check"
local duration = require "distrun.util.duration"
local size = require "distrun.util.size"

---@class distrun.BenchRequest
---@field options distrun.BenchOptions
---@field json? string
---@field csv? string
---@field plot? string
---@field baseline? string
---@field tolerance number
---@field min_busbw? number

local DEFAULT_LEAST, DEFAULT_MOST = 8, 64 * 2 ^ 20

---@param least integer
---@return distrun.OptionParser
local function whole_from(least)
  return function(text)
    return check.to_whole(text, least, 2 ^ 40), "a whole number from " .. least
  end
end

---@type distrun.OptionParser
local function number(text)
  local value = tonumber(text)
  return value and value >= 0 and value or nil, "a number from 0"
end

---@type distrun.OptionParser
local function names(text)
  local list = {}
  for name in text:gmatch "[^,%s]+" do
    list[#list + 1] = name
  end
  return list
end

---@type distrun.OptionParser
local function path(text)
  return text == "-" and "/dev/stdout" or text:match ".+", "a file's name"
end

---@type distrun.OptionParser
local function source(text)
  return path(text == "-" and "/dev/stdin" or text)
end

---A bare 5 is more likely a forgotten % than a factor of six.
---@type distrun.OptionParser
local function tolerance(text)
  return (tonumber(text) or 0) < 1 and baseline.parse_tolerance(text) or nil,
    "a percentage like 5%, or a fraction below 1"
end

-- stylua: ignore
local OPTIONS = {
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
  { "--json", "FILE", path, "Save the report as JSON. A FILE of - is standard output." },
  { "--csv", "FILE", path, "Save the rows as CSV." },
  { "--plot", "FILE", path, "Draw bandwidth and latency as SVG." },
  { "--baseline", "FILE", source, "Exit with 3 if a row is slower than in this JSON report." },
  { "--tolerance", "X%", tolerance, "By how much it may be (5%)." },
  { "--min-busbw", "GBPS", number, "Exit with 3 if a row's busbw is lower." },
}

local HELP = [[
Usage: distrun bench [OP...] [-n N] [options]

Measures collectives, by default all_reduce. An OP is all, or one of:
  %s
Without -n there is a rank for each device or core. The options of distrun --help apply too.
]]

---@return string
local function help()
  local lines = { HELP:format(table.concat(cases.NAMES, " ")) }
  for i, option in ipairs(OPTIONS) do
    local flags = (option[1]:match "^%-%a %S+" or option[1]):gsub(" ", ", ")
    lines[i + 1] = ("   %-24s%s"):format(flags .. " " .. (option[2] or ""), option[4])
  end
  return table.concat(lines, "\n")
end

---@return table argparse's parser
local function build()
  local parser = require "argparse"("distrun bench"):add_help(false)
  parser:argument("ops"):args "*"
  for _, option in ipairs(OPTIONS) do
    parser[option[2] and "option" or "flag"](parser, option[1]):target(option[1])
  end
  parser:flag "-h --help"
  return parser
end

---@param given table argparse's
---@return table? values by each option's first long name
---@return string? refusal
local function read_values(given)
  local values = {}
  for _, option in ipairs(OPTIONS) do
    local value = given[option[1]]
    if value and option[3] then
      local expected
      value, expected = option[3](value)
      if not value then
        return nil,
          ("%s must be %s, not %s"):format(
            option[1]:match "%S+",
            expected,
            check.describe(given[option[1]])
          )
      end
    end
    values[option[1]:match("%-%-(%S+)"):gsub("%-", "_")] = value
  end
  return values
end

---@param line distrun.CommandLine
---@return distrun.BenchRequest? request neither, after --help
---@return string? refusal
return function(line)
  local parsed, given = build():pparse(line.rest)
  if not parsed then
    return nil, given:gsub("\n", "; "):gsub("; D", "; d") .. " (see distrun bench --help)"
  elseif given.help then
    print(help())
    return nil
  end
  local values, refusal = read_values(given)
  if not values or line.flags.eval or line.flags.dry_run then
    return nil, refusal or "bench takes neither --dry-run nor, before its name, -e"
  elseif values.tolerance and not values.baseline then
    return nil, "--tolerance needs --baseline"
  end
  local least = values.minbytes or math.min(DEFAULT_LEAST, values.maxbytes or math.huge)
  local step = (values.stepfactor or 1) <= 1 and values.stepbytes or nil -- as in nccl-tests, a factor wins
  local sizes, no_sizes = cases.sweep(
    least,
    values.maxbytes or math.max(least, DEFAULT_MOST),
    values.stepfactor or 2,
    step
  )
  values.tolerance = values.tolerance or require("distrun.bench.report").DEFAULT_TOLERANCE
  values.options = {
    ops = given.ops[1] and names(table.concat(given.ops, ",")),
    sizes = sizes,
    dtype = values.datatype,
    op = values.op,
    root = values.root,
    iters = values.iters,
    duration = values.duration,
    warmup = values.warmup_iters,
    in_place = values.in_place,
    rewrite = values.rewrite,
  }
  return sizes and values, no_sizes
end
