-- The one list of distrun's commands.
local lazy = require "distrun.util.lazy"

local backend = lazy "distrun.process.backend"
local bench = lazy "distrun.cli.bench"
local check = lazy "distrun.cli.check"
local each = lazy "distrun.cli.each"
local info = lazy "distrun.cli.info"
local ps = lazy "distrun.cli.ps"
local repl = lazy "distrun.cli.repl"
local report = lazy "distrun.cli.report"
local status = lazy "distrun.cli.status"
local test = lazy "distrun.cli.test"
local top = lazy "distrun.cli.top"

---Gives the exit status, or nil and what is wrong with how the command was called.
---@alias distrun.CommandFunction fun(line: distrun.CommandLine): integer?, string?

---@class distrun.Command
---@field name string
---@field usage string what follows "distrun" in the help
---@field summary string
---@field run? distrun.CommandFunction exec has none, since it runs a program as a script is run
---@field own_options? table<string, true> it parses options of its own; listed are those that a job has too
---@field rank_module? string the module that its ranks run; nil if the command runs no job of its own
---@field default_ranks? integer|"auto" for --dry-run
---@field sends_code? boolean its ranks run code that the owner sends them
---@field needs_terminal? boolean
---@field takes_program? boolean its first argument begins a command line of another program
---@field yields_to_script? boolean a file of its name runs as a script instead
---@field runs_in_place? fun(options: distrun.JobOptions): boolean it can use another launcher's processes as ranks

---A test needs fresh ranks after a failure, and a check must outlive a dead rank. So both start their
---own, unless the backend works only in the processes that its launcher has started.
---@param options distrun.JobOptions
---@return boolean
local function needs_launchers_processes(options)
  return backend.needs_mpi_launcher(options.backend)
end

---@type distrun.Command[]|table<string, distrun.Command>
local commands = {
  {
    name = "exec",
    usage = "[options] exec PROGRAM [args...]\n       distrun [options] train.py [args...]",
    summary = "any program as ranks, with torchrun's environment",
    takes_program = true,
  },
  {
    name = "test",
    usage = "[options] test [paths] [busted's options]",
    summary = "busted specs on ranks (see distrun test --help)",
    run = test,
    own_options = { ["--keep-going"] = true },
    rank_module = "distrun.test.world_rank",
    default_ranks = 1,
    sends_code = true,
    runs_in_place = needs_launchers_processes,
  },
  {
    name = "bench",
    usage = "[options] bench [OP...] [bench's options]",
    summary = "measures collectives (see distrun bench --help)",
    run = bench,
    own_options = {},
    rank_module = "distrun.bench.rank",
    default_ranks = "auto",
    runs_in_place = function()
      return true
    end,
  },
  {
    name = "check",
    usage = "[options] check [check's options]",
    summary = "finds bad hosts, devices and links (see distrun check --help)",
    run = check,
    own_options = {},
    rank_module = "distrun.check.rank",
    default_ranks = "auto",
    runs_in_place = needs_launchers_processes,
  },
  {
    name = "each",
    usage = "[options] each COMMAND...",
    summary = "runs a command once on each host, and folds equal output",
    run = each,
    rank_module = "distrun.rank.command",
    sends_code = true,
    takes_program = true,
    yields_to_script = true,
  },
  {
    name = "report",
    usage = "report FILE.json... -o PAGE.html",
    summary = "joins reports of jobs, benchmarks and checks into one page",
    run = report,
    own_options = {},
    yields_to_script = true,
  },
  {
    name = "repl",
    usage = "[options] repl",
    summary = "evaluates what you type on all ranks",
    run = repl,
    rank_module = "distrun.repl.rank",
    default_ranks = 1,
    sends_code = true,
    needs_terminal = true,
  },
  {
    name = "info",
    usage = "info [--json]",
    summary = "this machine's devices and backends",
    run = info,
  },
  {
    name = "ps",
    usage = "ps [--json]",
    summary = "your running jobs on this node",
    run = ps,
  },
  {
    name = "status",
    usage = "status [JOB] [--json]",
    summary = "where their ranks are now",
    run = status,
  },
  {
    name = "top",
    usage = "top [JOB]",
    summary = "a live view of a job's ranks, by host",
    run = top,
    yields_to_script = true,
  },
}

for _, command in ipairs(commands) do
  commands[command.name] = command
end

return commands
