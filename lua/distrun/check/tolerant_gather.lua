-- Gives the ranks that are left the same view of what each has found, whichever of them die or hang.
-- The first to arrive waits for the others, and posts what it has got as the truth.
local dist = require "distrun"

local roll_call = {}

local store = dist.store
-- A rank that a partner has missed gets this much longer.
local LAST_CHANCE_SECONDS, LOOK_SECONDS = 1, 0.05
local LEADERS = 3

---@param key string
---@param seconds number
---@return any
local function look(key, seconds)
  local found, value = pcall(store.get, store, key, { timeout = math.max(seconds, LOOK_SECONDS) })
  return found and value or value.kind ~= "timeout" and error(value, 0) or nil
end

---Spares the others most of the wait for a rank that a collective has already waited for.
---@param name string
---@param rank integer
function roll_call.report_missing(name, rank)
  store:add(("%s missing %d"):format(name, rank), 1)
end

---@param name string
---@param members integer[]
---@param seconds number
---@return table<integer, table>
local function gather(name, members, seconds)
  local answers, deadline = {}, dist.now() + seconds
  for _, rank in ipairs(members) do
    local own_deadline = deadline
    repeat
      answers[rank] = look(("%s %d"):format(name, rank), 0)
      if not answers[rank] and store:add(("%s missing %d"):format(name, rank), 0) > 0 then
        own_deadline = math.min(own_deadline, dist.now() + LAST_CHANCE_SECONDS)
      end
    until answers[rank] or dist.now() > own_deadline
  end
  return answers
end

---@param name string new for each roll call
---@param members integer[]
---@param answer table this rank's
---@param seconds number how much later than the first a member may be
---@return table<integer, table> answers by rank, without those of the absent
function roll_call.take(name, members, answer, seconds)
  store:set(("%s %d"):format(name, dist.rank()), answer)
  for term = 1, LEADERS do -- the one that leads may be lost too
    if store:add(("%s leader %d"):format(name, term), 1) == 1 then
      local answers = gather(name, members, seconds)
      if store:add(name .. " posted", 1) == 1 then
        store:set(name, answers)
      end
    end
    local answers = look(name, seconds + 2 * LAST_CHANCE_SECONDS + #members * LOOK_SECONDS)
    if answers then
      return answers
    end
  end
  error(("the ranks that led the roll call '%s' were all lost"):format(name), 0)
end

return roll_call
