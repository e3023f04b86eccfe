-- distrun repl: a job whose ranks wait for entries.
local exit_status = require "distrun.util.exit_status"
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"

local backend = lazy "distrun.process.backend"
local device = lazy "distrun.process.device"
local launch_mode = lazy "distrun.plan.launch_mode"
local owner_output = lazy "distrun.job.owner_output"
local run = lazy "distrun.cli.run"

-- How long ranks get to end by themselves, as when they close their files and communicators.
local EXIT_TIMEOUT = 2

---@class distrun.ReplWatcher: distrun.Watcher
---@field console? distrun.Console
local Watcher = {}
Watcher.__index = Watcher

---@param job distrun.Job
---@param event distrun.Event
function Watcher:watch(job, event)
  if event.kind == "console_closed" then
    self.console, self.deadline = event.console, native.now() + EXIT_TIMEOUT
  elseif event.kind == "deadline" then
    self.deadline = nil
    job:kill()
  end
end

---@param options distrun.JobOptions
---@return string? err
local function choose_options(options)
  if not launch_mode.asks_for_ranks(options) then
    local kind, err = backend.choose_device(options)
    if not kind then
      return err
    end
    options.nproc = #device.discover(kind, options.env)
  end
  options.keep_going, options.notice = true, 0
  return nil
end

---@param line distrun.CommandLine
---@return integer? status
---@return string? err
return function(line)
  if line.rest[1] or line.flags.eval or line.options.max_restarts or line.options.time_limit then
    return nil, "repl takes no arguments, and none of -e, --max-restarts and --time-limit"
  end
  local options_err = choose_options(line.options)
  if options_err then
    return nil, options_err
  end
  local owner =
    run.new_owner(line, { arguments = { "distrun", "repl" }, title = "repl", is_console = true })
  local has_failed = false
  while true do
    local plan, err = owner:plan()
    if not plan then
      return nil, err
    elseif native.is_terminal(0) and native.is_terminal(1) then
      local banner = "distrun %s: %d rank%s on %s, backend %s. :help explains, and Ctrl-D ends."
      print(
        banner:format(
          native.version,
          #plan.ranks,
          #plan.ranks == 1 and "" or "s",
          plan.device,
          plan.backend
        )
      )
    end
    local watcher = setmetatable({}, Watcher)
    local outcome, run_err =
      owner:run(plan, { request = { call = { "distrun.repl.rank", "main" } }, watcher = watcher })
    local console = watcher.console
    if not outcome then
      return nil, run_err
    elseif not console or outcome.stopped_by or outcome.has_job_error then
      if not outcome.ok then
        owner_output.print_report(outcome)
      end
      return outcome.exit_code
    end
    has_failed = has_failed or console.has_failed == true and not console.screen.is_terminal
    if console.ending ~= "restart" then
      if console.signal then
        return exit_status.of_signal(console.signal)
      end
      return has_failed and 1 or 0
    end
  end
end
