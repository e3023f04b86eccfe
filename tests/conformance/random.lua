-- A seeded sequence of calls on several groups, some of them async. Its options are `seed`, `steps`,
-- `bits` (counts are below 2^bits) and `before_step`, which must not draw random numbers.
local cases = require "conformance.cases"
local dist = require "distrun"
local reference = require "conformance.reference"

local REDUCTIONS, COPIES, PLACEMENTS = cases.REDUCTIONS, cases.COPIES, cases.PLACEMENTS
local size = dist.world_size()

local function pick(list)
  return list[math.random(#list)]
end

-- Every rank draws the same numbers, whether or not it takes part in a step.
local function random_case(bits)
  local dtype = pick(reference.DTYPES)
  return {
    dtype = dtype,
    op = reference.OPS[math.random(reference.is_real(dtype) and 5 or 4)],
    count = math.floor(2 ^ (math.random() * bits)) - 1,
    root = math.random(0, 1000),
    uneven = math.random(2) == 1,
    -- Ranks need not agree on these.
    placement = PLACEMENTS[(math.random(3) + math.random(0, 1) * dist.rank()) % 3 + 1],
    async = (math.random(2) + math.random(0, 1) * dist.rank()) % 2 == 0 or nil,
    foreign = (math.random(5) + dist.rank()) % 5 == 0 and dist.device() == "cpu",
  }
end

local function random_group()
  local members = { math.random(size) - 1 }
  for rank = 0, size - 1 do
    if math.random(2) == 1 and rank ~= members[1] then
      members[#members + 1] = rank
    end
  end
  return dist.new_group(members) or false
end

return function(options)
  math.randomseed(options.seed)
  local steps = options.steps
  local alone = dist.new_group { dist.rank() }
  local names = { "barrier", unpack(COPIES) }
  table.move(REDUCTIONS, 1, #REDUCTIONS, #names + 1, names)
  local groups =
    { dist.world(), dist.world():split(0, -dist.rank()), random_group(), random_group() }
  local unfinished = {}
  for step = 1, steps do
    local name, case, group = pick(names), random_case(options.bits or 17), pick(groups)
    -- A rank looks up the source line of its first calls in each interval, and those calls never
    -- take the fast path. These barriers use up the lookups, on two ranks out of three.
    if (options.seed + dist.rank()) % 3 ~= 0 then
      for _ = 1, 300 do
        alone:barrier()
      end
    end
    if options.before_step then
      options.before_step(step)
    end
    if group then
      case.group, case.root = group, case.root % group:size()
      local finish = cases.start(name, case)
      if case.async then
        table.insert(unfinished, 1, finish)
      else
        finish()
      end
    end
    if math.random(20) == 1 then -- pending work goes on in a group that has been freed
      local slot = math.random(3, 4)
      if groups[slot] then
        groups[slot]:free()
      end
      groups[slot] = random_group()
    end
    if math.random(6) == 1 or step == steps then
      for _, finish in ipairs(unfinished) do -- the latest first
        finish()
      end
      unfinished = {}
    end
  end
end
