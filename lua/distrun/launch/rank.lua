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
  else
    local body, arguments = require("distrun.launch.pack").unpack(request.closure)
    result = body(unpack(arguments, 1, arguments.n))
  end
  if not request.stays then
    script.finish_work()
  end
  return codec.encode("spawn", result, "the result")
end

---@param context table what the owner's process knows and a rank should share
local function adopt(context)
  runtime.options, runtime.script_folder = context.options, context.script_folder
  require("distrun.device").prefer(context.device)
  package.path, package.cpath = context.path, context.cpath
  if context.unbuffered then -- so that prompts and progress bars reach the terminal
    io.stdout:setvbuf "no"
  end
end

---@param link distrun.Link to the supervisor
---@return integer status
function rank.serve(link)
  runtime.launcher, runtime.link = "distrun", link
  runtime.rank, runtime.world_size, runtime.local_rank, runtime.local_world_size =
    native.placement()
  require("distrun.signal").set_default("ignore", "USR1", "USR2")
  script.prepare()
  while true do
    local kind, fields = link:receive()
    if fields == "closed" then
      return 0
    elseif kind == "run" then
      local message = codec.decode(fields[1])
      adopt(message.context)
      local ok, result = script.protect(perform, message.request)
      io.stdout:flush()
      link:send(ok and "result" or "error", { ok and result or codec.encode("error", result) })
      if not message.request.stays then
        -- Closing the state would cancel pending work, and peers would hear of that, not of us.
        return ok and 0 or os.exit(result.exit_code or 1)
      end
    end
  end
end

return rank
