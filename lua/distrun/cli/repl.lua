-- distrun repl: a job whose ranks wait for entries.
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"

local backend = lazy "distrun.process.backend"
local device = lazy "distrun.process.device"
local job_options = lazy "distrun.plan.options"
local planner = lazy "distrun.plan"
local report_text = lazy "distrun.report.text"
local restart = lazy "distrun.job.restart"

-- How long ranks get to end by themselves, as when they close their files and communicators.
local LEAVING_SECONDS = 2

---@class distrun.ReplWatcher: distrun.Watcher
---@field console? distrun.Console
local Watcher = {}
Watcher.__index = Watcher

---@param job distrun.Job
---@param event distrun.Event
function Watcher:watch(job, event)
  if event.kind == "console" then
    self.console, self.deadline = event.console, native.now() + LEAVING_SECONDS
  elseif event.kind == "deadline" then
    self.deadline = nil
    job:stop()
  end
end

---@param options distrun.JobOptions
---@return distrun.Plan? plan
---@return string? refusal
local function make_plan(options)
  local program = { arguments = { "distrun", "repl" }, title = "repl", is_console = true }
  if not job_options.ask_for_ranks(options) then
    local kind, refusal = backend.choose_device(options)
    if not kind then
      return nil, refusal
    end
    options.nproc = #device.discover(kind, options.env)
  end
  options.keep_going, options.notice = true, 0
  return planner.make(options, program)
end

---@param line distrun.CommandLine
---@return integer? status
---@return string? refusal
return function(line)
  if line.rest[1] or line.flags.eval or line.options.max_restarts or line.options.time_limit then
    return nil, "repl takes no arguments, and none of -e, --max-restarts and --time-limit"
  end
  local has_failed = false
  while true do
    local plan, refusal = make_plan(line.options)
    if not plan then
      return nil, refusal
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
    local outcome, problem = restart.run(plan, { call = { "distrun.repl.rank", "main" } }, watcher)
    local console = watcher.console
    if not outcome then
      return nil, problem
    elseif not console or outcome.stopped_by or outcome.has_own_problem then
      io.stderr:write(outcome.ok and "" or report_text.format(outcome))
      return outcome.exit_code
    end
    has_failed = has_failed or console.has_failed == true and not console.screen.is_terminal
    if console.ending ~= "restart" then
      return console.signal and 128 + console.signal or has_failed and 1 or 0
    end
  end
end
