-- Where the host enters Lua: as the command, or as a rank.
local native = require "distrun.native"
local runtime = require "distrun.process.runtime"

local main = {}

---@param arguments string[] with the program's name at 0
---@param link integer a rank's descriptor to its supervisor, or -1
---@return integer status
function main.run(arguments, link)
  rawset(_G, "pairs", require "distrun.util.sorted_pairs")
  for name, value in next, _G do
    runtime.builtins[name] = value
  end
  if link >= 0 then
    local rank = require "distrun.rank.serve"
    runtime.launcher = "distrun"
    rank.settle(native.open_link(link))
    return rank.serve()
  end
  return require("distrun.cli").run(arguments)
end

return main
