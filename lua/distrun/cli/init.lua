-- The command: parses its line, finds this process's part in the job, and hands over to a command.
local detect = require "distrun.rendezvous.detect"
local lazy = require "distrun.util.lazy"
local parser = require "distrun.cli.parser"
local runtime = require "distrun.process.runtime"

local agent = lazy "distrun.cluster.agent"
local external_rank = lazy "distrun.rendezvous.external_rank"
local job_options = lazy "distrun.plan.options"
local native = lazy "distrun.native"
local node_daemon = lazy "distrun.rendezvous.node_daemon"
local report_files = lazy "distrun.report.files"
local run_module = lazy "distrun.cli.run"
local signal = lazy "distrun.process.signal"
local static_rendezvous = lazy "distrun.cluster.static_rendezvous"

local cli = {}

local WRONG_USAGE = 2
local DEFAULT_RANKS = { bench = "auto", check = "auto", test = 1, repl = 1 }
local TORCHRUNS_SWITCHES = { no_python = "PET_NO_PYTHON", module = "PET_MODULE" }
local RUNS_NO_JOB = { info = true, ps = true, status = true }

---A command gives its exit status, or nil and what is wrong with how it was called.
---@param line distrun.CommandLine
---@return integer? status
---@return string? refusal
local function run_command(line)
  if line.flags.dry_run and DEFAULT_RANKS[line.command] then
    line.options.nproc = line.options.nproc
      or not line.options.nproc_per_node and DEFAULT_RANKS[line.command]
      or nil
    return run_module.run_job(
      line,
      { arguments = { "distrun", line.command }, title = line.command }
    )
  elseif line.command and line.command ~= "exec" then
    return require("distrun.cli." .. line.command)(line)
  end
  return run_module.main(line)
end

---@param launcher distrun.Launcher
---@param options distrun.JobOptions
local function warn_of_copies(launcher, options)
  if
    launcher.rank == 0
    and launcher.world_size > 1
    and not (options.nnodes or options.standalone)
  then
    local warning = "distrun: warning: each of the %d processes of the launcher (%s) starts a job of its "
      .. "own; for one job, leave out -n and --nproc-per-node, or else give --launcher none\n"
    io.stderr:write(warning:format(launcher.world_size, launcher.name))
  end
end

---As a rank of another launcher, as one node of several, or by itself.
---@param line distrun.CommandLine
---@param arguments string[]
---@return integer? status
---@return string? refusal
local function take_part(line, arguments)
  local options = line.options
  local refusal = options.launcher ~= "none" and detect.add_node_options(options)
  for flag, variable in next, not line.command and not line.flags.eval and TORCHRUNS_SWITCHES or {} do
    local is_meant = options.launcher ~= "none" and not os.getenv "TORCHELASTIC_RUN_ID"
    if is_meant and (tonumber(os.getenv(variable) or "") or 0) ~= 0 then
      line.command, line.flags[flag] = "exec", true
    end
  end
  local wants_ranks = next(options) and job_options.ask_for_ranks(options)
  local launcher = options.launcher ~= "none" and detect.launcher()
  local status
  if launcher and wants_ranks and not refusal then
    warn_of_copies(launcher, options)
  end
  if launcher and not wants_ranks and not refusal then
    if line.flags.dry_run then
      local place = "rank %d of %d under %s: host %s"
      print(place:format(launcher.rank, launcher.world_size, launcher.name, native.hostname()))
      return 0
    end
    return external_rank.main(line, arguments, launcher)
  elseif wants_ranks then
    signal.set_default("exit", "INT", "TERM", "HUP")
  end
  if not refusal and (options.nnodes or 1) > 1 and not options.standalone then
    status, refusal = static_rendezvous.attend(line)
  end
  if status or refusal then
    return status, refusal --[[@as string?]]
  end
  return run_command(line)
end

---@param arguments string[]
---@return integer? status
---@return string? refusal
local function dispatch(arguments)
  local version, is_helper =
    (arguments[1] or ""):match "^%-%-agent=(.*)", arguments[1] == "--helper"
  if version then
    return agent.serve_leader(version)
  end
  jit.off() -- it would compile dozens of argparse's loops, which run once
  local line, refusal = parser.parse(is_helper and { unpack(arguments, 2) } or arguments)
  jit.on()
  if not line then
    return nil, refusal .. " (see distrun --help)"
  elseif is_helper then
    return node_daemon(line, run_command)
  elseif line.flags.help or line.flags.version then
    io.stdout:write(line.flags.help and parser.help(line.command) or parser.version())
    return 0
  elseif #arguments == 0 and native.is_terminal(0) then
    line.command = "repl"
  elseif #arguments == 0 then
    io.stderr:write(parser.help())
    return WRONG_USAGE
  end
  if RUNS_NO_JOB[line.command] then
    return run_command(line)
  end
  return take_part(line, arguments)
end

---A job that cannot begin raises a failure. Any other error is a fault of ours.
---@param value any
---@return any
local function keep_failure(value)
  return type(value) == "table" and value or debug.traceback(tostring(value), 2)
end

---@param arguments string[]
---@return integer status
function cli.run(arguments)
  local ran, status, refusal = xpcall(dispatch, keep_failure, arguments)
  if not ran then
    local raised = status --[[@as any]]
    status = type(raised) == "table" and raised.exit_code or 1
    refusal = type(raised) == "table" and tostring(raised) or "internal error: " .. raised
  end
  local text = (not ran or not status) and ("distrun: %s\n"):format(refusal) or nil
  io.stderr:write(text or "")
  status = status or WRONG_USAGE
  if runtime.cluster and not ran and runtime.cluster.options.report then
    report_files.false_start(runtime.cluster.options.report, status, refusal --[[@as string]])
  end
  if runtime.cluster then
    runtime.cluster:dismiss(status, text)
  end
  return status
end

return cli
