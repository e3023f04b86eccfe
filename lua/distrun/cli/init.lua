-- The command: parses its line, and hands over to one of the commands.
local parser = require "distrun.cli.parser"

local cli = {}

local WRONG_USAGE = 2

---A command gives its exit status, or nil and what is wrong with how it was called.
---@param arguments string[]
---@return integer? status
---@return string? refusal
local function dispatch(arguments)
  local line, refusal = parser.parse(arguments)
  if not line then
    return nil, refusal .. " (see distrun --help)"
  elseif line.flags.help or line.flags.version then
    io.stdout:write(line.flags.help and parser.help(line.command) or parser.version())
    return 0
  elseif #arguments == 0 and require("distrun.native").is_terminal(0) then
    line.command = "repl"
  elseif #arguments == 0 then
    io.stderr:write(parser.help())
    return WRONG_USAGE
  end
  if line.command and line.command ~= "exec" then
    return require("distrun.cli." .. line.command)(line)
  end
  return require("distrun.cli.run").main(line)
end

---@param arguments string[]
---@return integer status
function cli.run(arguments)
  local status, refusal = dispatch(arguments)
  if not status then
    io.stderr:write("distrun: ", refusal, "\n")
  end
  return status or WRONG_USAGE
end

return cli
