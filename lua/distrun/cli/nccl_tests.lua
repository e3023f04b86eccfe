-- The command lines of the programs of nccl-tests, such as all_reduce_perf.
local bench_options = require "distrun.cli.bench_options"
local cases = require "distrun.bench.cases"
local detect = require "distrun.rendezvous.detect_launcher"
local lists = require "distrun.util.lists"
local nccl_table = require "distrun.bench.nccl_table"
local size = require "distrun.util.size"
local subcommand = require "distrun.cli.command_options"

local nccl_tests = {}

local FAILED = 7 -- Their status for wrong data, or too little bandwidth.
local AVERAGES = { [0] = "first", "mean", "min", "max" }
local SHARE_OF_MIN_BW = 0.9
local whole_from = subcommand.whole_from

---A parser for a flag that distrun can honour only at its default.
---@param default integer
---@param reason string
---@return distrun.OptionParser
local function only(default, reason)
  return function(text)
    return tonumber(text) == default and default or nil, ("%d (%s)"):format(default, reason)
  end
end

---@type distrun.OptionParser
local function average(text)
  return AVERAGES[tonumber(text)], "0, 1, 2 or 3"
end

---@type distrun.OptionParser
local function reduction(text)
  return text ~= "mulsum" and text or nil, "a plain reduction (distrun has no premultiplied sum)"
end

---Their parser reads "all" as 0.
---@type distrun.OptionParser
local function root(text)
  return whole_from(0)(text == "all" and "0" or text)
end

-- stylua: ignore
local OPTIONS = lists.union { {
  { "-t --nthreads", "N", whole_from(1), "Multiplies the ranks, each of which is a process here (1)." },
  { "-g --ngpus", "N", whole_from(1), "The same (1)." },
  { "-b --minbytes", "SIZE", size.parse, "The first size (32M)." },
  { "-e --maxbytes", "SIZE", size.parse, "The last size (32M)." },
  { "-i --stepbytes", "SIZE", size.parse, "From one size to the next (1M)." },
  { "-f --stepfactor", "N", whole_from(1), "A factor in place of that step." },
  { "-n --iters", "N", whole_from(1), "Timed calls (20). The number of ranks goes before the name." },
  { "-w --warmup_iters", "N", whole_from(0), "Calls before those (1)." },
  { "-N --run_cycles", "N", whole_from(0), "Sweeps (1); 0 is for ever." },
  { "-c --check", "N", whole_from(0), "0 shows N/A for results that are right (1)." },
  { "-o --op", "OP", reduction, "sum, prod, min, max, avg or all (sum)." },
  { "-d --datatype", "TYPE", subcommand.text, "Like float or bfloat16, or all (float)." },
  { "-r --root", "RANK", root, "Of the collectives that have one (0)." },
  { "-a --average", "N", average, "The time of 0: rank 0, 1: the mean, 2: the fastest, 3: the slowest (1)." },
  { "-S --report_timestamps", "0|1", whole_from(0), "End each line with the time." },
  { "-T", "SECONDS", whole_from(0), "As distrun's --timeout." },
  { "-p --parallel_init", "0|1", whole_from(0), "Has no effect, since there are no threads." },
  { "-V --device_cta_count", "N", whole_from(0), "Has no effect without -D." },
  { "-K --per_iter_skip", "N", whole_from(0), "Has no effect without -I." },
  { "-m --agg_iters", "1", only(1, "distrun does not group calls") },
  { "-z --blocking", "0", only(0, "distrun bench shows what blocking costs, as gate_us") },
  { "-y --stream_null", "0", only(0, "distrun always uses a stream of its own") },
  { "-G --cudagraph", "0", only(0, "distrun has no CUDA graphs") },
  { "-C --report_cputime", "0", only(0, "distrun bench shows the host's time, as gate_us") },
  { "-R --local_register", "0", only(0, "distrun registers no buffers") },
  { "-x --cta_policy", "0", only(0, "set NCCL_CTA_POLICY instead") },
  { "-D --device_implementation", "0", only(0, "distrun does not use NCCL's device API") },
  { "-M --memory", "0", only(0, "distrun does not measure the library's memory") },
  { "-u --unalign", "0", only(0, "distrun's buffers are aligned") },
  { "-I --per_iter_timing", "0", only(0, "--json has percentiles of single calls") },
  { "-J --output_file", "FILE", function() return nil, "left out (--json writes distrun's own format)" end },
}, bench_options.FOR_ALL_PROGRAMS }

