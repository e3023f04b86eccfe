-- Parsing the command line.
local commands = require "distrun.cli.commands"
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"

local job_options = lazy "distrun.plan.options"

local parser = {}

---@class distrun.CommandLine
---@field command? string
---@field options distrun.JobOptions
---@field flags table the switches and values that are not a job's options
---@field rest string[] the script or program, and its own arguments
---@field cluster? distrun.Cluster the nodes of its job, once this process is their owner

local EPILOG = "Durations (T) are seconds, or like 250ms, 30s, 5m and 2h."

---@param option distrun.Option
---@return string
local function flag_of(option)
  return "--" .. option.name:gsub("_", "-")
end

---@return string usage
---@return string description
local function describe_commands()
  local usage =
    { "Usage: distrun [options] job.lua [args...]", "       distrun [options] -e CODE [args...]" }
  local description =
    { "Runs a Lua script as a job: once, or with -n on several ranks. The commands are:" }
  for _, command in ipairs(commands) do
    table.insert(usage, "       distrun " .. command.usage)
    table.insert(description, ("  %-8s %s"):format(command.name, command.summary))
  end
  return table.concat(usage, "\n"), table.concat(description, "\n")
end

---@param command? string
---@return table argparse's parser
local function build(command)
  local usage, description = describe_commands()
  local built = require "argparse"("distrun", description, EPILOG)
  built:usage(usage):add_help(false):help_max_width(100):help_description_margin(27)
  for _, option in ipairs(job_options.SCHEMA) do
    local names = (option.short and option.short .. " " or "") .. flag_of(option)
    local element = option.value and built:option(names):argname(option.value) or built:flag(names)
    element:description(option.help):count(option.repeatable and "*" or "0-1")
    if option.opposite then
      built:flag("--no-" .. option.name, option.opposite):target(option.name):action "store_false"
    end
  end
  built
    :option("-e --eval", "Run this code in place of a script, with dist loaded.")
    :argname("CODE")
    :overwrite(false)
  built:flag("--no-python", "As exec, in torchrun's words.")
  built:flag("-m --module", "Run a Python module, as torchrun does.")
  built:flag("--dry-run", "Print where each rank would run, and start nothing.")
  if command and command ~= "exec" then
    built:flag("--json", "Print JSON.")
  end
  built:flag("--version", "Print the version.")
  built:flag("-h --help", "Print this help.")
  return built
end

---@return table<string, string> the long flag for each spelling of an option that takes a value
local function flags_with_values()
  local flags = { ["-e"] = "--eval", ["--eval"] = "--eval" }
  for _, option in ipairs(job_options.SCHEMA) do
    if option.value then
      flags[flag_of(option)], flags[option.short or flag_of(option)] =
        flag_of(option), flag_of(option)
    end
  end
  return flags
end

---Whether a word after the name of a command with options of its own is left to that command.
---@param command? string
---@param word string
---@return boolean
local function is_commands_own(command, word)
  local flag = word:match("^[^=]*"):gsub("_", "-")
  local own_options = command and commands[command].own_options
  if not own_options or word:find "^%-n%d*$" or flag == "--dry-run" then
    return false
  end
  for _, option in ipairs(job_options.SCHEMA) do
    if flag == flag_of(option) or option.opposite and flag == "--no-" .. option.name then
      return own_options[flag] == true
    end
  end
  return true
end

---Finds where the script's own arguments begin, which argparse cannot. Each of ours comes out as
---one word, so that a value may start with a hyphen.
---@param arguments string[]
---@return string? command
---@return string[] ours
---@return string[] rest
local function split(arguments)
  local command, ours, rest, at = nil, {}, {}, 1
  while arguments[at] do
    local word = arguments[at]
    if word == "--" then
      at = at + 1
      break
    elseif commands[word] and not command then
      command = word
    elseif word:find "^%-." and not is_commands_own(command, word) then
      word = word:gsub("^%-%-[%w_-]+", function(flag) -- torchrun takes underscores too.
        return (flag:gsub("_", "-"))
      end)
      local long = arguments[at + 1] and flags_with_values()[word]
      if long then
        at = at + 1
        word = long .. "=" .. arguments[at]
      elseif word == "-m" or word == "--module" or word == "--no-python" then
        command = command or "exec"
      end
      ours[#ours + 1] = word
    elseif command and command ~= "exec" then -- A command's options may follow its arguments.
      rest[#rest + 1] = word
    else
      break
    end
    at = at + 1
  end
  for i = at, #arguments do
    rest[#rest + 1] = arguments[i]
  end
  return command, ours, rest
end

---@param arguments string[]
---@return distrun.CommandLine? line
---@return string? err
function parser.parse(arguments)
  local command, ours, rest = split(arguments)
  -- argparse would be a good part of the start-up, so the two commonest lines do without it.
  if #ours == 0 then
    return { command = command, options = {}, flags = {}, rest = rest }
  end
  local flags = { nproc = #ours == 1 and ours[1]:match "^%-%-nproc=(.*)" or nil }
  if not flags.nproc then
    local parsed
    parsed, flags = build(command):pparse(ours)
    if not parsed then
      return nil, (flags:gsub("\n", "; "):gsub("; D", "; d"))
    end
    flags.env, flags.inject = flags.env[1] and flags.env, flags.inject[1] and flags.inject
  end
  local given, err = job_options.parse(flags, function(option)
    return option.short or flag_of(option)
  end)
  return given and { command = command, options = given, flags = flags, rest = rest }, err
end

---@param command? string
---@return string
function parser.help(command)
  -- argparse gives each spelling of an option with a value a line of its own.
  local help = build(command)
    :get_help()
    :gsub("\n +(%-%a) %u+, +([^\n]*)\n +(%-%S+ %u+)", function(short, text, long)
      return ("\n   %-24s%s"):format(short .. ", " .. long, text)
    end)
  return help .. "\n"
end

---@return string
function parser.version()
  return "distrun " .. native.version .. "\n"
end

return parser
