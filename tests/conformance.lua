-- The conformance suite, for any backend and any number of ranks:
--   distrun -n RANKS --backend NAME tests/conformance.lua [matrix | random SEED STEPS | tensors]
-- "matrix" checks every collective, dtype and op against the reference, in place and out of place,
-- on both sides of each size at which the backend changes its algorithm. "random" checks a seeded
-- sequence of calls on several groups, some of them async. "tensors" holds the device's local
-- operations to the CPU's. Rank 0 prints how many calls it checked.
local calls = require "conformance.calls"
local dist = require "distrun"
local native = require "distrun.native"
local reference = require "conformance.reference"

local REDUCTIONS = { "all_reduce", "reduce", "reduce_scatter" }
local COPIES = { "broadcast", "all_gather", "gather", "scatter", "all_to_all", "sendrecv", "send" }
local PLACEMENTS = { "in place", "out", "new" }
-- In these the switch is met by the whole input, which has a part for each rank.
local HAS_PARTS = { reduce_scatter = true, scatter = true, all_to_all = true }
local TAKES_COUNTS = { all_gather = true, gather = true, all_to_all = true }
-- Past this, one op and two dtypes stand for the rest, to keep the suite short.
local LARGE_BYTES = 2 ^ 20

local size, checked = dist.world_size(), 0
local switches = native.backend_switches(dist.backend(), size)

local function counts_for(name, dtype)
  local counts = { [0] = true, true, [3] = true, [4097] = true }
  for _, bytes in ipairs(switches) do
    local count = bytes / reference.size(dtype)
    count = math.floor(count / (HAS_PARTS[name] and bytes <= LARGE_BYTES and size or 1))
    counts[count], counts[count + 1] = true, true
  end
  return counts
end

local function check(name, case)
  checked = checked + 1
  case.name, case.group, case.root = name, case.group or dist.world(), case.root or checked % size
  case.coarse = dist.backend() ~= "shm" and name:find "reduce" ~= nil -- only shm promises an order
  return calls[name](case)
end

local function check_sizes(name, dtype, op)
  for count in pairs(counts_for(name, dtype)) do
    local bytes = count * reference.size(dtype)
    local is_chosen = (dtype == "f32" or dtype == "u8") and (op or "sum") == "sum"
    local is_large = bytes > LARGE_BYTES
    if
      not is_large
      or is_chosen
        and (name == "all_reduce" or name == "reduce" or name == "broadcast" or size <= 3)
    then
      for index, placement in ipairs(PLACEMENTS) do
        local function variant(extra)
          extra.dtype, extra.op, extra.count, extra.placement = dtype, op, count, placement
          check(name, extra)()
        end
        variant {}
        if is_chosen and not is_large then
          variant { async = true, uneven = TAKES_COUNTS[name] }
          variant {
            foreign = dist.device() == "cpu" and (dist.rank() + index) % 3 ~= 0,
            uneven = TAKES_COUNTS[name] and index > 1,
          }
        end
      end
    end
  end
end

local function matrix()
  check("barrier", {})()
  for _, dtype in ipairs(reference.DTYPES) do
    for _, name in ipairs(COPIES) do
      check_sizes(name, dtype)
    end
    for _, op in ipairs(reference.OPS) do
      for _, name in ipairs((op ~= "avg" or reference.is_real(dtype)) and REDUCTIONS or {}) do
        check_sizes(name, dtype, op)
      end
    end
  end
end

local function pick(list)
  return list[math.random(#list)]
end

-- Every rank draws the same numbers, whether or not it takes part in a step.
local function random_case()
  local dtype = pick(reference.DTYPES)
  return {
    dtype = dtype,
    op = reference.OPS[math.random(reference.is_real(dtype) and 5 or 4)],
    count = math.floor(2 ^ (math.random() * 17)) - 1,
    root = math.random(0, 1000),
    uneven = math.random(2) == 1,
    -- Ranks need not agree on these.
    placement = PLACEMENTS[(math.random(3) + math.random(0, 1) * dist.rank()) % 3 + 1],
    async = (math.random(2) + math.random(0, 1) * dist.rank()) % 2 == 0,
    foreign = (math.random(5) + dist.rank()) % 5 == 0 and dist.device() == "cpu",
  }
end

local function random_group()
  local members = { math.random(size) - 1 }
  for rank = 0, size - 1 do
    members[#members + 1] = math.random(2) == 1 and rank ~= members[1] and rank or nil
  end
  return dist.new_group(members) or false
end

local function random(seed, steps)
  math.randomseed(seed)
  local names = { "barrier", REDUCTIONS[1], REDUCTIONS[2], REDUCTIONS[3], unpack(COPIES) }
  local groups, unfinished =
    { dist.world(), dist.world():split(0, -dist.rank()), random_group(), random_group() }, {}
  for step = 1, steps do
    local name, case, group = pick(names), random_case(), pick(groups)
    if group then
      case.group, case.root = group, case.root % group:size()
      table.insert(unfinished, 1, check(name, case))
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

if arg[1] == "random" then
  random(tonumber(arg[2]), tonumber(arg[3]))
elseif arg[1] == "tensors" then
  checked = require "conformance.tensors"(switches)
else
  matrix()
end
dist.barrier()
dist.only_on_rank(print)(("%d calls conform on %s"):format(checked, dist.backend()))
