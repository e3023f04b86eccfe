-- Parsing the command line.
local bench_programs = require "distrun.cli.bench_programs"
local commands = require "distrun.cli.commands"
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"

local job_options = lazy "distrun.plan.options"
local lists = lazy "distrun.util.lists"
local mpirun = lazy "distrun.cli.mpirun"
local uv = lazy "luv"

local parser = {}

---@class distrun.CommandLine
---@field command? string
---@field options distrun.JobOptions
---@field flags table the switches and values that are not a job's options
---@field rest string[] the script or program, and its own arguments
---@field is_named_torchrun? boolean
---@field is_named_mpirun? boolean
---@field is_named_bench? boolean it was called by the name of another benchmark
---@field has_helped? boolean the help is printed, and nothing is to run
---@field folder? string that of mpirun's -wdir
---@field for_all_apps? string[] takes those of its words that belong to the first app's line
---@field roles? distrun.Role[] of several programs that form one world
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
  built:flag("--run-path", "Run a Python script, whatever its name.")
  built:flag("--dry-run", "Print where each rank would run, and start nothing.")
  if command and not commands[command].takes_program then
    built:flag("--json", "Print JSON.")
  end
  built:flag("--version", "Print the version.")
  built:flag("-h --help", "Print this help.")
  return built
end

---@class distrun.Spellings
---@field long table<string, string> the long flag for each spelling of one
---@field takes_value table<string, boolean> by long flag
---@field of_torchrun string[] the long flags that may be abbreviated

-- With these flags, torchrun is told how to run its program.
local PROGRAM_FLAGS = { "--module", "--no-python", "--run-path" }

local spellings ---@type distrun.Spellings?

---@return distrun.Spellings
local function list_spellings()
  local listed = {
    long = { ["-e"] = "--eval", ["--eval"] = "--eval", ["-m"] = "--module" },
    takes_value = { ["--eval"] = true },
    of_torchrun = { unpack(PROGRAM_FLAGS) },
  }
  for _, option in ipairs(job_options.SCHEMA) do
    local flag = flag_of(option)
    listed.takes_value[flag] = option.value ~= nil
    for _, spelling in ipairs { flag, option.short or flag, unpack(option.aliases or {}) } do
      listed.long[spelling] = flag
    end
    if option.is_torchruns then
      table.insert(listed.of_torchrun, flag)
    end
  end
  return listed
end

