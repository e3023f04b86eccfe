-- The loop of the REPL and of a breakpoint: it reads entries, has the ranks evaluate them, shows their
-- answers folded, and brings the ranks back in step after a failure.
local Scope = require "distrun.repl.scope"
local Screen = require "distrun.repl.screen"
local commands = require "distrun.repl.commands"
local exit_status = require "distrun.util.exit_status"
local lazy = require "distrun.util.lazy"
local lists = require "distrun.util.lists"
local native = require "distrun.native"
local ranks = require "distrun.util.ranks"

local RankClient = lazy "distrun.repl.rank_client"
local duration = lazy "distrun.util.duration"
local help = lazy "distrun.repl.help"

local console = {}

---@alias distrun.ConsoleEnding "quit"|"continue"|"restart"

---@class distrun.Console
---@field ranks distrun.ConsoleRanks
---@field screen distrun.Screen
---@field is_breakpoint boolean
---@field selected? table<integer, true> nil for all
---@field has_failed? boolean some entry has failed
---@field ending? distrun.ConsoleEnding
---@field signal? integer the signal that has ended it
local Console = {}
Console.__index = Console

local ENTRY = "=(entry)"
local exit = os.exit -- We keep the real one, since a suite of tests replaces it.
local requests = 0
local warned = {} ---@type table<string, true>

---@param request distrun.ConsoleRequest
---@param members? integer[] by default all that are present
---@return table<integer, distrun.ConsoleAnswer>
function Console:ask(request, members)
  requests = requests + 1
  request.number, request.present = requests, members or { unpack(self.ranks.present) }
  return self.ranks:ask(request, request.present)
end

---@param selected? table<integer, true>|false false for all
---@return integer[]
function Console:selected_ranks(selected)
  if selected == nil then
    selected = self.selected
  end
  return lists.filter(self.ranks.present, function(rank)
    return not selected or selected[rank]
  end)
end

---A rank that has finished the entry waits for the others. So a call that only some ranks make shows
---as a deadlock, which is reworded here.
---@param failure distrun.Failure
---@param answers table<integer, distrun.ConsoleAnswer>
---@return string
local function describe_failure(failure, answers)
  local missing = {}
  if failure.kind == "deadlock" then
    missing = lists.filter(failure.ranks, function(rank)
      local own = (answers[rank] or {}).failure
      return not own or own.kind ~= "deadlock"
    end)
  end
  if missing[1] then
    return ("error: %s needs %s, which did not make this call"):format(
      failure.call,
      ranks.label(missing)
    )
  elseif failure.kind == "interrupted" then
    return failure.call and "interrupted in " .. failure.call or failure.message
  end
  local frames = (failure.traceback or "")
    :gsub("\n  %[C%][^\n]*", "")
    :gsub("(%(entry%):%d+: in main chunk).*", "%1")
  return "error: " .. failure.message .. (frames:find "\n.*\n" and "\n" .. frames or "")
end

