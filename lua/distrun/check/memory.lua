-- A device's memory should hold a pattern, and be about as fast as the others'.
local dist = require "distrun"

local COPIES, RETRIES = 5, 3
local WORDS = { dtype = "u32" }
local SCATTER = 2654435761 -- odd, so that every word differs, in high bits too

---@param bytes integer
---@return {seconds: number, is_wrong: boolean}
local function measure(bytes)
  local count = math.floor(bytes / 8)
  local source, target = dist.arange(count, WORDS):mul(SCATTER), dist.zeros(count, WORDS)
  local best = math.huge
  for _ = 1, COPIES do
    dist.synchronize()
    local started = dist.now()
    target:copy(source)
    dist.synchronize()
    best = math.min(best, dist.now() - started)
  end
  -- With every bit of one side turned over, each pair of words adds up to all ones.
  local holds = target:equal(source)
  target:add(source:mul(-1):add(-1)):add(1)
  holds = holds and target:max() == 0
  source:free()
  target:free()
  return { seconds = best, is_wrong = not holds }
end

---@param exam distrun.Examination
return function(exam)
  local bytes = exam.options.memory --[[@as integer]]
  local best, times = {}, {}
  local function test(title, chosen)
    local answers = exam:step("memory", title, function()
      return (not chosen or chosen[dist.rank()]) and measure(bytes) or nil
    end)
    for rank, answer in pairs(answers) do
      best[rank] = answer.seconds and math.min(answer.seconds, best[rank] or math.huge)
        or best[rank]
      exam.ranks[rank + 1].memory_gbps = best[rank] and bytes / best[rank] / 1e9
      if answer.is_wrong then
        exam:find({ rank }, "memory", "its memory does not hold a pattern")
        exam:dismiss(rank)
      end
    end
  end
  test "testing memory"
  for _, seconds in pairs(best) do
    times[#times + 1] = seconds
  end
  local typical = exam.typical(times) or 0
  for try = 0, RETRIES do
    local slow = {}
    for _, rank in ipairs(exam.present) do
      slow[rank] = best[rank] and exam:is_slow(best[rank], typical) or nil
      if slow[rank] and try == RETRIES then
        exam:find_slow({ rank }, "memory", "its memory copies", bytes, best[rank], typical)
      end
    end
    if next(slow) and try < RETRIES then
      test("testing memory again", slow)
    end
  end
end
