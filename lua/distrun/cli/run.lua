-- Running a script or a program: in this process, or as a job of ranks.
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local script = require "distrun.rank.script"

local backend = lazy "distrun.process.backend"
local job_options = lazy "distrun.plan.options"
local planner = lazy "distrun.plan"
local ranks = lazy "distrun.util.ranks"
local report_text = lazy "distrun.report.text"
local restart = lazy "distrun.job.restart"
local runtime = lazy "distrun.process.runtime"

local run = {}

---@param line distrun.CommandLine
---@return string[]? command nil for a Lua script
---@return string? refusal
local function command_of(line)
  local first = line.rest[1]
  if line.command == "exec" then
    local refusal = line.flags.eval and "exec runs a program, so -e cannot be used with it"
    local python = line.flags.module
      and { os.getenv "PYTHON_EXEC" or "python3", "-u", "-m", unpack(line.rest) }
    return python or line.rest, refusal or not first and "exec needs a program to run" or nil
  elseif first and first:find "%.py$" and not line.flags.eval then
    local file, problem = io.open(first)
    return { os.getenv "PYTHON_EXEC" or "python3", "-u", unpack(line.rest) },
      not (file and file:close()) and "cannot read the script " .. problem or nil
  end
  return nil
end

---@param line distrun.CommandLine
---@return distrun.Script? script
---@return string? refusal
local function script_of(line)
  if line.flags.eval then
    local arguments = { [0] = "-e", unpack(line.rest) }
    return {
      name = "=(command line)",
      text = line.flags.eval,
      arguments = arguments,
      is_inline = true,
    }
  elseif not line.rest[1] then
    return nil, "no script was given (see distrun --help)"
  end
  return script.read(line.rest[1], { unpack(line.rest, 2) })
end

---@param plan distrun.Plan
local function print_plan(plan)
  local command = plan.program.is_command and plan.program.arguments
    or { unpack(plan.program.arguments, 2) }
  print(
    ("%d rank%s of %s, backend %s"):format(
      #plan.ranks,
      #plan.ranks == 1 and "" or "s",
      command[1],
      plan.backend
    )
  )
  for _, rank in ipairs(plan.ranks) do
    local row = "rank %d: host %s, local rank %d, device %s, cpus %s"
    local cpus = ranks.format(rank.cpus or native.allowed_cpus())
    print(row:format(rank.rank, rank.host, rank.local_rank, rank.device, cpus))
  end
end

---@param source distrun.Script
---@param options distrun.JobOptions
---@return integer? status
---@return string? refusal
local function run_here(source, options)
  local refusal = script.prepare_lone(options)
  if refusal then
    return nil, refusal
  end
  script.prepare()
  local ok, failure = script.protect(function()
    script.run(source)
    script.finish_work()
  end)
  if not ok then
    io.stdout:flush()
    io.stderr:write(report_text.format_lone(failure))
  end
  return ok and 0 or failure.exit_code or 1
end

---@param line distrun.CommandLine
---@param program distrun.Program
---@param request? distrun.Request
---@return integer? status
---@return string? refusal
function run.run_job(line, program, request)
  line.options.is_dry = line.flags.dry_run
  if line.flags.dry_run and request and not job_options.ask_for_ranks(line.options) then
    line.options.bind = nil -- it is for the lone script's spawns
  end
  local plan, refusal = planner.make(line.options, program)
  if not plan then
    return nil, refusal
  elseif line.flags.dry_run then
    print_plan(plan)
    return 0
  end
  local outcome, problem = restart.run(plan, request)
  if not outcome then
    return nil, problem
  elseif not outcome.ok and not (plan.guests and plan.guests.are_on_their_own) then
    io.stderr:write(report_text.format(outcome))
  end
  return outcome.exit_code
end

---@param source distrun.Script
---@return distrun.Program
local function program_of(source)
  return {
    arguments = { "distrun", source.arguments[0] },
    title = table.concat(source.arguments, " ", 0),
  }
end

---@param line distrun.CommandLine
---@param source distrun.Script
---@return integer? status
---@return string? refusal
function run.run_script(line, source)
  local options, program = line.options, program_of(source)
  local chunk, syntax_error = script.compile(source)
  if not chunk then
    io.stderr:write("distrun: ", syntax_error, "\n")
    return 1
  elseif line.flags.dry_run or next(options) and job_options.ask_for_ranks(options) then
    return run.run_job(line, program, { script = source })
  elseif not next(options) or not job_options.need_supervisor(options) then
    return run_here(source, options)
  end
  local refusal = (options.device or options.backend) and select(2, backend.choose_device(options))
  if refusal then
    return nil, refusal
  end
  program.is_lone, program.is_suite = true, line.command == "test"
  return run.run_job(line, program, { script = source })
end

---What a command line runs.
---@param line distrun.CommandLine
---@param is_running? boolean its ranks have read the script themselves
---@return distrun.Program? program
---@return distrun.Request|string|nil request_or_refusal
function run.describe(line, is_running)
  local command, refusal = command_of(line)
  if refusal then
    return nil, refusal
  elseif command then
    return { arguments = command, title = table.concat(command, " "), is_command = true }
  elseif is_running then
    return program_of { arguments = { [0] = line.flags.eval and "-e" or line.rest[1] } } --[[@as any]]
  end
  local source, problem = script_of(line)
  return source and program_of(source), source and { script = source } or problem
end

---@param line distrun.CommandLine
---@return integer? status
---@return string? refusal
function run.main(line)
  local cluster = runtime.cluster
  local program, request =
    run.describe(line, cluster and cluster.guests and cluster.guests.are_ranks)
  if not program then
    return nil, request --[[@as string]]
  elseif request then
    return run.run_script(line, request.script)
  end
  return run.run_job(line, program)
end

return run