-- stylua: ignore
local DEFAULTS = {
  nthreads = 1, ngpus = 1, stepbytes = 2 ^ 20, stepfactor = 1, iters = 20, warmup_iters = 1, run_cycles = 1, check = 1,
  minbytes = 2 ^ 25, maxbytes = 2 ^ 25, op = "sum", datatype = "float", root = 0, average = "mean",
  report_timestamps = 0,
}

local HELP = [[
Usage: distrun [-n RANKS] bench %s [flags]

Takes the flags of that program of nccl-tests, and prints its table. It reads NCCL_TESTS_SPLIT,
NCCL_TESTS_SPLIT_MASK and NCCL_TESTS_MIN_BW. The long options of distrun --help apply too.
]]

---@return distrun.RankMask? mask
---@return string? err
local function read_split()
  local mask = os.getenv "NCCL_TESTS_SPLIT_MASK"
  local text = mask and "AND " .. mask:gsub("^0[xX]", ""):gsub("^", "0x")
    or os.getenv "NCCL_TESTS_SPLIT"
  if (text or "") == "" then
    return nil
  end
  local symbols = { ["&"] = "AND", ["|"] = "OR", ["%"] = "MOD", ["/"] = "DIV" }
  local operator, operand = assert(text):upper():match "^%s*([%u&|%%/]+)%s*(%d%w*)%s*$"
  operator = symbols[operator] or operator
  operand = operand and (tonumber(operand:match "^0B([01]+)$" or "", 2) or tonumber(operand))
  local is_division = operator == "MOD" or operator == "DIV"
  if not operand or not (is_division and operand > 0 or operator == "AND" or operator == "OR") then
    return nil,
      ("NCCL_TESTS_SPLIT must be like 'MOD 8' or 'AND 0x7', not '%s'"):format(mask or text)
  end
  return { operator = operator, operand = operand }
end

---There, each process has threads times GPUs ranks. Here each rank is a process.
---@param line distrun.CommandLine
---@param values table
---@return string? err
local function count_ranks(line, values)
  local options, factor = line.options, (values.nthreads or 1) * (values.ngpus or 1)
  local launcher = options.launcher ~= "none" and detect.launcher()
  local count = options.nproc and "nproc" or options.nproc_per_node and "nproc_per_node"
  if count and type(options[count]) == "number" then
    options[count] = options[count] * factor
  elseif count then
    return nil
  elseif factor > 1 and launcher and launcher.world_size > 1 and not detect.slurm_step() then
    return "under another launcher, -g and -t must be 1; start a process for each GPU"
  elseif factor > 1 then
    options.nproc_per_node = factor
  elseif not launcher and not options.hosts and (values.ngpus or line.is_named_bench) then
    options.nproc, options.standalone = 1, true
  end
  return nil
end

---Sets the job's options that the flags stand for. This comes before the job's launch mode is chosen.
---@param line distrun.CommandLine
---@param program string
---@return string? err
function nccl_tests.complete(line, program)
  local values, err = subcommand.parse(line, OPTIONS, HELP:format(program))
  if not values then
    line.has_helped = not err
    return err
  end
  line.options.timeout = values.T or line.options.timeout
  return count_ranks(line, values)
end

---@param line distrun.CommandLine
---@param program string
---@return distrun.BenchRequest? request
---@return string? err
function nccl_tests.parse(line, program)
  local values = assert(subcommand.parse(line, OPTIONS, ""))
  for name, default in next, DEFAULTS do
    values[name] = values[name] or default
  end
  local step = values.stepfactor == 1 and values.stepbytes or nil
  local least = math.max(values.minbytes, 1)
  local sizes, sizes_err = cases.sweep(least, values.maxbytes, values.stepfactor, step)
  local split, split_err = read_split()
  local min_bw = tonumber(os.getenv "NCCL_TESTS_MIN_BW" or "")
  values.least_mean_busbw, values.failure_status = min_bw and SHARE_OF_MIN_BW * min_bw, FAILED
  if values.arguments[2] then
    return nil, ("%s takes no arguments, but got '%s'"):format(program, values.arguments[2])
  elseif sizes_err or split_err then
    return nil, sizes_err or split_err
  end
  function values.make_format(colors)
    return nccl_table(program, values, colors)
  end
  return bench_options.finish(values, {
    ops = program:match "^(.*)_perf",
    sizes = sizes,
    dtype = values.datatype:gsub("^f8e", "f8_e"),
    op = values.op,
    root = values.root,
    iters = values.iters,
    warmup = values.warmup_iters,
    cycles = values.run_cycles,
    average = values.average,
    rotate = values.maxbytes,
    split = split,
    has_both_placements = true,
  })
end

return nccl_tests
