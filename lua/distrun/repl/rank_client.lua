-- The ranks of a job, as a console talks to them.
local codec = require "distrun.util.codec"
local lazy = require "distrun.util.lazy"
local lists = require "distrun.util.lists"
local native = require "distrun.native"
local ranks = require "distrun.util.ranks"
local signal = require "distrun.process.signal"

local report_text = lazy "distrun.report.text"

-- How long a breakpoint waits for the other ranks before it opens without them.
local GATHERING_SECONDS = 0.3
-- A script's pcall may swallow one interruption, so they keep coming.
local INTERRUPT_EVERY, UNRESPONSIVE_AFTER = 0.1, 1

---What a console needs of its ranks.
---@class distrun.ConsoleRanks
---@field size integer
---@field present integer[] those that answer, sorted
---@field link? distrun.Link on which news may come while the user types
---@field has_failed? boolean one has died
---@field ask fun(self: any, request: distrun.ConsoleRequest, members: integer[]): table<integer, distrun.ConsoleAnswer>
---@field attend fun(self: any) takes in what has happened

---@class distrun.RemoteRanks: distrun.ConsoleRanks
---@field job distrun.Job
---@field outcome distrun.Outcome
---@field screen distrun.Screen
---@field locations table<integer, string> of each rank's breakpoint
---@field ended integer
---@field answers table<integer, distrun.ConsoleAnswer>
---@field is_open? boolean
---@field is_interrupted? boolean
local Remote = {}
Remote.__index = Remote

---@param job distrun.Job
---@param outcome distrun.Outcome
---@param screen distrun.Screen
---@return distrun.RemoteRanks
function Remote.new(job, outcome, screen)
  local fields =
    { job = job, outcome = outcome, screen = screen, size = #job.plan.ranks, link = job.link }
  fields.present, fields.locations, fields.answers, fields.ended = {}, {}, {}, 0
  for _, rank in ipairs(outcome.ranks) do
    fields.ended = fields.ended + ((rank.pid or rank.is_lost) and 1 or 0)
  end
  return setmetatable(fields, Remote)
end

---@param rank integer
function Remote:note_end(rank)
  local ended, index = self.outcome.ranks[rank + 1], lists.index_of(self.present, rank)
  self.ended = self.ended + 1
  if index then
    table.remove(self.present, index)
  end
  if index or ended.failure then
    self.has_failed = true
    local news = ended.failure and report_text.headline(ended.failure)
      or ("rank %d has ended"):format(rank)
    self.screen:complain(
      ("distrun: %s%s\n"):format(
        news,
        next(self.locations) and "" or "; :restart starts all ranks afresh"
      )
    )
  end
end

---@param event distrun.Event
function Remote:take(event)
  local fields = event.fields
  local rank = tonumber(fields[1]) --[[@as integer]]
  if event.kind == "output" then
    self.screen:relay(rank, fields[2])
  elseif event.kind == "note" and fields[2] == "answer" then
    self.answers[rank] = codec.decode(fields[3])
  elseif event.kind == "note" and fields[2] == "console" then
    table.insert(self.present, rank)
    table.sort(self.present)
    self.locations[rank] = fields[3]:match ".+"
    if self.is_open then
      self.screen:say(("rank %d has reached a breakpoint  %s\n"):format(rank, fields[3]))
    end
  elseif event.kind == "surveyed" and fields[1] == "late" then
    self.outcome:take_sightings()
  else
    self.outcome:record(event)
    if event.kind == "exited" then
      self:note_end(rank)
    end
    for i, each in ipairs(event.kind == "lost" and self.outcome.ranks or {}) do
      if each.is_lost and self.job.plan.ranks[i].node_rank == rank then
        self:note_end(each.rank)
      end
    end
  end
end

---@param is_over fun(): boolean
---@param deadline? number
---@return boolean is_over false at the deadline
function Remote:wait(is_over, deadline)
  while not is_over() do
    local event = self.job:next_event(deadline)
    if not event then
      self.present = {}
      return true
    elseif event.kind == "deadline" then
      return false
    end
    self:take(event)
  end
  return true
end

function Remote:attend()
  local enough = native.now() + 0.05 -- a flood of output must leave the keyboard its turn
  self:wait(function()
    return native.now() > enough
  end, 0)
end

---Waits for the ranks to arrive, takes their output over, and stops the job's clocks.
function Remote:open()
  self.job:send("console", { true, false })
  self:wait(function()
    return #self.present + self.ended == self.size
  end, next(self.locations) and native.now() + GATHERING_SECONDS)
  self.job:send("console", { true, true })
  self.is_open = true
end

---Lets the ranks go on.
function Remote:close()
  self.job:send("console", { self.job.plan.has_company, false })
  for _, rank in ipairs(self.present) do
    self.job:send("run", { rank, codec.encode("repl", { kind = "leave" }) })
  end
end

---@param members integer[]
---@return integer[] those that are still to answer
function Remote:find_silent(members)
  local silent = {}
  for _, rank in ipairs(members) do
    silent[#silent + 1] = not self.answers[rank] and lists.index_of(self.present, rank) and rank
      or nil
  end
  return silent
end

---Ctrl-C interrupts the ranks. If they do not react, the next one kills them.
---@param request distrun.ConsoleRequest
---@param members integer[]
---@return table<integer, distrun.ConsoleAnswer>
function Remote:ask(request, members)
  local interrupted_at, is_warned, kills = nil, false, false
  local restore = signal.intercept {
    INT = function()
      self.screen:say(self.screen.is_terminal and "\n" or "") -- after the terminal's ^C
      interrupted_at, kills, self.is_interrupted = interrupted_at or native.now(), is_warned, true
    end,
  }
  self.answers = {}
  self.job:send("console", { true, false })
  for _, rank in ipairs(members) do
    self.job:send("run", { rank, codec.encode("repl", request) })
  end
  local tick = native.now() + INTERRUPT_EVERY
  local function is_over()
    return #self:find_silent(members) == 0 or native.now() >= tick
  end
  while not self:wait(is_over, tick) or #self:find_silent(members) > 0 do
    tick = native.now() + INTERRUPT_EVERY
    if kills then
      self.job:stop()
    elseif interrupted_at then
      for _, rank in ipairs(self:find_silent(members)) do
        self.job:interrupt(native.signals.INT, rank)
      end
    end
    if interrupted_at and not is_warned and native.now() - interrupted_at > UNRESPONSIVE_AFTER then
      is_warned = true
      local waiting = "distrun: still waiting for %s; another Ctrl-C kills all ranks\n"
      self.screen:complain(waiting:format(ranks.label(self:find_silent(members))))
    end
  end
  self.job:send("console", { true, true })
  restore()
  return self.answers
end

return Remote
