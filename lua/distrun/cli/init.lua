-- The distrun command: it parses its line, finds this process's part in the job, and runs a command.
local bench_programs = require "distrun.cli.bench_programs"
local commands = require "distrun.cli.commands"
local detect = require "distrun.rendezvous.detect_launcher"
local exit_status = require "distrun.util.exit_status"
local launch_mode = require "distrun.plan.launch_mode"
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local parser = require "distrun.cli.parser"
local torchrun = require "distrun.cli.torchrun"

local endpoints = lazy "distrun.net.endpoint"
local external_rank = lazy "distrun.rendezvous.external_rank"
local node_daemon = lazy "distrun.rendezvous.node_daemon"
local ranks = lazy "distrun.util.ranks"
local remote_start = lazy "distrun.cluster.remote_start"
local report_files = lazy "distrun.report.files"
local run = lazy "distrun.cli.run"
local signal = lazy "distrun.process.signal"
local static_rendezvous = lazy "distrun.cluster.static_rendezvous"

local cli = {}

---@param line distrun.CommandLine
---@return distrun.Command? command nil for a script or a program
local function command_of(line)
  local command = commands[line.command]
  return command and command.run and command
end

---@param line distrun.CommandLine
---@return distrun.Workload? workload
---@return string? err
local function describe_workload(line)
  local command = command_of(line)
  if not command then
    return run.describe(line)
  end
  local arguments = { "distrun", command.name }
  return {
    program = { arguments = arguments, title = command.name, is_console = command.needs_terminal },
    rank_module = command.rank_module,
    sends_code = command.sends_code,
    command_line = { command = line.command, flags = line.flags, rest = line.rest },
  }
end

---Runs the command line in this process, which is the owner of any job that it starts.
---@type distrun.CommandFunction
local function run_command(line)
  local command = command_of(line)
  if not command then
    return run.main(line)
  elseif line.flags.dry_run and command.default_ranks then
    if not line.options.nproc_per_node then
      line.options.nproc = line.options.nproc or command.default_ranks
    end
    return run.run_job(line, assert(describe_workload(line)))
  end
  return command.run(line)
end

---@param line distrun.CommandLine
---@param launcher distrun.Launcher
---@return string? err
local function check_launcher(line, launcher)
  local command, limit = command_of(line), ranks.WORLD_LIMIT
  if launcher.rank >= launcher.world_size or launcher.world_size > limit then
    local err =
      "the variables of the launcher (%s) make this rank %d of %d, which no world of up to %d has"
    return err:format(launcher.name, launcher.rank, launcher.world_size, limit)
  elseif command and command.needs_terminal then
    return command.name
      .. " needs a terminal, which ranks of another launcher lack; start it with -n, --hosts or --launcher none"
  end
  return nil
end

---@param line distrun.CommandLine
---@param launcher distrun.Launcher
---@return integer? status
---@return string? err
local function run_under_launcher(line, launcher)
  if line.flags.dry_run then
    local text = "rank %d of %d under %s: host %s"
    print(text:format(launcher.rank, launcher.world_size, launcher.name, native.hostname()))
    return 0
  end
  local workload, err = nil, check_launcher(line, launcher)
  if not err then
    workload, err = describe_workload(line)
  end
  if not workload then
    return nil, err
  elseif workload.request and not run.check_syntax(workload.request.script) then
    return 1
  end
  local command = command_of(line)
  local runs_in_place = workload.request ~= nil
    or command ~= nil and command.runs_in_place ~= nil and command.runs_in_place(line.options)
  return external_rank.run(
    launch_mode.under_launcher(runs_in_place),
    launcher,
    line.options,
    workload
  )
end

---@param line distrun.CommandLine
---@param is_program boolean
---@return integer? status
---@return string? err
local function run_as_one_node_of_several(line, is_program)
  local options, command = line.options, command_of(line)
  local endpoint, err = static_rendezvous.find_endpoint(options)
  if endpoint and command and command.sends_code then
    err = endpoints.check_for_code(endpoint, command.name)
  end
  if not endpoint or err then
    return nil, err
  elseif line.flags.dry_run then
    line.cluster = static_rendezvous.new_cluster(options)
  else
    line.cluster, err = static_rendezvous.try_to_own(options, endpoint, is_program)
  end
  if line.cluster then
    return run_command(line)
  end
  local workload
  if not err then
    workload, err = describe_workload(line)
  end
  if not workload then
    return nil, err
  end
  return static_rendezvous.run_agent(options, endpoint, workload)
end

---@param launcher distrun.Launcher
---@param line distrun.CommandLine
local function warn_of_copies(launcher, line)
  local options = line.options
  if launcher.rank > 0 or launcher.world_size == 1 or options.nnodes or options.standalone then
    return
  end
  local warning = "distrun: warning: each of the %d processes of the launcher (%s) starts a job of its "
    .. "own; for one job, leave out -n and --nproc-per-node, or else give --launcher none%s\n"
  local hint = line.command == "bench" and "; bench all_reduce_perf takes the -n of nccl-tests"
    or ""
  io.stderr:write(warning:format(launcher.world_size, launcher.name, hint))
