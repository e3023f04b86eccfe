-- Which ranks of a world are inside MPI, and the failures that follow from that. An MPI library cannot
-- see these failures itself, and would wait for ever.
local defaults = require "distrun.util.defaults"
local duration = require "distrun.util.duration"
local native = require "distrun.native"
local ranks = require "distrun.util.ranks"

---A rank may run several MPI programs in turn, so its calls of MPI_Init are counted.
---@class distrun.MpiState
---@field plan distrun.Plan
---@field inits table<integer, integer> by rank
---@field is_inside table<integer, true> by rank
---@field most_inits integer
---@field arrived integer the ranks that have made that many
---@field waiting_since? number when the first of them did, until all have
---@field next_notice number after so many seconds of that wait
---@field left_early? integer the rank with the fewest, among those that have exited with status 0
local MpiState = {}
MpiState.__index = MpiState

local HINT = "; if the ranks are not one MPI program, give --pmi none"

---@param plan distrun.Plan
---@return distrun.MpiState
function MpiState.new(plan)
  local fields =
    { plan = plan, inits = {}, is_inside = {}, most_inits = 0, arrived = 0, next_notice = 0 }
  return setmetatable(fields, MpiState)
end

---@param kind string
---@param culprits integer[]
---@param format string
---@param ... any
---@return distrun.Failure
local function new_failure(kind, culprits, format, ...)
  return { kind = kind, ranks = culprits, message = format:format(ranks.label(culprits), ...) }
end

---@param has_called boolean
---@return integer[] ranks those that have made the latest call of MPI_Init, or the others
function MpiState:list(has_called)
  local found = {}
  for rank = 0, #self.plan.ranks - 1 do
    if (self.inits[rank] == self.most_inits) == has_called then
      found[#found + 1] = rank
    end
  end
  return found
end

---@return distrun.Failure?
function MpiState:check_left_early()
  local rank = self.left_early
  if not rank or (self.inits[rank] or 0) == self.most_inits then
    return nil
  end
  self.left_early, self.waiting_since = nil, nil
  local text = "%s exited without calling MPI_Init, in which other ranks wait for it%s"
  return new_failure("peer_exited", { rank }, text, HINT)
end

---@param rank integer
---@return distrun.Failure?
function MpiState:note_init(rank)
  self.inits[rank], self.is_inside[rank] = (self.inits[rank] or 0) + 1, true
  if self.inits[rank] > self.most_inits then
    self.most_inits, self.arrived, self.waiting_since = self.inits[rank], 0, native.now()
    self.next_notice = self.plan.options.notice or defaults.NOTICE
  end
  self.arrived = self.arrived + (self.inits[rank] == self.most_inits and 1 or 0)
  if self.arrived == #self.plan.ranks then
    self.waiting_since = nil
  end
  return self:check_left_early()
end

---@param event distrun.Event an mpi_request
---@return distrun.Failure?
function MpiState:take_request(event)
  if event.request == "init" then
    return self:note_init(event.rank)
  elseif event.request == "finalize" then
    self.is_inside[event.rank] = nil
    return nil
  elseif event.request == "spawn" then
    local text = "%s called MPI_Comm_spawn, but distrun cannot add processes to a job"
    return new_failure("exit", { event.rank }, text)
  end
  local failure =
    new_failure("exit", { event.rank }, "%s aborted MPI with the code %d", event.status)
  failure.exit_code = event.status % 256 ~= 0 and event.status % 256 or 1
  return failure
end

---@param rank integer one that has exited with status 0, and by itself
---@return distrun.Failure?
function MpiState:take_exit(rank)
  if self.is_inside[rank] then
    return new_failure("peer_exited", { rank }, "%s exited without calling MPI_Finalize")
  elseif not self.left_early or (self.inits[rank] or 0) < (self.inits[self.left_early] or 0) then
    self.left_early = rank
  end
  return self:check_left_early()
end

---@return number timeout for the ranks to come to MPI_Init
function MpiState:timeout()
  local timeout = self.plan.options.timeout or defaults.TIMEOUT
  return timeout > 0 and timeout or math.huge
end

---@return number time at which `poll` has something to say
function MpiState:deadline()
  local notice = self.next_notice > 0 and self.next_notice or math.huge
  return (self.waiting_since or math.huge) + math.min(notice, self:timeout())
end

---@return string? notice
---@return distrun.Failure? failure
function MpiState:poll()
  if native.now() < self:deadline() then
    return nil
  end
  local text = "%s did not call MPI_Init within %s of %s%s"
  local is_over = native.now() - self.waiting_since >= self:timeout()
  local waited = duration.format(is_over and self:timeout() or self.next_notice)
  local failure =
    new_failure("timeout", self:list(false), text, waited, ranks.label(self:list(true)), HINT)
  if is_over then
    self.waiting_since = nil
    return nil, failure
  end
  self.next_notice = 2 * self.next_notice
  return ("distrun: still waiting: %s\n"):format(failure.message)
end

return MpiState
