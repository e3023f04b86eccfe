-- Running a script or a program: in this process, or as a job of ranks.
local native = require "distrun.native"
local script = require "distrun.launch.script"

local run = {}

---@param line distrun.CommandLine
---@return string[]? command nil for a Lua script
---@return string? refusal
local function command_of(line)
  local first = line.rest[1]
  if line.command == "exec" then
    local refusal = line.flags.eval and "exec runs a program, so -e cannot be used with it"
    return line.rest, refusal or not first and "exec needs a program to run" or nil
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
  local ranks = require "distrun.util.ranks"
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
    io.stderr:write(require("distrun.launch.report").format_lone(failure))
  end
  return ok and 0 or failure.exit_code or 1
end

---@param line distrun.CommandLine
---@param program distrun.Program
---@param source? distrun.Script
---@return integer? status
---@return string? refusal
local function run_job(line, program, source)
  local plan, refusal = require("distrun.launch.plan").make(line.options, program)
  if not plan then
    return nil, refusal
  elseif line.flags.dry_run then
    print_plan(plan)
    return 0
  end
  local outcome, problem =
    require("distrun.launch.attempts").run(plan, source and { script = source })
  if not outcome then
    return nil, problem
  elseif not outcome.ok then
    io.stderr:write(require("distrun.launch.report").format(outcome))
  end
  return outcome.exit_code
end

---Each of another launcher's processes would otherwise run as a job of its own, without a word.
---@param options distrun.JobOptions
---@return string?
local function refuse_other_launchers(options)
  local launcher = options.launcher ~= "none" and require "distrun.rendezvous.detect"()
  if launcher and launcher.world_size > 1 then
    local refusal = "this process is one of %d started by another launcher (%s), whose world this "
      .. "build cannot join; start ranks with -n, or pass --launcher none to run it by itself"
    return refusal:format(launcher.world_size, launcher.name)
  end
  return nil
end

---@param line distrun.CommandLine
---@param source distrun.Script
---@return integer? status
---@return string? refusal
function run.run_script(line, source)
  local options = line.options
  local chunk, syntax_error = script.compile(source)
  if not chunk then
    io.stderr:write("distrun: ", syntax_error, "\n")
    return 1
  end
  local title = table.concat(source.arguments, " ", 0)
  local program = { arguments = { "distrun", source.arguments[0] }, title = title }
  if options.nproc or options.nproc_per_node or line.flags.dry_run then
    return run_job(line, program, source)
  end
  local refusal = refuse_other_launchers(options)
  if refusal then
    return nil, refusal
  elseif not next(options) or not require("distrun.launch.options").need_supervisor(options) then
    return run_here(source, options)
  elseif options.device or options.backend then
    refusal = select(2, require("distrun.backend").choose_device(options))
  end
  if refusal then
    return nil, refusal
  end
  program.is_lone, program.is_suite = true, line.command == "test"
  return run_job(line, program, source)
end

---@param line distrun.CommandLine
---@return integer? status
---@return string? refusal
function run.main(line)
  local command, refusal = command_of(line)
  if refusal then
    return nil, refusal
  elseif command then
    return run_job(
      line,
      { arguments = command, title = table.concat(command, " "), is_command = true }
    )
  end
  local source, problem = script_of(line)
  if not source then
    return nil, problem
  end
  return run.run_script(line, source)
end

return run