---@param texts table<integer, string>
---@param answers? table<integer, distrun.ConsoleAnswer> whose fingerprints must be equal too
---@return string
local function fold(texts, answers)
  local keys, lines, shown = {}, {}, {}
  for rank, text in next, texts do
    keys[rank] = text .. (answers and answers[rank].fingerprint or "")
  end
  for i, row in ipairs(ranks.fold(keys)) do
    local tag, text = "[" .. ranks.format(row.ranks) .. "] ", texts[row.ranks[1]]
    local remark = shown[text] and "   (differs in what is not shown)" or ""
    shown[text] = true
    lines[i] = tag .. text:gsub("\n", "\n" .. (" "):rep(#tag)) .. remark .. "\n"
  end
  return table.concat(lines)
end

---@param answers table<integer, distrun.ConsoleAnswer>
---@return string
local function describe_times(answers)
  local format, least, most, slowest = duration.format, math.huge, 0, nil
  for rank, answer in pairs(answers) do
    least = math.min(least, answer.seconds or least)
    if (answer.seconds or 0) > most then
      most, slowest = assert(answer.seconds), rank
    end
  end
  local spread = least < most
      and (" on rank %d, and at least %s on all"):format(slowest, format(least))
    or ""
  return slowest and ("time: %s%s\n"):format(format(most), spread) or ""
end

---@param text string
---@param options {name: string?, selected: table<integer, true>|false|nil, is_timed: boolean?}
---@return string? err
function Console:evaluate(text, options)
  local name, selected = options.name or ENTRY, {}
  local compiles, syntax_error = Scope.check(text, name)
  for _, rank in ipairs(self:selected_ranks(options.selected)) do
    selected[rank] = true
  end
  if not compiles or not next(selected) then
    return syntax_error or "no selected rank is left; see :status"
  end
  local answers = self:ask { kind = "evaluate", text = text, name = name, selected = selected }
  local values, errors, needs_recovery = {}, {}, false
  for rank, answer in next, answers do
    values[rank], errors[rank] =
      answer.text, answer.failure and describe_failure(answer.failure, answers)
    needs_recovery = needs_recovery or answer.needs_recovery or false
  end
  self.screen:write(fold(values, answers) .. (options.is_timed and describe_times(answers) or ""))
  self.screen:write_error(fold(errors))
  self.has_failed = self.has_failed or next(errors) ~= nil
  -- Ranks that are not at a breakpoint would be left behind in the old gates.
  if needs_recovery and (not self.is_breakpoint or #self.ranks.present == self.ranks.size) then
    self:ask { kind = "recover" }
  end
  return nil
end

---Moves each rank up or down the stack of a breakpoint, and shows where it is.
---@param steps integer with 0, it shows the whole stack
---@return string? err
function Console:move_frame(steps)
  if not self.is_breakpoint then
    return "this is no breakpoint"
  end
  local answers, texts = self:ask { kind = "frame", steps = steps }, {}
  for rank, answer in next, answers do
    texts[rank] = answer.text
  end
  self.screen:write(fold(texts))
  return nil
end

---@param line string up to the cursor
---@return string[] names
function Console:find_names(line)
  local known = line:find "^%s*:%a*$" and commands.names()
    or line:find "^%s*:h%a*%s+[%w_.:]*$" and help.topics()
  if known then
    local start = line:match "[%w_]*$"
    return lists.filter(known, function(name)
      return name:sub(1, #start) == start
    end)
  end
  local rank = self:selected_ranks()[1]
  local answer = rank and self:ask({ kind = "complete", text = line }, { rank })[rank]
  return answer and answer.names or {}
end

---@param line string up to the cursor
---@return string addition what all the names that fit have in common. If that is nothing, they are listed
function Console:complete(line)
  local names, start = self:find_names(line), line:match "[%w_]*$"
  local common, rows = names[1] or start, {}
  for _, name in ipairs(names) do
    while name:sub(1, #common) ~= common do
      common = common:sub(1, -2)
    end
    if rows[1] and #rows[#rows] + #name < 78 then
      rows[#rows] = rows[#rows] .. "  " .. name
    else
      rows[#rows + 1] = name
    end
  end
  if common == start and names[2] then
    self.screen:write(table.concat(rows, "\n") .. "\n")
  end
  return common:sub(#start + 1)
end

---@param entry string
---@return boolean
local function is_incomplete(entry)
  local name, argument = entry:match "^%s*:(%a+)%s*(.*)"
  local pattern = name and (commands.find(name) or {}).takes_code
  local code = pattern and argument:match(pattern) or not name and entry
  return code and select(3, Scope.check(code, ENTRY)) or false
end

---@return string? entry nil at the end
function Console:read_entry()
  local lines = {}
  repeat
    local listed = ranks.format(self:selected_ranks())
    local prompt = ("%s[%s]> "):format(self.is_breakpoint and "break" or "distrun", listed)
    local line, signal = self.screen:read(
      lines[1] and ("%" .. #prompt .. "s"):format "...> " or prompt,
      self.ranks,
      function(typed)
        return self:complete(typed)
      end
    )
    self.signal = signal
    if signal or line == nil and not lines[1] then
      return nil
    elseif line == false then
      return ""
    end
    lines[#lines + 1] = line
  until not line or not is_incomplete(table.concat(lines, "\n"))
  return table.concat(lines, "\n")
end

---@param entry string
---@return string? err
function Console:perform(entry)
  local name, argument = entry:match "^%s*:(%a+)%s*(.-)%s*$"
  if not name then
    return entry:find "%S" and self:evaluate(entry, {}) or nil
  end
  local command, err = commands.find(name)
  if not command then
    return err
  end
  return command.run(self, argument)
end

---@return distrun.ConsoleEnding
function Console:run()
  local client = self.ranks --[[@as distrun.RankClient]]
  while not self.ending do
    local entry = self:read_entry()
    local err = entry and self:perform(entry)
    if err then
      self.has_failed = true
      self.screen:write_error("error: " .. err .. "\n")
    end
    if client.is_interrupted then -- The rest of a pasted block, or of piped input, must not run.
      native.discard_input()
      client.is_interrupted = false
      self.signal = not self.screen.is_terminal and native.signals.INT or nil
    end
    if self.signal or not entry or self.is_breakpoint and #self.ranks.present == 0 then
      self.ending = self.is_breakpoint and not self.signal and "continue" or "quit"
    end
  end
  self.screen:end_line()
  return self.ending
end

---@param screen distrun.Screen
---@param location string
---@return boolean
local function can_stop(screen, location)
  if not screen.is_terminal and not warned[location] then
    warned[location] = true
    screen:write_error(
      ("distrun: warning: %s: there is no terminal, so the breakpoint is skipped\n"):format(
        location
      )
    )
  end
  return screen.is_terminal
end

---@param self distrun.Console
---@param locations table<integer, string>
local function announce_breakpoint(self, locations)
  for _, row in ipairs(ranks.fold(locations)) do
    self.screen:write(
      ("breakpoint at %s on %s; :continue goes on, and :help explains\n"):format(
        row.text,
        ranks.label(row.ranks)
      )
    )
  end
end

---Takes a job over from the moment that one of its ranks asks for a console.
---@param job distrun.Job
---@param outcome distrun.Outcome
---@param event distrun.Event that rank's request
---@return distrun.Console finished
function console.on_job(job, outcome, event)
  local location = event.value or ""
  local screen = Screen.new(location ~= "")
  local client = RankClient.new(job, outcome, screen)
  local self =
    setmetatable({ ranks = client, screen = screen, is_breakpoint = location ~= "" }, Console)
  client:take(event)
  if not self.is_breakpoint or can_stop(screen, location) then
    client:open()
    announce_breakpoint(self, client.locations)
    self:run()
  end
  self.has_failed = self.has_failed or client.has_failed
  if self.is_breakpoint and self.ending == "quit" then
    job.stopped_by = self.signal or native.signals.TERM
    job:send("console", { takes_output = false, pauses_clocks = false })
    job:stop(job.stopped_by, not self.signal and "quit" or nil)
  else
    client:close()
  end
  return self
end

---The console of a breakpoint in a script without a supervisor. It runs as a coroutine beside the rank's loop, which
---must stay on the script's stack to reach its locals.
---@param location string
---@param complete fun(line: string): string[] called from inside the editor, which cannot yield
---@return fun(answer: distrun.ConsoleAnswer?): distrun.ConsoleRequest
function console.in_this_process(location, complete)
  local own = { size = 1, present = { 0 }, poll_events = function() end }
  function own.ask(_, request)
    return {
      [0] = request.kind == "complete" and { names = complete(request.text) }
        or coroutine.yield(request),
    }
  end
  local self =
    setmetatable({ ranks = own, screen = Screen.new(true), is_breakpoint = true }, Console)
  return coroutine.wrap(function()
    if can_stop(self.screen, location) then
      announce_breakpoint(self, { [0] = location })
      if self:run() == "quit" then
        exit(exit_status.of_signal(self.signal or native.signals.TERM))
      end
    end
    return { kind = "leave" }
  end)
end

return console
