-- Running a script or a program: in this process, or as a job of ranks.
local launch_mode = require "distrun.plan.launch_mode"
local lazy = require "distrun.util.lazy"
local python = require "distrun.job.python_command"
local script = require "distrun.rank.script"

local Owner = lazy "distrun.api.owner"
local backend = lazy "distrun.process.backend"
local file = lazy "distrun.util.file"
local native = lazy "distrun.native"
local owner_output = lazy "distrun.job.owner_output"
local ranks = lazy "distrun.util.ranks"
local report_text = lazy "distrun.report.text"

local run = {}

---Whether the command line names a program or a Python script, and not Lua.
---@param line distrun.CommandLine
---@return boolean
function run.is_program(line)
  local first = not line.flags.eval and line.rest[1]
  return line.command == "exec" or first and python.is_script(first) or false
end

---Whether torchrun would take this command line too, so that its arguments have torchrun's meaning.
---@param line distrun.CommandLine
---@return boolean
local function is_torchruns(line)
  local flags = line.flags
  local says_exec = line.command and not (flags.module or flags.no_python or flags.run_path)
  return line.is_named_torchrun or not (says_exec or line.options.nproc or line.options.hosts)
end

---@param line distrun.CommandLine one that names a program
---@return string[]? command
---@return string? err
local function command_of(line)
  local flags, words = line.flags, table.move(line.rest, 1, #line.rest, 1, {})
  if flags.eval then
    return nil, "exec runs a program, so -e cannot be used with it"
  elseif not words[1] then
    return nil, "exec needs a program to run"
  elseif words[2] == "--" and is_torchruns(line) then
    table.remove(words, 2)
  end
  if flags.run_path then
    return python.script_command(words)
  elseif flags.module and flags.no_python and line.is_named_torchrun then
    return nil, "--no-python and --module cannot be given together"
  elseif flags.module then
    return python.module_command(words)
  elseif flags.no_python or line.command == "exec" and not line.is_named_torchrun then
    return words
  end
  return python.script_command(words)
end

---@param line distrun.CommandLine
---@return distrun.Script? script
---@return string? err
local function script_of(line)
  if line.flags.eval then
    return {
      name = "=(command line)",
      text = line.flags.eval,
      arguments = { [0] = "-e", unpack(line.rest) },
      preloads = { dist = "distrun" },
    }
  elseif not line.rest[1] then
    return nil, "no script was given (see distrun --help)"
  end
  local source, err = script.read(line.rest[1], { unpack(line.rest, 2) })
  if err and not line.rest[1]:find "/" and file.find_program(line.rest[1]) then
    err = ("%s; to run the program of that name, write exec before it"):format(err)
  end
  return source, err
end

---@param source distrun.Script
---@return distrun.Program
local function program_of(source)
  return {
    arguments = { "distrun", source.arguments[0] },
    title = table.concat(source.arguments, " ", 0),
  }
end

---What a command line with a script or a program runs.
---@param line distrun.CommandLine
---@return distrun.Workload? workload
---@return string? err
function run.describe(line)
  if run.is_program(line) then
    local command, err = command_of(line)
    if not command then
      return nil, err
    end
    local program = { arguments = command, title = table.concat(command, " "), is_command = true }
    program.is_torchruns, program.roles = is_torchruns(line), line.roles
    return { program = program }
  end
  local source, err = script_of(line)
  if not source then
    return nil, err
  end
  return { program = program_of(source), request = { script = source } }
end

---Prints a script's syntax error, if it has one. That is done once, before any rank starts.
---@param source distrun.Script
---@return boolean compiles
function run.check_syntax(source)
  local chunk, err = script.compile(source)
  if not chunk then
    io.stderr:write("distrun: ", err, "\n")
  end
  return chunk ~= nil
end

---Makes the owner of a command's job. cli/init.lua shuts its cluster down when the command has ended.
---@param line distrun.CommandLine
---@param program distrun.Program
---@param mode? distrun.LaunchMode
---@return distrun.Owner
function run.new_owner(line, program, mode)
  local owner =
    Owner.new { options = line.options, program = program, cluster = line.cluster, mode = mode }
  line.cluster = owner.cluster
  return owner
end

---@param plan distrun.Plan
---@param stream file*
local function print_plan(plan, stream)
  local name = plan.program.arguments[plan.program.is_command and 1 or 2]
  local count = #plan.ranks
  stream:write(
    ("%d rank%s of %s, backend %s\n"):format(count, count == 1 and "" or "s", name, plan.backend)
  )
  for _, rank in ipairs(plan.ranks) do
    local row = "rank %d: host %s, local rank %d, device %s, cpus %s\n"
    local cpus = ranks.format(rank.cpus or native.allowed_cpus())
    stream:write(row:format(rank.rank, rank.host, rank.local_rank, rank.device, cpus))
  end
end

---@param line distrun.CommandLine
---@param workload distrun.Workload
---@param mode? distrun.LaunchMode
---@return integer? status
---@return string? err
function run.run_job(line, workload, mode)
  local owner = run.new_owner(line, workload.program, mode)
  local plan, err = nil, owner:use_policy()
  if not err then
    plan, err = owner:plan(line.flags.dry_run)
  end
  if not plan then
    return nil, err
  elseif line.flags.dry_run then
    print_plan(plan, io.stdout)
    return 0
  elseif line.options.report_bindings then
    print_plan(plan, io.stderr)
  end
  local outcome
  outcome, err = owner:run(plan, { request = workload.request })
  if not outcome then
    return nil, err
  elseif not outcome.ok and not plan.mode.is_unmanaged then
    owner_output.print_report(outcome)
  end
  return outcome.exit_code
end

---@param source distrun.Script
---@param options distrun.JobOptions
---@return integer? status
---@return string? err
local function run_in_process(source, options)
  local err = script.prepare_singleton(options)
  if err then
    return nil, err
  end
  script.prepare()
  local ok, failure = script.protect(function()
    script.run(source)
    script.finish_work()
  end)
  if ok then
    return 0
  end
  io.stdout:flush()
  io.stderr:write(report_text.format_singleton(failure))
  return failure.exit_code or 1
end

---@param line distrun.CommandLine
---@param source distrun.Script
---@param is_suite? boolean the script runs tests
---@return integer? status
---@return string? err
function run.run_script(line, source, is_suite)
  if not run.check_syntax(source) then
    return 1
  end
  local options, mode = line.options, launch_mode.for_script(line.options)
  local workload = { program = program_of(source), request = { script = source } }
  if not mode then
    return run.run_job(line, workload)
  elseif line.flags.dry_run then
    options.bind = nil -- It is for the script's spawns, and does not bind the script itself.
    return run.run_job(line, workload)
  elseif mode == launch_mode.MODES.in_process then
    return run_in_process(source, options)
  end
  if options.device or options.backend then
    local _, err = backend.choose_device(options)
    if err then
      return nil, err
    end
  end
  workload.program.is_suite = is_suite
  return run.run_job(line, workload, mode)
end

---@param line distrun.CommandLine
---@return integer? status
---@return string? err
function run.main(line)
  local workload, err = run.describe(line)
  if not workload then
    return nil, err
  elseif workload.request then
    return run.run_script(line, workload.request.script)
  end
  return run.run_job(line, workload)
end

return run
