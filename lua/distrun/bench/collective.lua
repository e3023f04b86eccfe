-- Measures one case of a collective, and checks the collective's result outside the timed part.
local cases = require "distrun.bench.cases"
local constructors = require "distrun.util.tensor_metatable"
local exchanges = require "distrun.bench.exchanges"
local fast_path = require "distrun.api.fast_path"
local lazy = require "distrun.util.lazy"
local measure = require "distrun.bench.measure"
local native = require "distrun.native"
local pattern = require "distrun.bench.pattern"

local dist = lazy "distrun"

---A case with its figures. distrun.BenchStats describes the times.
---@class distrun.BenchRow: distrun.BenchCase
---@field time_us number
---@field p50_us number
---@field p99_us number
---@field samples integer
---@field iters integer
---@field algbw number the algorithm bandwidth in GB/s, which is the bytes over the time
---@field busbw number the bus bandwidth in GB/s
---@field wrong integer how many elements were wrong, over all ranks
---@field slowest_rank integer
---@field gate_us? number
---@field repeats? integer how often it was measured again, because it was slower than its baseline
---@field cycles? integer of which this is the slowest
---@field baseline_us? number
---@field baseline_busbw? number
---@field is_regression? boolean
---@field used_library? boolean whether any rank entered the backend's library; nil on shm, which has none

-- The relative error that an average may have. Its division rounds, and NCCL rounds at each step.
local AVG_TOLERANCE =
  { f8_e5m2 = 2 ^ -2, f8_e4m3 = 2 ^ -3, bf16 = 2 ^ -4, f16 = 2 ^ -7, f32 = 2 ^ -20, f64 = 2 ^ -49 }

-- A rotation has at most this many positions, each of which is used once before the timing.
local POSITION_LIMIT = 256

---Allocates the tensors of a case. In place, one of them is the other, or a view of a part of it.
---@param case distrun.BenchCase
---@param group distrun.Group
---@param positions integer each tensor is the first of that many in its memory, `case.bytes` apart
---@return distrun.Tensor input
---@return distrun.Tensor output
local function allocate(case, group, positions)
  local parts = cases.TRAITS[case.op].parts
  local stride = case.count * (parts and group:size() or 1)
  local function new_tensor(count)
    local memory = constructors.zeros(count + (positions - 1) * stride, { dtype = case.dtype })
    local tensor = memory:narrow(1, count)
    memory:free()
    return tensor
  end
  local whole = new_tensor(stride)
  local other = whole
  if case.in_place and parts then
    other = whole:narrow(group:rank() * case.count + 1, case.count)
  elseif not case.in_place and case.op ~= "broadcast" then
    other = new_tensor(parts == "both" and stride or case.count)
  end
  if parts == "output" then
    return other, whole
  end
  return whole, other
end

---The elements that one member sends to another. In an all_to_allv they grow with the distance round
---the ring, so that each member still sends and receives as much as in an all_to_all.
---@param case distrun.BenchCase
---@param ranks integer
---@param from integer
---@param to integer
---@return integer
local function count_between(case, ranks, from, to)
  if case.op ~= "all_to_allv" then
    return case.count
  end
  local function total_below(distance)
    return math.floor(case.count * distance * (distance + 1) / (ranks + 1))
  end
  return total_below((to - from) % ranks + 1) - total_below((to - from) % ranks)
end

---The rank from which this rank receives in a send or a sendrecv. A sendrecv passes data round a ring,
---and a send goes from each even rank to the next rank.
---@param case distrun.BenchCase
---@param group distrun.Group
---@return integer? sender nil if this rank receives nothing
local function find_sender(case, group)
  if case.op == "ping_pong" then
    return exchanges.find_partner(group)
  elseif case.op == "sendrecv" or group:rank() % 2 == 1 then
    return (group:rank() - 1) % group:size()
  end
  return nil
end

---@param case distrun.BenchCase
---@param group distrun.Group
---@return boolean
local function has_output(case, group)
  if case.op == "reduce" or case.op == "gather" then
    return group:rank() == case.root
  elseif case.op == "send" or case.op == "ping_pong" or case.op == "stream" then
    return find_sender(case, group) ~= nil
  end
  return true
end

---Works out what this rank's output must be.
---@param case distrun.BenchCase
---@param group distrun.Group
---@param output distrun.Tensor
---@return distrun.Tensor? expected nil on a rank that receives nothing
local function make_expected(case, group, output)
  if not has_output(case, group) then
    return nil
  end
  local traits, ranks = cases.TRAITS[case.op], group:size()
  local expected = constructors.empty(output:numel(), { dtype = case.dtype })
  local offset = 0 -- where this rank's data lies in each input
  if traits.parts == "input" or traits.parts == "both" then
    offset = group:rank() * case.count
  end
  if traits.reduces then
    return pattern.fill(expected, pattern.reduced(case.redop, ranks, case.dtype), offset)
  elseif not traits.parts or case.op == "scatter" then
    local source = traits.rooted and case.root or assert(find_sender(case, group))
    return pattern.fill(expected, pattern.input("none", source, ranks), offset)
  end
  local filled = 0
  for member = 0, ranks - 1 do
    if case.op == "all_to_allv" then
      offset = 0
      for earlier = 0, group:rank() - 1 do
        offset = offset + count_between(case, ranks, member, earlier)
      end
    end
    local part = expected:narrow(filled + 1, count_between(case, ranks, member, group:rank()))
    filled = filled + pattern.fill(part, pattern.input("none", member, ranks), offset):numel()
  end
  return expected
