-- The command lines and tables of OSU's osu_latency and osu_bw.
local bench_options = require "distrun.cli.bench_options"
local cases = require "distrun.bench.cases"
local detect = require "distrun.rendezvous.detect_launcher"
local lists = require "distrun.util.lists"
local parsers = require "distrun.plan.option_parsers"
local size = require "distrun.util.size"
local subcommand = require "distrun.cli.command_options"

local osu = {}

local LARGE_FROM, DEFAULT_MOST = 8193, 2 ^ 22
-- The case, and its timed calls and the calls before them, for small and for large messages.
local LENGTHS = {
  osu_latency = {
    op = "ping_pong",
    iters = 10000,
    warmup = 100,
    large_iters = 1000,
    large_warmup = 10,
  },
  osu_bw = { op = "stream", iters = 100, warmup = 10, large_iters = 20, large_warmup = 2 },
}

---@type distrun.OptionParser
local function size_range(text)
  local least, most = text:match "^([^:]*):([^:]*)$"
  least = size.parse(least and least:match ".+" or 1)
  most = size.parse((most or text):match ".+" or DEFAULT_MOST)
  return least and most and { math.max(least, 1), most }, "like 8:1024, or the largest size"
end

-- stylua: ignore
local OPTIONS = lists.union { {
  { "-m --message-size", "MIN:MAX", size_range, "The first and last size (1:4M)." },
  { "-i --iterations", "N", subcommand.whole_from(1), "Timed round trips or windows." },
  { "-x --warmup", "N", subcommand.whole_from(0), "Those before the timing." },
  { "-W --window-size", "N", subcommand.whole_from(1), "The messages in flight, in osu_bw (64)." },
  { "-d --accelerator", "TYPE", parsers.one_of("cuda", "rocm"), "Where the buffers D D lie." },
  { "-c --validation", nil, nil, "Add a column that says whether the data was right." },
  { "-T --type", "TYPE", parsers.one_of("mpi_char"), "Only mpi_char." },
}, bench_options.FOR_ALL_PROGRAMS }

local HELP = [[
Usage: distrun [--hosts A,B] bench %s [flags] [H H | D D]

Takes the flags of that OSU benchmark, and prints its table, for two ranks. H H puts both buffers on
the host, and D D on the devices. The long options of distrun --help apply too.
]]

---@param line distrun.CommandLine
---@param program string
---@return string? err
function osu.complete(line, program)
  local values, err = subcommand.parse(line, OPTIONS, HELP:format(program))
  if not values then
    line.has_helped = not err
    return err
  end
  local options, buffers = line.options, table.concat(values.arguments, " ", 2)
  if buffers ~= "" and buffers ~= "H H" and buffers ~= "D D" then
    return ("the buffers must be H H or D D, since both ranks have one device type, not '%s'"):format(
      buffers
    )
  end
  options.device = options.device or buffers == "D D" and (values.accelerator or "cuda") or "cpu"
  if
    not (
      options.nproc
      or options.nproc_per_node
      or options.launcher ~= "none" and detect.launcher()
    )
  then
    options.nproc = 2
  end
  return nil
end

---@param program string
---@param shows_validation? boolean
---@return distrun.TableFormat
local function make_format(program, shows_validation)
  local is_latency = program == "osu_latency"
  local function format_line(bytes, figure, validation)
    return ("%-10s%18s%s\n"):format(
      bytes,
      figure,
      shows_validation and ("%18s"):format(validation) or ""
    )
  end
  return {
    heading = function(system)
      local title = "# OSU MPI %s Test, by distrun %s on %s\n# Datatype: MPI_CHAR.\n"
      return title:format(is_latency and "Latency" or "Bandwidth", system.distrun, system.backend)
        .. format_line(
          "# Size",
          is_latency and "Avg Latency(us)" or "Bandwidth (MB/s)",
          "Validation"
        )
    end,
    row = function(row)
      local figure = ("%.2f"):format(is_latency and row.time_us or row.algbw * 1e3)
      return format_line(("%d"):format(row.bytes), figure, row.wrong == 0 and "Pass" or "Fail")
    end,
    footer = function()
      return ""
    end,
  }
end

---@param line distrun.CommandLine
---@param program string
---@return distrun.BenchRequest? request
---@return string? err
function osu.parse(line, program)
  local values, usual = assert(subcommand.parse(line, OPTIONS, "")), LENGTHS[program]
  local range = values.message_size or { 1, DEFAULT_MOST }
  local sizes, err = cases.sweep(range[1], range[2], 2)
  if not sizes then
    return nil, err
  end
  values.required_ranks = 2
  function values.make_format()
    return make_format(program, values.validation)
  end
  return bench_options.finish(values, {
    ops = usual.op,
    sizes = sizes,
    dtype = "u8",
    average = "first",
    window = values.window_size,
    iters = values.iterations or usual.iters,
    warmup = values.warmup or usual.warmup,
    large = {
      from = LARGE_FROM,
      iters = values.iterations or usual.large_iters,
      warmup = values.warmup or usual.large_warmup,
    },
  })
end

return osu
