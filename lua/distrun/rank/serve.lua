-- A Lua rank: it runs the request that the owner sends, and answers with a result or an error.
local codec = require "distrun.util.codec"
local identity = require "distrun.process.identity"
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local script = require "distrun.rank.script"
local settings = require "distrun.process.settings"
local signal = require "distrun.process.signal"
local supervisor_link = require "distrun.process.supervisor_link"

local backend = lazy "distrun.process.backend"
local closures = lazy "distrun.rank.closure"
local device = lazy "distrun.process.device"
local failure = lazy "distrun.util.failure"
local fault = lazy "distrun.process.fault_injection"
local report_text = lazy "distrun.report.text"
local singleton = lazy "distrun.process.singleton"
local skip = lazy "distrun.process.skip"

local serve = {}

---What the owner knows, and a rank must know too.
---@class distrun.RankContext
---@field options distrun.JobOptions those that travel to ranks
---@field attempt integer
---@field device string
---@field roles distrun.RoleSpan[]
---@field launcher? string another launcher that has started the job
---@field search_paths distrun.SearchPaths
---@field is_unauthenticated? boolean
---@field has_terminal boolean
---@field singleton? table all of its options, and the fields of process/singleton.lua

local real_exit = os.exit

---@type (fun(status: integer): integer)?
local before_exit

---Sets a function that is called once, as this rank ends. It may change the exit status.
---@param hook? fun(status: integer): integer
function serve.before_exit(hook)
  before_exit = hook
end

---@param status integer
---@return integer
local function final_status(status)
  local hook = before_exit
  before_exit = nil
  return hook and hook(status) or status
end

---A script without ranks may have meant its faults for the jobs that it starts.
local function warn_of_unfired_fault()
  local text = identity.launcher and settings.options.inject and fault.describe_unfired()
  if text then
    io.stderr:write("distrun: warning: ", text, "\n")
  end
end

---Takes the place of os.exit, so that a report can say where a rank has left.
---@param status? any
---@param ... any
local function exit(status, ...)
  if status == nil or status == true or status == 0 then
    warn_of_unfired_fault()
    native.await_in_flight() -- To the script those calls have ended, and its peers need them to.
  end
  if supervisor_link.get() then
    native.write_final_snapshot()
  end
  if before_exit then
    status = final_status(status == false and 1 or tonumber(status) or 0)
  end
  real_exit(status, ...)
end

---Makes this process the rank whose slot in the control memory it has joined.
---@param link distrun.Link to the supervisor
function serve.attach(link)
  supervisor_link.set(link)
  local rank, world_size, local_rank, node_rank, node_count, node_ranks = native.placement()
  identity.update {
    rank = rank,
    world_size = world_size,
    local_rank = local_rank,
    local_world_size = #node_ranks,
    node_rank = node_rank,
    node_count = node_count,
    node_ranks = node_ranks,
  }
  native.start_stack_dump()
end

---Arms the faults and the trace that the options ask for, and starts the backend that they name.
function serve.apply_options()
  local options = settings.options
  if options.inject or options.trace then
    fault.arm(fault.select(options.inject, identity.rank, identity.attempt))
  end
  if options.backend then
    backend.start(options.backend)
  end
end

---A singleton has a supervisor only for the sake of some options, and behaves as it would without.
---@param context table
local function become_singleton(context)
  identity.forget_launcher()
  singleton.enter(context)
  -- These two apply to the script as a whole, and not to each of its spawns.
  context.options.time_limit, context.options.report = nil, nil
  script.prepare_singleton(context.options)
end

---@param context distrun.RankContext
local function apply_context(context)
  settings.set_options(context.options)
  script.use_search_paths(context.search_paths)
  identity.update { attempt = context.attempt, launcher = context.launcher }
  if context.is_unauthenticated then
    identity.update { is_unauthenticated = true }
    codec.use_safe_decoder()
  end
  serve.apply_options()
  if context.singleton then
    become_singleton(context.singleton)
  else
    identity.update { roles = context.roles }
    device.assign(context.device)
  end
  if context.has_terminal then -- Prompts and progress bars must reach the terminal at once.
    io.stdout:setvbuf "no"
  end
end

---@param request distrun.Request
---@return string packed_result
local function perform(request)
  local result
  if request.script then
    script.run(request.script)
  elseif request.call then
    result = require(request.call[1])[request.call[2]](unpack(request.call, 3))
  else
    local body, arguments = closures.unpack(request.closure)
    result = body(unpack(arguments, 1, arguments.n))
  end
  script.finish_work()
  return codec.encode("spawn", result, "the result")
end

---A script may catch a failed call and raise its text again, as in `error("step 3: " .. err)`. That
---error has the kind and the culprits of the failure, and keeps the script's message.
---@param raised distrun.Failure
local function restore_quoted_failure(raised)
  local latest = failure.latest
  local is_of_call = latest and latest.location and not latest.report
  if latest and is_of_call and raised.message:find(latest.message, 1, true) then
    raised.kind, raised.ranks, raised.origins = latest.kind, latest.ranks, latest.origins
    raised.location, raised.call = latest.location, latest.call
  end
end

---@param raised distrun.Failure
---@return integer status
local function report_failure(raised)
  if raised.kind == "error" and identity.launcher then
    restore_quoted_failure(raised)
  end
  raised = skip.follow(raised)
  io.stdout:flush()
  if not supervisor_link.get() then
    io.stderr:write(report_text.format_singleton(raised))
    return raised.exit_code or 1
  end
  supervisor_link.send("error", { failure = raised })
  -- A rank that skips exits with 0, so that it stops no other rank and hides no failure.
  return raised.kind == "skip" and 0 or raised.exit_code or 1
end

---Runs a request, and tells the supervisor how that went.
---@param request distrun.Request
---@param prepare? function is called first, and may raise an error as the request does
---@return integer status
function serve.run_request(request, prepare)
  rawset(os, "exit", exit)
  local ok, result = script.protect(function()
    if prepare then
      prepare()
    end
    return (perform(request))
  end)
  if not ok then
    -- We exit without closing the Lua state. Closing it would cancel pending work, and the other
    -- ranks would then blame that cancellation, and not this failure.
    real_exit(final_status(report_failure(result)))
  end
  warn_of_unfired_fault()
  io.stdout:flush()
  if supervisor_link.get() then
    supervisor_link.send("result", { packed_value = result })
  end
  return final_status(0)
end

---Waits for the owner's request, and runs it.
---@return integer status
function serve.run()
  signal.set_default("ignore", "USR1", "USR2")
  script.prepare()
  local message = supervisor_link.expect "run"
  if not message then
    return final_status(0)
  end
  return serve.run_request(message.request, function()
    apply_context(message.context)
  end)
end

return serve