end

---The C function that this rank calls for a case, and the arguments. The timing loop tries the fast
---path itself, so the function is the one without the fast path's Lua wrapper.
---@param case distrun.BenchCase
---@param group distrun.Group
---@param input distrun.Tensor
---@param output distrun.Tensor
---@return function call
---@return any ... arguments
local function make_call(case, group, input, output)
  local op, rank, ranks = case.op, group:rank(), group:size()
  local call = fast_path.full_path[op] or native.group_methods[op]
  if exchanges[op] then
    return (exchanges[op](case, group, input, output))
  elseif op == "sendrecv" then
    return call, group, input, (rank + 1) % ranks, output, find_sender(case, group)
  elseif op == "send" and rank % 2 == 1 then
    return native.group_methods.recv, group, output, rank - 1
  elseif op == "send" and rank + 1 < ranks then
    return call, group, input, rank + 1
  elseif op == "send" then
    return group.rank, group -- the last of an odd number has no partner, and times a trivial call
  end
  local options = {}
  if op == "all_to_allv" then
    call, options.send_counts, options.recv_counts = fast_path.full_path.all_to_all, {}, {}
    for member = 0, ranks - 1 do
      options.send_counts[member + 1] = count_between(case, ranks, rank, member)
      options.recv_counts[member + 1] = count_between(case, ranks, member, rank)
    end
  end
  if case.redop ~= "none" then
    options.op = case.redop
  end
  if case.root >= 0 then
    options.root = case.root
  end
  if op ~= "broadcast" then
    options.out = output
  end
  return call, group, input, options
end

---@param case distrun.BenchCase
---@param settings table for the timing loop in bind/timing.c
---@param group distrun.Group
---@param length distrun.RunLength
---@param ... any the function to time, and its arguments
---@return distrun.BenchStats
local function time(case, settings, group, length, ...)
  local call = { ... }
  settings.fast_path = case.op
  settings.group = group
  local function timer(sampled)
    return function(calls)
      settings.calls = calls
      settings.sampled = sampled
      return native.time_calls(settings, unpack(call))
    end
  end
  if case.rewrite then -- the time of a batch would include the rewriting between its calls
    return measure.run(group, length, timer(true))
  end
  return measure.run(group, length, timer(true), timer(false))
end

---Checks the result of a first call, times the calls, and checks the result again.
---@param case distrun.BenchCase
---@param group distrun.Group
---@param length distrun.RunLength
---@return distrun.BenchStats stats
---@return integer wrong how many elements were wrong on this rank
---@return boolean used_library whether the collective entered a library on this rank
local function run_on_tensors(case, group, length)
  local positions =
    math.min((case.rotate or 0) / case.bytes, length.iters or math.huge, POSITION_LIMIT)
  positions = math.max(math.floor(positions), 1)
  local input, output = allocate(case, group, positions)
  local expected = make_expected(case, group, output)
  local function reset_tensors()
    output:fill(0)
    pattern.fill(input, pattern.input(case.redop, group:rank(), group:size(), case.dtype), 0)
  end
  local function call_once()
    reset_tensors()
    native.time_calls({ calls = 1 }, make_call(case, group, input, output))
  end
  local function count_wrong()
    if not expected then
      return 0
    end
    local tolerance = case.redop == "avg" and AVG_TOLERANCE[case.dtype] or 0
    return native.count_differences(output, expected, tolerance)
  end

  local transfers_before = native.count_library_transfers()
  call_once()
  local used_library = native.count_library_transfers() > transfers_before
  local wrong = count_wrong()
  reset_tensors()
  local settings = {
    data = input,
    out = output,
    op_or_root = fast_path.OPS[case.redop] or math.max(case.root, 0),
    on_device = input.device ~= "cpu" and not case.op:find "^send" and not exchanges[case.op],
    positions = positions,
    stride = case.bytes,
  }
  if positions > 1 then
    settings.calls = positions
    native.time_calls(settings, make_call(case, group, input, output))
  end
  if exchanges[case.op] then
    local _, messages = exchanges[case.op](case, group, input, output)
    length = setmetatable({ parts = messages }, { __index = length })
  end
  if case.rewrite then
    settings.pristine = input:clone()
  end
  local stats = time(case, settings, group, length, make_call(case, group, input, output))
  if case.in_place then -- each timed call has taken the result of the call before as its input
    call_once()
  end
  wrong = math.max(wrong, count_wrong())
  for _, tensor in pairs { input, output, expected, settings.pristine } do -- some may be nil
    tensor:free()
  end
  return stats, wrong, used_library
end

---All members of the group must call this function, and all get the same row.
---@param case distrun.BenchCase
---@param group distrun.Group
---@param length distrun.RunLength
---@return distrun.BenchRow
return function(case, group, length)
  local stats
  local wrong, used_library = 0, false
  if case.op == "barrier" then
    stats = time(case, {}, group, length, fast_path.full_path.barrier, group)
  else
    stats, wrong, used_library = run_on_tensors(case, group, length)
  end
  local row = stats --[[@as any]]
  for key, value in next, case do
    row[key] = value
  end
  row.per_rank = nil
  row.wrong = 0
  for _, each in ipairs(group:all_gather_object { wrong = wrong, used_library = used_library }) do
    row.wrong = row.wrong + each.wrong
    used_library = used_library or each.used_library
  end
  if dist.backend() ~= "shm" then
    row.used_library = used_library
  end
  return row
end
