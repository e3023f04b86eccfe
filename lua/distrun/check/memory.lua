-- The `memory` test of a check: each device's memory must hold a pattern, and must copy about as fast
-- as the memory of the other devices.
local dist = require "distrun"
local lists = require "distrun.util.lists"
local uv = require "luv"

local COPIES = 5
-- The full level fills this share of an accelerator's memory, or of what a host has free.
local FULL_SHARE = { cpu = 0.6, accelerator = 0.9 }
local BLOCK_BYTES = 2 ^ 24
local BLOCKS_PER_STEP = { cpu = 32, accelerator = 1024 }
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
---@param rank integer
local function blame_contents(session, rank)
  session:add_finding({ rank }, "memory", "its memory does not hold a pattern")
  session:exclude(rank)
end

---How much this rank should fill. Ranks that share a device divide it.
---@param session distrun.CheckSession
---@return number bytes
local function choose_full_size(session)
  local own = session.ranks[dist.rank() + 1]
  local sharers = lists.filter(session.ranks, function(each)
    return each.node == own.node and each.device == own.device
  end)
  if dist.device_type() ~= "cpu" then
    return FULL_SHARE.accelerator * dist.device_info().memory / #sharers
  end
  local limit = uv.get_constrained_memory()
  return FULL_SHARE.cpu
    * math.min(uv.get_free_memory(), limit > 0 and limit or math.huge)
    / #sharers
end

---Fills most of the memory with blocks that all differ, so that two addresses of one cell show too. Only
---then is each block read, inverted, and read again.
---@param session distrun.CheckSession
local function test_capacity(session)
  local count, per_step = 0, BLOCKS_PER_STEP[dist.device_type() == "cpu" and "cpu" or "accelerator"]
  local wanted = session:step("memory", "measuring memory", function()
    return { blocks = math.floor((session.options.fill or choose_full_size(session)) / BLOCK_BYTES) }
  end)
  for _, answer in pairs(wanted) do
    count = math.max(count, answer.blocks)
  end
  local blocks = {}
  local pattern, expected ---@type distrun.Tensor, distrun.Tensor
  local function is_intact(index, sign)
    return blocks[index]:equal(expected:copy(pattern):add(index):mul(sign):add(math.min(sign, 0)))
  end
  local passes = {
    function(index) -- Another process may hold some of the memory, which the hardware test reports.
      pattern = pattern or dist.arange(BLOCK_BYTES / 4, U32):mul(PATTERN_FACTOR)
      expected = expected or pattern:clone()
      if #blocks == index - 1 and index <= wanted[dist.rank()].blocks then
        local ok, block = pcall(pattern.clone, pattern)
        blocks[index] = ok and block:add(index) or nil
      end
      return true
    end,
    function(index)
      return not blocks[index] or is_intact(index, 1) and blocks[index]:mul(-1):add(-1)
    end,
    function(index)
      return not blocks[index] or is_intact(index, -1)
    end,
  }
  for number, pass in ipairs(passes) do
    for first = 1, count, per_step do
      local title = ("all memory, pass %d of 3, %d%%"):format(number, 100 * first / count)
      local answers = session:step("memory", title, function()
        for index = first, math.min(first + per_step - 1, count) do
          if not pass(index) then
            return { is_wrong = true }
          end
        end
        return { bytes = #blocks * BLOCK_BYTES }
      end)
      for rank, answer in pairs(answers) do
        session.ranks[rank + 1].memory_tested = answer.bytes
        if answer.is_wrong then
          blame_contents(session, rank)
        end
      end
    end
  end
  for _, block in ipairs(lists.union { blocks, { pattern, expected } }) do
    block:free()
  end
  dist.empty_cache()
end

---@param session distrun.CheckSession
return function(session)
  local bytes = session.options.memory --[[@as integer]]
  local best, slow, typical = session:time_each_rank("memory", function()
    return measure(bytes)
  end, function(rank, answer)
    if answer.is_wrong then
      blame_contents(session, rank)
    end
  end)
  for rank, seconds in pairs(best) do
    session.ranks[rank + 1].memory_gbps = bytes / seconds / 1e9
  end
  for _, rank in ipairs(slow) do
    session:add_slow_finding({ rank }, "memory", "its memory copies", bytes, best[rank], typical)
  end
  if session.options.level == "full" then
    test_capacity(session)
  end
end
