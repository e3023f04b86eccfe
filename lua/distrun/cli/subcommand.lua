-- What the commands that have options of their own share.
local lazy = require "distrun.util.lazy"
local validate = require "distrun.util.validate"

local native = lazy "distrun.native"

local subcommand = {}

---Its flags, what help calls its value, its parser, and its help. A switch has only the first and last.
---@alias distrun.CommandOption {[1]: string, [2]: string?, [3]: distrun.OptionParser?, [4]: string}

---@param least integer
---@return distrun.OptionParser
function subcommand.whole_from(least)
  return function(text)
    return validate.to_whole(text, least, 2 ^ 40), "a whole number from " .. least
  end
end

---@type distrun.OptionParser
function subcommand.path(text)
  return text == "-" and "/dev/stdout" or text:match ".+", "a file's name"
end

---@param options distrun.CommandOption[]
---@param heading string
local function print_help(options, heading)
  print(heading)
  for _, option in ipairs(options) do
    local flags = (option[1]:match "^%-%a %S+" or option[1]):gsub(" ", ", ")
    print(("   %-24s%s"):format(flags .. " " .. (option[2] or ""), option[4]))
  end
end

---@param line distrun.CommandLine
---@param options distrun.CommandOption[]
---@param heading string of its help
---@return table? values by each option's first long name, and `arguments`; neither after --help
---@return string? refusal
function subcommand.parse(line, options, heading)
  local parser = require "argparse"("distrun " .. line.command):add_help(false)
  parser:argument("arguments"):args "*"
  for _, option in ipairs(options) do
    parser[option[2] and "option" or "flag"](parser, option[1]):target(option[1])
  end
  parser:flag "-h --help"
  local parsed, given = parser:pparse(line.rest)
  if not parsed then
    return nil,
      ("%s (see distrun %s --help)"):format(given:gsub("\n", "; "):gsub("; D", "; d"), line.command)
  elseif given.help then
    print_help(options, heading)
    return nil
  elseif line.flags.eval then
    return nil, line.command .. " takes no -e before its name"
  end
  local values = { arguments = given.arguments }
  for _, option in ipairs(options) do
    local value = given[option[1]]
    if value and option[3] then
      local expected
      value, expected = option[3](value)
      if not value then
        return nil,
          ("%s must be %s, not %s"):format(
            option[1]:match "%S+",
            expected,
            validate.describe(given[option[1]])
          )
      end
    end
    values[option[1]:match("%-%-(%S+)"):gsub("%-", "_")] = value
  end
  return values
end

---Replaces the line of progress, on a terminal.
---@param text string
function subcommand.show_progress(text)
  if native.is_terminal(2) then
    io.stderr:write("\r\27[K", text)
  end
end

return subcommand