end

local function warn_of_unknown_launcher()
  local variable = detect.unknown_launcher()
  if variable then
    local warning = "distrun: warning: a launcher that distrun cannot join has set %s, so each of its "
      .. "processes is a job of its own; for one job, set RANK, WORLD_SIZE, MASTER_ADDR and "
      .. "MASTER_PORT, or else give --launcher none\n"
    io.stderr:write(warning:format(variable))
  end
end

---Runs a command line that has a job, in whichever launch mode applies.
---@type distrun.CommandFunction
local function launch(line)
  local options, launcher = line.options, nil
  if options.launcher ~= "none" and not line.is_named_mpirun then
    torchrun.read_program_variables(line)
  end
  local is_program = not command_of(line) and run.is_program(line)
  local err = not line.is_named_mpirun and torchrun.complete(line, is_program)
  if err then
    return nil, err
  elseif options.launcher ~= "none" and not (options.standalone and is_program) then
    launcher = detect.launcher()
    if not launcher and not options.nnodes then
      warn_of_unknown_launcher()
    end
  end
  if launch_mode.asks_for_ranks(options) then
    signal.set_default("exit", "INT", "TERM", "HUP")
    signal.set_default("ignore", "USR1", "USR2") -- A warning may come before there are ranks to take it.
    if launcher then
      warn_of_copies(launcher, line)
    end
  elseif launcher then
    return run_under_launcher(line, launcher)
  end
  if launch_mode.is_static(options) then
    return run_as_one_node_of_several(line, is_program)
  end
  return run_command(line)
end

---A job that cannot begin raises a failure, which is a table. Any other error is a bug of ours.
---@param value any
---@return any
local function add_traceback_to_bug(value)
  return type(value) == "table" and value or debug.traceback(tostring(value), 2)
end

---Calls a command, prints why it has failed, and shuts down the cluster that it has used.
---@param body distrun.CommandFunction
---@param line distrun.CommandLine
---@return integer status
local function run_to_end(body, line)
  local ok, status, err = xpcall(body, add_traceback_to_bug, line)
  local result = { status = status or exit_status.USAGE }
  if not ok then
    local raised = status --[[@as any]]
    if type(raised) == "table" then
      result = { status = raised.exit_code or 1, is_timeout = raised.kind == "timeout" }
      err = tostring(raised)
    else
      result, err = { status = 1 }, "internal error: " .. raised
    end
  end
  if not ok or not status then
    result.text = ("distrun: %s\n"):format(err)
    io.stderr:write(result.text)
  end
  if line.cluster then
    if not ok and line.options.report then
      report_files.write_startup_failure(
        line.options.report,
        result.status,
        err --[[@as string]],
        line.cluster:blamed_hosts()
      )
    end
    line.cluster:shutdown(result)
  end
  return result.status
end

---@type distrun.RunAsOwner
local function run_for_node_daemon(cluster, workload, err)
  local line = workload.command_line or { flags = {} }
  line.options, line.cluster = cluster.options, cluster
  return run_to_end(function()
    if err then -- The agents must have joined, or they would not hear why the job is over.
      cluster:wait_for_agents(cluster.external.placement.node_names)
      return nil, err
    elseif workload.command_line then
      return run_command(line)
    end
    return run.run_job(line, workload)
  end, line)
end

---@param arguments string[]
---@return integer? status
---@return string? err
local function dispatch(arguments)
  local owners_version = (arguments[1] or ""):match "^%-%-agent=(.*)"
  if owners_version then
    return remote_start.run_agent(owners_version)
  elseif arguments[1] == "--node-daemon" then
    return node_daemon.run(run_for_node_daemon)
  end
  jit.off() -- The JIT would compile dozens of argparse's loops, which run only once.
  local line, err = parser.parse(arguments)
  jit.on()
  if not line then
    return nil, err .. " (see distrun --help)"
  elseif line.flags.help or line.flags.version then
    io.stdout:write(line.flags.help and parser.help(line.command) or parser.version())
    return 0
  elseif #arguments == 0 and native.is_terminal(0) and not line.command then
    line.command = "repl"
  elseif #arguments == 0 and not line.is_named_bench then
    io.stderr:write(parser.help())
    return exit_status.USAGE
  end
  local program = line.command == "bench" and bench_programs.find(line.rest[1])
  err = program and program.complete(line, line.rest[1]) or nil
  if err or line.has_helped then
    return not err and 0 or nil, err
  end
  local command = command_of(line)
  local has_job = not command or command.rank_module
  return run_to_end(has_job and launch or run_command, line)
end

---@param arguments string[]
---@return integer status
function cli.run(arguments)
  return run_to_end(function()
    return dispatch(arguments)
  end, { options = {}, flags = {}, rest = {} })
end

return cli
