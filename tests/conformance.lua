-- The conformance suite, for any backend and any number of ranks:
--   distrun -n RANKS --backend NAME tests/conformance.lua [matrix | random SEED STEPS [BITS] | groups | tensors]
-- "matrix" checks every collective, dtype and op against the reference, in place and out of place,
-- on both sides of each size at which the backend changes its algorithm. "random" checks a seeded
-- sequence of calls on several groups, some of them async. "groups" checks each call on a new group,
-- which lacks the connections that other calls have made. "tensors" compares the device's local
-- operations with the CPU's. Rank 0 prints how many calls it checked.
local cases = require "conformance.cases"
local dist = require "distrun"
local lists = require "distrun.util.lists"
local native = require "distrun.native"
local reference = require "conformance.reference"

local REDUCTIONS, COPIES, PLACEMENTS = cases.REDUCTIONS, cases.COPIES, cases.PLACEMENTS
-- In these calls the input has a part for each rank, and a threshold applies to the whole input.
local HAS_PARTS = { reduce_scatter = true, scatter = true, all_to_all = true }
local TAKES_COUNTS = { all_gather = true, gather = true, all_to_all = true }
-- Above this size, only one op and two dtypes are checked, to keep the suite short.
local LARGE_BYTES = 2 ^ 20

local size = dist.world_size()
local check = cases.start
local thresholds = native.backend_thresholds(dist.backend(), size)

-- These reuse the paths that the others take at each threshold, so they get fewer sizes.
local IS_BRIEF = {
  scan = true,
  exscan = true,
  i16 = true,
  u16 = true,
  bool = true,
  f8_e4m3 = true,
  f8_e5m2 = true,
}

local function counts_for(name, dtype)
  if IS_BRIEF[name] and dtype == "f32" then
    return { [0] = true, true, [70001] = true }
  elseif IS_BRIEF[name] or IS_BRIEF[dtype] then
    return { [IS_BRIEF[name] and 67 or 4097] = true }
  end
  local counts = { [0] = true, true, [3] = true, [4097] = true }
  for _, bytes in ipairs(thresholds) do
    local count = bytes / reference.size(dtype)
    count = math.floor(count / (HAS_PARTS[name] and bytes <= LARGE_BYTES and size or 1))
    counts[count], counts[count + 1] = true, true
  end
  return counts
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
      local is_brief = not is_chosen and (IS_BRIEF[name] or IS_BRIEF[dtype])
      for index, placement in
        ipairs(is_brief and { PLACEMENTS[cases.started % 3 + 1] } or PLACEMENTS)
      do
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
      if name ~= "sendrecv_any" or dtype == "f32" then
        check_sizes(name, dtype)
      end
    end
    for _, op in ipairs(reference.OPS) do
      if op ~= "avg" or reference.is_real(dtype) then
        for _, name in ipairs(REDUCTIONS) do
          check_sizes(name, dtype, op)
        end
      end
    end
  end
end

local function on_new_groups()
  for _, name in ipairs(lists.union { REDUCTIONS, COPIES }) do
    local group = dist.world():split(0)
    for _, dtype in ipairs(reference.DTYPES) do
      local op = reference.is_real(dtype) and "avg" or "sum"
      check(
        name,
        { group = group, root = 0, dtype = dtype, op = op, count = 4097, placement = "new" }
      )()
    end
    group:free()
  end
end

if arg[1] == "random" then
  require "conformance.random" {
    seed = tonumber(arg[2]),
    steps = tonumber(arg[3]),
    bits = tonumber(arg[4]),
  }
elseif arg[1] == "groups" then
  on_new_groups()
elseif arg[1] == "tensors" then
  cases.started = require "conformance.tensors"(thresholds)
else
  matrix()
end
dist.barrier()
dist.only_on_rank(print)(("%d calls conform on %s"):format(cases.started, dist.backend()))
