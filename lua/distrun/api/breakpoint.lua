-- dist.breakpoint. This is the one file that imports a layer above its own: the REPL is built on the
-- public module, and a breakpoint is that same REPL.
local lazy = require "distrun.util.lazy"

local console = lazy "distrun.repl.console"
local repl_rank = lazy "distrun.repl.rank"

local breakpoint = {}

---Opens the REPL on the ranks that call it, with the caller's locals in scope.
function breakpoint.enter()
  repl_rank.breakpoint()
end

---The owner's side. It returns when the user has closed the console.
---@param job distrun.Job
---@param outcome distrun.Outcome
---@param event distrun.Event the first rank's request for a console
---@return distrun.Console
function breakpoint.open_console(job, outcome, event)
  return console.on_job(job, outcome, event)
end

return breakpoint
