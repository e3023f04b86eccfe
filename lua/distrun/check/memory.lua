-- The `memory` test of a check: each device's memory must hold a pattern, and must copy about as fast
-- as the memory of the other devices.
local dist = require "distrun"
local lists = require "distrun.util.lists"

local COPIES = 5
local RETRIES = 3
local U32 = { dtype = "u32" }
-- Word i holds i times this factor. The factor is odd, so all words differ, and it is large, so they
-- differ in their high bits too.
local PATTERN_FACTOR = 2654435761

---Copies one half of the bytes to the other half several times, and checks the result.
---@param bytes integer
---@return {seconds: number, is_wrong: boolean}
local function measure(bytes)
  local count = math.floor(bytes / 8)
  local source = dist.arange(count, U32):mul(PATTERN_FACTOR)
  local target = dist.zeros(count, U32)
  local best = math.huge
  for _ = 1, COPIES do
    dist.synchronize()
    local started = dist.now()
    target:copy(source)
    dist.synchronize()
    best = math.min(best, dist.now() - started)
  end
  local holds = target:equal(source)
  -- Invert every bit of the source, as -x - 1. A word plus its inverse plus 1 must then wrap to 0.
  target:add(source:mul(-1):add(-1)):add(1)
  holds = holds and target:max() == 0
  source:free()
  target:free()
  return { seconds = best, is_wrong = not holds }
end

---@param session distrun.CheckSession
return function(session)
  local bytes = session.options.memory --[[@as integer]]
  local best = {} ---@type table<integer, number> each rank's best time

  ---@param title string
  ---@param ranks integer[] the ranks that measure
  local function test(title, ranks)
    local answers = session:step("memory", title, function()
      if lists.index_of(ranks, dist.rank()) then
        return measure(bytes)
      end
      return nil
    end)
    for rank, answer in pairs(answers) do
      if answer.seconds then
        best[rank] = math.min(answer.seconds, best[rank] or math.huge)
        session.ranks[rank + 1].memory_gbps = bytes / best[rank] / 1e9
      end
      if answer.is_wrong then
        session:add_finding({ rank }, "memory", "its memory does not hold a pattern")
        session:exclude(rank)
      end
    end
  end

  test("testing memory", session:copy_active())
  local times = {}
  for _, seconds in pairs(best) do
    times[#times + 1] = seconds
  end
  local typical = session.typical_time(times) or 0
  local function find_slow_ranks()
    return lists.filter(session.active, function(rank)
      return best[rank] and session:is_slow(best[rank], typical)
    end)
  end

  for _ = 1, RETRIES do
    local slow = find_slow_ranks()
    if #slow == 0 then
      return
    end
    test("testing memory again", slow)
  end
  for _, rank in ipairs(find_slow_ranks()) do
    session:add_slow_finding({ rank }, "memory", "its memory copies", bytes, best[rank], typical)
  end
end
