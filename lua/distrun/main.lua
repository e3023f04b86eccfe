-- Where the host enters Lua: as the command, or as a rank.
local builtins = require "distrun.rank.builtins"
local identity = require "distrun.process.identity"
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local sorted_pairs = require "distrun.util.sorted_pairs"

local cli = lazy "distrun.cli"
local rank = lazy "distrun.rank.serve"

local main = {}

---@param arguments string[] with the program's name at 0
---@param link integer a rank's descriptor to its supervisor, or -1
---@return integer status
function main.run(arguments, link)
  rawset(_G, "pairs", sorted_pairs)
  builtins.record()
  if link >= 0 then
    identity.update { launcher = "distrun" }
    rank.settle(native.open_link(link))
    return rank.serve()
  end
  return cli.run(arguments)
end

return main
