-- Option parsing, help and progress for the commands that have options of their own.
local native = require "distrun.native"
local validate = require "distrun.util.validate"

local subcommand = {}

---An option is a list of its flags, the name of its value in the help, its parser, and its help text.
---A value in brackets may be left out. A switch takes no value, so it has nil for the second and the third:
---  { "-r --root", "RANK", subcommand.whole_from(0), "The root." }
---  { "--in-place", nil, nil, "The result replaces the input." }
---@alias distrun.CommandOption {[1]: string, [2]: string?, [3]: distrun.OptionParser?, [4]: string?}

---Makes a parser for whole numbers of at least `least`.
---@param least integer
---@return distrun.OptionParser
function subcommand.whole_from(least)
  return function(text)
    return validate.to_whole(text, least, 2 ^ 40), "a whole number from " .. least
  end
end

---@type distrun.OptionParser
function subcommand.text(text)
  return text:match ".+", "some text"
end

---Parses the path of an output file. "-" means standard output.
---@type distrun.OptionParser
function subcommand.path(text)
  if text == "-" then
    return "/dev/stdout"
  end
  return text:match ".+", "a file's name"
end

---@param options distrun.CommandOption[]
---@param heading string
local function print_help(options, heading)
  print(heading)
  for _, option in ipairs(options) do
    local flags, value_name, _, help = unpack(option, 1, 4)
    -- After a short flag, only the first long flag is shown. The others are aliases.
    local shown = (flags:match "^%-%a %S+" or flags):gsub(" ", ", ")
    if help then -- An option without any is known only so that it can be refused with a reason.
      print(("   %-23s %s"):format(shown .. " " .. (value_name or ""), help))
    end
  end
end

---Runs each option's parser on the text that was given for it.
---@param options distrun.CommandOption[]
---@param given table argparse's result, which has each option under its flags
---@return table? values
---@return string? err
local function parse_values(options, given)
  local values = { arguments = given.arguments }
  for _, option in ipairs(options) do
    local flags, _, parse = unpack(option, 1, 3)
    local value = given[flags]
    if type(value) == "table" then -- Its value may be left out.
      value = value[1] or true
    end
    if type(value) == "string" and parse then
      local text = value
      local expected
      value, expected = parse(text)
      if not value then
        local shown = validate.describe(text)
        return nil, ("%s must be %s, not %s"):format(flags:match "%S+", expected, shown)
      end
    end
    local name = (flags:match "%-%-(%S+)" or flags:sub(2)):gsub("%-", "_")
    values[name] = value
  end
  return values
end

---argparse would take a negative number for a flag, and hide what is wrong with it.
---@param words string[]
---@return string[]
local function join_negative_values(words)
  local joined = {}
  for _, word in ipairs(words) do
    local flag = word:find "^%-%d" and (joined[#joined] or ""):match "^%-%-?%a[%w_-]*$"
    if flag then
      joined[#joined] = flag .. (#flag > 2 and "=" or "") .. word
    else
      table.insert(joined, word)
    end
  end
  return joined
end

---Parses the words after the command's name. After --help, it prints the help and returns only nil.
---@param line distrun.CommandLine
---@param options distrun.CommandOption[]
---@param heading string the start of the command's help
---@return table? values each option under its first long flag (--in-place as `in_place`), and the
---other words as `arguments`
---@return string? err
function subcommand.parse(line, options, heading)
  local parser = require "argparse"("distrun " .. line.command):add_help(false)
  parser:argument("arguments"):args "*"
  for _, option in ipairs(options) do
    local flags, value_name = option[1], option[2]
    if value_name then
      parser:option(flags):target(flags):args(value_name:find "^%[" and "?" or 1)
    else
      parser:flag(flags):target(flags)
    end
  end
  parser:flag "-h --help"
  local ok, given = parser:pparse(join_negative_values(line.rest))
  if not ok then
    local one_line = given:gsub("\n", "; "):gsub("; D", "; d") -- "Did you mean" joins the sentence
    return nil, ("%s (see distrun %s --help)"):format(one_line, line.command)
  elseif given.help then
    print_help(options, heading)
    return nil
  elseif line.flags.eval then
    return nil, line.command .. " takes no -e before its name"
  end
  return parse_values(options, given)
end

---Replaces the progress line, if standard error is a terminal.
---@param text string
function subcommand.show_progress(text)
  if native.is_terminal(2) then
    io.stderr:write("\r\27[K", text)
  end
end

return subcommand
