-- The ranks of a job, as a console talks to them.
local lazy = require "distrun.util.lazy"
local lists = require "distrun.util.lists"
local native = require "distrun.native"
local ranks = require "distrun.util.ranks"
local signal = require "distrun.process.signal"

local report_text = lazy "distrun.report.text"

-- How long a breakpoint waits for the other ranks before it opens without them.
local ARRIVAL_TIMEOUT = 0.3
-- A script's pcall may swallow one interruption, so they keep coming.
local INTERRUPT_EVERY, UNRESPONSIVE_AFTER = 0.1, 1

---What a console needs of its ranks.
---@class distrun.ConsoleRanks
---@field size integer
---@field present integer[] those that answer, sorted
---@field link? distrun.Link on which events may come while the user types
---@field has_failed? boolean one has died
---@field ask fun(self: any, request: distrun.ConsoleRequest, members: integer[]): table<integer, distrun.ConsoleAnswer>
---@field poll_events fun(self: any) takes in what has happened

---@class distrun.RankClient: distrun.ConsoleRanks
---@field job distrun.Job
---@field outcome distrun.Outcome
---@field screen distrun.Screen
---@field locations table<integer, string> of each rank's breakpoint
---@field ended integer
---@field answers table<integer, distrun.ConsoleAnswer>
---@field is_open? boolean
---@field is_interrupted? boolean
local RankClient = {}
RankClient.__index = RankClient

---@param job distrun.Job
---@param outcome distrun.Outcome
---@param screen distrun.Screen
---@return distrun.RankClient
function RankClient.new(job, outcome, screen)
  local fields =
    { job = job, outcome = outcome, screen = screen, size = #job.plan.ranks, link = job.link }
  fields.present, fields.locations, fields.answers, fields.ended = {}, {}, {}, 0
  for _, rank in ipairs(outcome.ranks) do
    if rank.pid or rank.is_lost then
      fields.ended = fields.ended + 1
    end
  end
  return setmetatable(fields, RankClient)
end

---@param rank integer
function RankClient:note_end(rank)
  local ended, index = self.outcome.ranks[rank + 1], lists.index_of(self.present, rank)
  self.ended = self.ended + 1
  if index then
    table.remove(self.present, index)
  end
  if index or ended.failure then
    self.has_failed = true
    local text = ended.failure and report_text.headline(ended.failure)
      or ("rank %d has ended"):format(rank)
    self.screen:write_error(
      ("distrun: %s%s\n"):format(
        text,
        next(self.locations) and "" or "; :restart starts all ranks afresh"
      )
    )
  end
end

---@param event distrun.Event
function RankClient:take(event)
  local topic = event.kind == "rank_event" and event.topic
  if event.kind == "output" then
    self.screen:relay(event.is_stderr and 2 or 1, event.bytes)
  elseif topic == "answer" then
    self.answers[event.rank] = event.value
  elseif topic == "console" then
    table.insert(self.present, event.rank)
    table.sort(self.present)
    self.locations[event.rank] = event.value
    if self.is_open then
      self.screen:write(
        ("rank %d has reached a breakpoint  %s\n"):format(event.rank, event.value or "")
      )
    end
  elseif event.kind == "status_done" and event.is_for_notice then
    self.outcome:take_statuses() -- The console shows no notices.
  else
    self.outcome:record(event)
  end
  if event.kind == "exited" then
    self:note_end(event.rank)
  elseif event.kind == "node_lost" then
    for i, rank in ipairs(self.outcome.ranks) do
      if rank.is_lost and self.job.plan.ranks[i].node_rank == event.node then
        self:note_end(rank.rank)
      end
    end
  end
end

---@param is_over fun(): boolean
---@param deadline? number
---@return boolean is_over false at the deadline
function RankClient:wait(is_over, deadline)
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

function RankClient:poll_events()
  local enough = native.now() + 0.05 -- a flood of output must leave the keyboard its turn
  self:wait(function()
    return native.now() > enough
  end, 0)
end

---Waits for the ranks to arrive, takes their output over, and stops the job's clocks.
function RankClient:open()
  self.job:send("console", { takes_output = true, pauses_clocks = false })
  self:wait(function()
    return #self.present + self.ended == self.size
  end, next(self.locations) and native.now() + ARRIVAL_TIMEOUT)
  self.job:send("console", { takes_output = true, pauses_clocks = true })
  self.is_open = true
end

---Lets the ranks go on.
function RankClient:close()
  self.job:send(
    "console",
    { takes_output = self.job.plan.layout.is_multi_world, pauses_clocks = false }
  )
  for _, rank in ipairs(self.present) do
    self.job:send("console_request", { rank = rank, request = { kind = "leave" } })
  end
end

---@param members integer[]
---@return integer[] those that are still to answer
function RankClient:find_silent(members)
  return lists.filter(members, function(rank)
    return not self.answers[rank] and lists.index_of(self.present, rank)
  end)
end

---Ctrl-C interrupts the ranks. If they do not react, the next one kills them.
---@param request distrun.ConsoleRequest
---@param members integer[]
---@return table<integer, distrun.ConsoleAnswer>
function RankClient:ask(request, members)
  local interrupted_at, is_warned, kills = nil, false, false
  local restore = signal.intercept {
    INT = function()
      self.screen:write(self.screen.is_terminal and "\n" or "") -- after the terminal's ^C
      interrupted_at = interrupted_at or native.now()
      kills = is_warned
      self.is_interrupted = true
    end,
  }
  self.answers = {}
  self.job:send("console", { takes_output = true, pauses_clocks = false })
  for _, rank in ipairs(members) do
    self.job:send("console_request", { rank = rank, request = request })
  end
  local tick = native.now() + INTERRUPT_EVERY
  local function is_over()
    return #self:find_silent(members) == 0 or native.now() >= tick
  end
  while not self:wait(is_over, tick) or #self:find_silent(members) > 0 do
    tick = native.now() + INTERRUPT_EVERY
    if kills then
      self.job:kill()
    elseif interrupted_at then
      for _, rank in ipairs(self:find_silent(members)) do
        self.job:signal(native.signals.INT, rank)
      end
    end
    if interrupted_at and not is_warned and native.now() - interrupted_at > UNRESPONSIVE_AFTER then
      is_warned = true
      local waiting = "distrun: still waiting for %s; another Ctrl-C kills all ranks\n"
      self.screen:write_error(waiting:format(ranks.label(self:find_silent(members))))
    end
  end
  self.job:send("console", { takes_output = true, pauses_clocks = true })
  restore()
  return self.answers
end

return RankClient
