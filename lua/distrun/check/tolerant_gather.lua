-- An all-gather through the store, which gives all surviving ranks the same result whichever ranks die
-- or hang. Each rank stores its answer. The first rank to arrive becomes the leader: it waits for the
-- other answers until a deadline, and publishes those that it has. Every rank uses that one result.
local dist = require "distrun"

local tolerant_gather = {}

local store = dist.store

-- The leader waits only this much longer for a rank that has been reported missing.
local MISSING_TIMEOUT = 1
local POLL_INTERVAL = 0.05
-- A leader may be lost too. Another rank then takes over, up to this many leaders in all.
local MOST_LEADERS = 3

---@param key string
---@param seconds number
---@return any value nil if the key is not set in time
local function try_get(key, seconds)
  local ok, result = pcall(store.get, store, key, { timeout = math.max(seconds, POLL_INTERVAL) })
  if ok then
    return result
  elseif result.kind ~= "timeout" then
    error(result, 0)
  end
  return nil
end

---@param key string
---@return boolean is_first true on only one of the ranks that call this function with the key
local function claim(key)
  return store:add(key, 1) == 1
end

---@param name string
---@param rank integer
---@return string
local function answer_key(name, rank)
  return ("%s %d"):format(name, rank)
end

---@param name string
---@param rank integer
---@return string
local function missing_key(name, rank)
  return ("%s missing %d"):format(name, rank)
end

---Tells the leader that a collective has already waited for this rank in vain, so that the leader does
---not wait the full time again.
---@param name string the name of the gather
---@param rank integer
function tolerant_gather.report_missing(name, rank)
  store:add(missing_key(name, rank), 1)
end

---The leader's part.
---@param name string
---@param members integer[]
---@param seconds number
---@return table<integer, table> answers by rank
local function collect(name, members, seconds)
  local answers = {}
  local common_deadline = dist.now() + seconds
  for _, rank in ipairs(members) do
    local deadline = common_deadline
    repeat
      answers[rank] = try_get(answer_key(name, rank), POLL_INTERVAL)
      if not answers[rank] and store:add(missing_key(name, rank), 0) > 0 then
        deadline = math.min(deadline, dist.now() + MISSING_TIMEOUT)
      end
    until answers[rank] or dist.now() > deadline
  end
  return answers
end

---@param name string the same on all ranks, and new for each gather
---@param members integer[]
---@param answer table this rank's answer
---@param seconds number how much later than the first rank a member may arrive
---@return table<integer, table> answers by rank; a member that did not arrive in time has none
function tolerant_gather.all_gather(name, members, answer, seconds)
  store:set(answer_key(name, dist.rank()), answer)
  local leader_timeout = seconds + 2 * MISSING_TIMEOUT + #members * POLL_INTERVAL
  for leader = 1, MOST_LEADERS do
    if claim(("%s leader %d"):format(name, leader)) then
      local answers = collect(name, members, seconds)
      -- An earlier leader may have been only slow, and just one result may ever be published.
      if claim(name .. " posted") then
        store:set(name, answers)
      end
    end
    local answers = try_get(name, leader_timeout)
    if answers then
      return answers
    end
  end
  error(("the ranks that led the gather '%s' were all lost"):format(name), 0)
end

return tolerant_gather
