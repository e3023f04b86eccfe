-- Where the C host enters Lua: as the command, or as a rank.
local builtins = require "distrun.rank.builtins"
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local sorted_pairs = require "distrun.util.sorted_pairs"
local yield_hook = require "distrun.util.yield_hook"

local cli = lazy "distrun.cli"
local identity = lazy "distrun.process.identity"
local serve = lazy "distrun.rank.serve"

local main = {}

---@param arguments string[] with the program's name at 0
---@param link integer the descriptor of a rank's link to its supervisor; -1 in any other process
---@return integer status
function main.run(arguments, link)
  rawset(_G, "pairs", sorted_pairs)
  rawset(coroutine, "yield", yield_hook.yield)
  builtins.record()
  if link < 0 then
    return cli.run(arguments)
  end
  identity.update { launcher = "distrun" }
  serve.attach(native.open_link(link))
  return serve.run()
end

return main
