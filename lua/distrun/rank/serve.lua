-- A Lua rank: it serves a `run` request, and answers with a result or an error.
local codec = require "distrun.util.codec"
local identity = require "distrun.process.identity"
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local runtime = require "distrun.process.runtime"
local script = require "distrun.rank.script"
local settings = require "distrun.process.settings"

local backend = lazy "distrun.process.backend"
local closures = lazy "distrun.rank.closure"
local device = lazy "distrun.process.device"
local fault = lazy "distrun.process.fault"
local report_text = lazy "distrun.report.text"
local signal = lazy "distrun.process.signal"
local skip = lazy "distrun.process.skip"

local rank = {}

---@param request distrun.Request
---@return string result packed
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

---A lone script has a supervisor only for the sake of some options, and behaves as without one.
---@param lone {options: distrun.JobOptions, deadline: number?, log: string?, owner: integer}
local function become_lone(lone)
  identity.forget_launcher()
  runtime.deadline, runtime.log = lone.deadline, lone.log
  runtime.owner = lone.owner
  -- These two concern the whole script, and not each of its spawns.
  runtime.time_limit, lone.options.time_limit, lone.options.report =
    lone.options.time_limit, nil, nil
  script.prepare_lone(lone.options)
end

---Arms the faults and the trace that the options ask for, and starts the backend.
function rank.equip()
  local options = settings.options
  if options.inject or options.trace then
    fault.arm(fault.select(options.inject, identity.rank, identity.attempt))
  end
  if options.backend == "mpi" or options.backend == "ccl" then
    backend.start(options.backend)
  end
end

---@param context table what the owner's process knows and a rank should share
local function adopt(context)
  settings.set_options(context.options)
  script.use_modules(context.script_folder, context.modules)
  identity.update { attempt = context.attempt, launcher = context.launcher }
  if context.is_exposed then
    codec.distrust()
  end
  rank.equip()
  if context.lone then
    become_lone(context.lone)
  else
    identity.update { roles = context.roles }
    device.assign(context.device)
  end
  package.path, package.cpath = context.path, context.cpath
  if context.unbuffered then -- so that prompts and progress bars reach the terminal
    io.stdout:setvbuf "no"
  end
end

local exit = os.exit

---Takes the place of os.exit, so that a report can say where a rank left.
---@param status? any
---@param ... any
function rank.exit(status, ...)
  if runtime.link then
    native.note_end()
  end
  if runtime.leave then
    status = runtime.leave(status == false and 1 or tonumber(status) or 0)
  end
  exit(status, ...)
end

---Takes this process's place from the control memory that it has joined.
---@param link distrun.Link to the supervisor
function rank.settle(link)
  runtime.link = link
  local own, world_size, local_rank, node_rank, node_count, node_ranks = native.placement()
  identity.update {
    rank = own,
    world_size = world_size,
    local_rank = local_rank,
    local_world_size = #node_ranks,
    node_rank = node_rank,
    node_count = node_count,
    node_ranks = node_ranks,
  }
  native.start_stack_dump()
end

---Runs a request, and tells the supervisor how that went.
---@param request distrun.Request
---@param prepare? function
---@return integer status
function rank.answer(request, prepare)
  rawset(os, "exit", rank.exit)
  local ok, result = script.protect(function()
    if prepare then
      prepare()
    end
    return (perform(request))
  end)
  result = ok and result or skip.follow(result)
  io.stdout:flush()
  if runtime.link then
    runtime.link:send(
      ok and "result" or "error",
      { ok and result or codec.encode("error", result) }
    )
  elseif not ok then
    io.stderr:write(report_text.format_lone(result))
  end
  -- A skip stops nobody, so that it can hide no failure.
  local status = (ok or result.kind == "skip" and runtime.link) and 0 or result.exit_code or 1
  status = runtime.leave and runtime.leave(status) or status
  -- Closing the state would cancel pending work, and peers would hear of that, not of us.
  return ok and status or exit(status)
end

---Waits for the owner's request.
---@return integer status
function rank.serve()
  signal.set_default("ignore", "USR1", "USR2")
  script.prepare()
  while true do
    local kind, fields = assert(runtime.link):receive()
    if fields == "closed" then
      return runtime.leave and runtime.leave(0) or 0
    elseif kind == "run" then
      local message = codec.decode(fields[1])
      return rank.answer(message.request, function()
        adopt(message.context)
      end)
    end
  end
end

return rank
