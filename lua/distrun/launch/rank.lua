-- A Lua rank: it serves `run` requests, and answers each with a result or an error.
local codec = require "distrun.util.codec"
local native = require "distrun.native"
local runtime = require "distrun.runtime"
local script = require "distrun.launch.script"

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
    local body, arguments = require("distrun.launch.pack").unpack(request.closure)
    result = body(unpack(arguments, 1, arguments.n))
  end
  if not request.stays then
    script.finish_work()
  end
  return codec.encode("spawn", result, "the result")
end

---A lone script has a supervisor only for the sake of some options, and behaves as without one.
---@param lone {options: distrun.JobOptions, deadline: number?, log: string?, owner: integer}
local function become_lone(lone)
  runtime.launcher, runtime.deadline, runtime.log = nil, lone.deadline, lone.log
  runtime.owner = lone.owner
  -- These two concern the whole script, and not each of its spawns.
  runtime.time_limit, lone.options.time_limit, lone.options.report =
    lone.options.time_limit, nil, nil
  script.prepare_lone(lone.options)
end

---@param context table what the owner's process knows and a rank should share
local function adopt(context)
  runtime.options, runtime.script_folder = context.options, context.script_folder
  runtime.attempt = context.attempt
  if context.options.inject or context.options.trace then
    local fault = require "distrun.fault"
    fault.arm(fault.select(context.options.inject, runtime.rank, runtime.attempt))
  end
  if context.lone then
    become_lone(context.lone)
  else
    runtime.roles = context.roles
    require("distrun.device").assign(context.device)
  end
  package.path, package.cpath = context.path, context.cpath
  if context.unbuffered then -- so that prompts and progress bars reach the terminal
    io.stdout:setvbuf "no"
  end
end

local exit = os.exit

---Takes the place of os.exit, so that a report can say where a rank left.
---@param ... any
local function exit_with_last_words(...)
  native.note_end()
  exit(...)
end

---@param link distrun.Link to the supervisor
---@return integer status
function rank.serve(link)
  runtime.launcher, runtime.link = "distrun", link
  runtime.rank, runtime.world_size, runtime.local_rank, runtime.local_world_size =
    native.placement()
  require("distrun.signal").set_default("ignore", "USR1", "USR2")
  script.prepare()
  native.start_witness()
  rawset(os, "exit", exit_with_last_words)
  while true do
    local kind, fields = link:receive()
    if fields == "closed" then
      return 0
    elseif kind == "run" then
      local message = codec.decode(fields[1])
      adopt(message.context)
      local ok, result = script.protect(perform, message.request)
      result = ok and result or require("distrun.skip").follow(result)
      io.stdout:flush()
      link:send(ok and "result" or "error", { ok and result or codec.encode("error", result) })
      if not message.request.stays then
        -- Closing the state would cancel pending work, and peers would hear of that, not of us.
        -- A skip stops nobody, so that it can hide no failure.
        return ok and 0 or exit(result.kind == "skip" and 0 or result.exit_code or 1)
      end
    end
  end
end

return rank