---Gives a flag its one long spelling. As in torchrun, it may have underscores, and it may be any start
---of one of torchrun's flags. One of our own flags wins over that, unless we go by torchrun's name.
---@param spelling string
---@param is_named_torchrun? boolean
---@return string? flag
---@return string? err
local function resolve_flag(spelling, is_named_torchrun)
  spellings = spellings or list_spellings()
  spelling = spelling:find "^%-%-" and spelling:gsub("_", "-") or spelling
  local exact = spellings.long[spelling]
  if exact and not is_named_torchrun or not spelling:find "^%-%-." then
    return exact or spelling
  end
  local matches = lists.filter(spellings.of_torchrun, function(flag)
    return flag:sub(1, #spelling) == spelling
  end)
  if #matches > 1 and not exact then
    return nil,
      ("option '%s' is ambiguous: it could be %s"):format(spelling, table.concat(matches, " or "))
  end
  return #matches == 1 and matches[1] or exact or spelling
end

---Makes one word of an option and its value, so that the value may start with a hyphen.
---@param arguments string[]
---@param at integer the option's index
---@param is_named_torchrun? boolean
---@return string? word
---@return integer|string last_index_or_err
local function read_option(arguments, at, is_named_torchrun)
  local spelling, value = arguments[at]:match "^([^=]*)(.*)$"
  local flag, err = resolve_flag(spelling, is_named_torchrun)
  if not flag then
    return nil, err --[[@as string]]
  elseif value == "" and assert(spellings).takes_value[flag] and arguments[at + 1] then
    return flag .. "=" .. arguments[at + 1], at + 1
  end
  return flag .. value, at
end

---Whether a word after the name of a command with options of its own is left to that command.
---@param command? string
---@param word string
---@param first? string the command's first argument
---@return boolean
local function is_commands_own(command, word, first)
  local flag = word:match("^[^=]*"):gsub("_", "-")
  local own_options = command and commands[command].own_options
  if command == "bench" and bench_programs.find(first) and word:find "^%-%a" then
    return true
  elseif not own_options or word:find "^%-n%d*$" or flag == "--dry-run" then
    return false
  end
  for _, option in ipairs(job_options.SCHEMA) do
    if flag == flag_of(option) or option.opposite and flag == "--no-" .. option.name then
      return own_options[flag] == true
    end
  end
  return true
end

---Scripts may have had these names before the commands did.
---@param name string a command's
---@return boolean
local function is_script_instead(name)
  return commands[name].yields_to_script == true and (uv.fs_stat(name) or {}).type == "file"
end

---Finds where the script's own arguments begin, which argparse cannot.
---@param arguments string[]
---@param line distrun.CommandLine which gets its command and the rest
---@return string[]? ours one word for each option
---@return string? err
local function split(arguments, line)
  local command, ours, rest, at = line.command, {}, line.rest, 1
  while arguments[at] do
    local word, translated, err = arguments[at], nil, nil
    if line.is_named_mpirun and word:find "^%-." then
      translated, err = mpirun.translate(arguments, at, ours, line)
    end
    if err then
      return nil, err
    elseif translated then
      at = translated
    elseif word == "--" then
      at = at + 1
      break
    elseif commands[word] and not command and not is_script_instead(word) then
      command = word
    elseif word:find "^%-." and not is_commands_own(command, word, rest[1]) then
      local option, last = read_option(arguments, at, line.is_named_torchrun)
      if not option then
        return nil, last --[[@as string]]
      elseif lists.index_of(PROGRAM_FLAGS, option) then
        command = command or "exec"
      end
      ours[#ours + 1], at = option, last --[[@as integer]]
    elseif command and not commands[command].takes_program then -- A command's options may follow its arguments.
      rest[#rest + 1] = word
    else
      break
    end
    at = at + 1
  end
  for i = at, #arguments do
    rest[#rest + 1] = arguments[i]
  end
  line.command = command
  return ours
end

---Building argparse's parser would be a tenth of a short job's time. So a line does without it if it
---has only a job's options, each given once and with its value.
---@param words string[] one for each option
---@return table? flags as argparse would give them
local function read_plain_options(words)
  local by_flag, flags = {}, {}
  for _, option in ipairs(job_options.SCHEMA) do
    by_flag[flag_of(option)] = option.value and not option.repeatable and option or nil
  end
  for _, word in ipairs(words) do
    local flag, value = word:match "^([^=]+)=(.+)$"
    local option = by_flag[flag]
    if not option or flags[option.name] then
      return nil
    end
    flags[option.name] = value
  end
  return flags
end

---@param arguments string[]
---@param line distrun.CommandLine which is filled in
---@return distrun.CommandLine? line
---@return string? err
local function parse_into(arguments, line)
  local ours, err = split(arguments, line)
  if not ours then
    return nil, err
  end
  if #ours == 0 then
    return line
  end
  local flags = read_plain_options(ours)
  if not flags then
    local parsed
    parsed, flags = build(line.command):pparse(ours)
    if not parsed then
      return nil, (flags:gsub("\n", "; "):gsub("; D", "; d"))
    end
    flags.env, flags.inject = flags.env[1] and flags.env, flags.inject[1] and flags.inject
  end
  local given
  given, err = job_options.parse(flags, function(option)
    return option.name == "nproc" and "-n" or flag_of(option)
  end)
  if not given then
    return nil, err
  end
  line.options, line.flags = given, flags
  return line
end

---@param arguments string[] with the name by which we were called at 0
---@return distrun.CommandLine? line
---@return string? err
function parser.parse(arguments)
  local name = (arguments[0] or ""):match "[^/]*$"
  if name ~= "mpirun" and name ~= "mpiexec" then
    local line = { options = {}, flags = {}, rest = {} }
    if name == "torchrun" then
      line.command, line.is_named_torchrun = "exec", true
    elseif bench_programs.find(name) then
      line.command, line.is_named_bench, line.rest[1] = "bench", true, name
    end
    return parse_into(arguments, line)
  end
  local apps, parts, for_all = {}, mpirun.split_apps(arguments), {}
  for i = #parts, 1, -1 do
    local line = { options = {}, flags = {}, rest = {}, command = "exec", is_named_mpirun = true }
    line.for_all_apps = i > 1 and for_all or nil
    local words = i > 1 and parts[i] or table.move(parts[1], 1, #parts[1], #for_all + 1, for_all)
    local err
    apps[i], err = parse_into(words, line)
    if err then
      return nil, err
    end
  end
  return mpirun.join_apps(apps)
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
