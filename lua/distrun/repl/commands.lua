-- The console's commands, which start with a colon.
local lazy = require "distrun.util.lazy"
local lists = require "distrun.util.lists"
local ranks = require "distrun.util.ranks"
local validate = require "distrun.util.validate"

local help = lazy "distrun.repl.help"
local rank_status = lazy "distrun.report.rank_status"
local script = lazy "distrun.rank.script"
local status_client = lazy "distrun.job.status_client"

local commands = {}

---@class distrun.ConsoleCommand
---@field name string
---@field usage string
---@field help string
---@field takes_code? string a pattern for its Lua, which may go on over several lines
---@field run fun(console: distrun.Console, argument: string): string? gives an error, if there is one

---@param console distrun.Console
---@param text string
---@return table<integer, true>? selected nil for all
---@return string? err
local function parse_ranks(console, text)
  local selected = text ~= "all" and ranks.parse(text) or nil
  if not selected and text ~= "all" then
    return nil, ("expected ranks like 0,2-5 or all, not %s"):format(validate.describe(text))
  end
  for rank in pairs(selected or {}) do
    if not lists.index_of(console.ranks.present, rank) then
      local reason = rank >= console.ranks.size and "the last rank is " .. console.ranks.size - 1
        or "see :status"
      return nil, ("rank %d is not here; %s"):format(rank, reason)
    end
  end
  return selected
end

---The ranks that are not at the console cannot be asked, so their rows come from the supervisor.
---@param client distrun.RankClient
---@return table<integer, distrun.Row>
local function describe_absent_ranks(client)
  local rows = {}
  for _, job in ipairs(status_client.list() or {}) do
    local statuses = job.id == client.job.plan.id and status_client.query(job)
    for _, status in ipairs(statuses or {}) do
      rows[status.rank] = rank_status.row(status)
    end
    job.link:close()
  end
  for _, rank in ipairs(client.outcome.ranks) do
    if rank.pid then
      rows[rank.rank] = { text = rank.failure and rank.failure.message or "ended" }
    end
  end
  return rows
end

---@param console distrun.Console
local function show_status(console)
  local client = console.ranks --[[@as distrun.RankClient]]
  local rows = {}
  if #client.present < client.size then
    rows = describe_absent_ranks(client)
  end
  for rank, answer in next, console:ask { kind = "status" } do
    rows[rank] = { text = answer.text }
  end
  console.screen:write(rank_status.format_rows(rows))
end

---@param console distrun.Console
---@param topic string
---@return string? err
local function show_help(console, topic)
  local lines = {}
  for _, command in ipairs(commands.ALL) do
    if topic == "" or topic == ":" .. command.name then
      lines[#lines + 1] = ("  %-18s%s\n"):format(command.usage, command.help)
    end
  end
  local text, err = table.concat(lines), nil
  if topic == "" then
    text = "An entry is Lua, and runs on every selected rank, with dist loaded.\n" .. text
  elseif text == "" then
    text, err = help.look_up(topic) --[[@as string]]
  end
  console.screen:write(text or "")
  return not text and err or nil
end

---@param ending distrun.ConsoleEnding
---@param at_breakpoint? boolean true if it works only at a breakpoint, and false if only in the REPL
---@return fun(console: distrun.Console): string?
local function end_with(ending, at_breakpoint)
  return function(console)
    if at_breakpoint ~= nil and at_breakpoint ~= console.is_breakpoint then
      return at_breakpoint and "this is no breakpoint"
        or "a job cannot be restarted from its breakpoint"
    end
    console.ending = ending
    return nil
  end
end

---@param steps integer
---@return fun(console: distrun.Console): string?
local function move_by(steps)
  return function(console)
    return console:move_frame(steps)
  end
end

---@type distrun.ConsoleCommand[]
commands.ALL = {
  {
    name = "on",
    usage = ":on RANKS CODE",
    help = "Run one entry on some ranks, like 0,2-3",
    takes_code = "^%S*%s*(.*)",
    run = function(console, argument)
      local listed, code = argument:match "^(%S*)%s*(.*)"
      local selected, err = parse_ranks(console, listed)
      return err or console:evaluate(code, { selected = selected or false })
    end,
  },
  {
    name = "ranks",
    usage = ":ranks RANKS|all",
    help = "Select the ranks for later entries",
    run = function(console, argument)
      local selected, err = parse_ranks(console, argument == "" and "all" or argument)
      if argument == "" then
        console.screen:write(ranks.label(console:selected_ranks()) .. "\n")
      elseif not err then
        console.selected = selected
      end
      return err
    end,
  },
  { name = "status", usage = ":status", help = "Show each rank's state", run = show_status },
  {
    name = "time",
    usage = ":time CODE",
    help = "Run an entry, and show how long it took",
    takes_code = ".*",
    run = function(console, code)
      return console:evaluate(code, { is_timed = true })
    end,
  },
  {
    name = "load",
    usage = ":load FILE",
    help = "Run a file as an entry",
    run = function(console, path)
      local source, err = script.read(path:match "^[\"'](.*)[\"']$" or path, {})
      local text = source and source.text:gsub("^\239\187\191", ""):gsub("^#", "--")
      return err or console:evaluate(text --[[@as string]], { name = assert(source).name })
    end,
  },
  {
    name = "restart",
    usage = ":restart",
    help = "Start all ranks afresh",
    run = end_with("restart", false),
  },
  { name = "where", usage = ":where", help = "Show the stack at a breakpoint", run = move_by(0) },
  { name = "up", usage = ":up", help = "Use the locals of the calling function", run = move_by(1) },
  { name = "down", usage = ":down", help = "Undo an :up", run = move_by(-1) },
  {
    name = "continue",
    usage = ":continue",
    help = "Go on from a breakpoint; so does Ctrl-D",
    run = end_with("continue", true),
  },
  {
    name = "help",
    usage = ":help [NAME]",
    help = "Show this, or explain a function, like all_reduce",
    run = show_help,
  },
  {
    name = "quit",
    usage = ":quit",
    help = "End the session, or at a breakpoint the job",
    run = end_with "quit",
  },
}

---@return string[]
function commands.names()
  local names = {}
  for i, command in ipairs(commands.ALL) do
    names[i] = command.name
  end
  return names
end

---A command may be abbreviated to any prefix that no other command has.
---@param name string
---@return distrun.ConsoleCommand? command
---@return string? err
function commands.find(name)
  local found = lists.filter(commands.ALL, function(command)
    return command.name:sub(1, #name) == name
  end)
  if found[2] then
    return nil, (":%s could be :%s or :%s"):format(name, found[1].name, found[2].name)
  end
  return found[1], validate.unknown("command", name, commands.names())
end

return commands
