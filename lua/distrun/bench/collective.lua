-- Measuring one case of a collective, and checking its result outside the timed part.
local cases = require "distrun.bench.cases"
local constructors = require "distrun.util.tensor"
local express = require "distrun.api.fast_path"
local measure = require "distrun.bench.measure"
local native = require "distrun.native"
local pattern = require "distrun.bench.pattern"

---@class distrun.BenchRow: distrun.BenchCase
---@field time_us number
---@field p50_us number
---@field p99_us number
---@field samples integer
---@field iters integer
---@field algbw number GB/s
---@field busbw number
---@field wrong integer elements, over all ranks
---@field slowest_rank integer
---@field gate_us? number on a device: what a blocking call takes on top of its time there

-- An average is rounded, and by NCCL at each step.
local AVG_TOLERANCE = { bf16 = 2 ^ -4, f16 = 2 ^ -7, f32 = 2 ^ -20, f64 = 2 ^ -49 }

---@param case distrun.BenchCase
---@param group distrun.Group
---@return distrun.Tensor input
---@return distrun.Tensor output
---@return distrun.Tensor[] owners of their memory
local function allocate(case, group)
  local parts, options = cases.TRAITS[case.op].parts, { dtype = case.dtype }
  local whole = constructors.empty(case.count * (parts and group:size() or 1), options)
  local other = whole
  if case.in_place and parts then
    other = whole:narrow(group:rank() * case.count + 1, case.count)
  elseif not case.in_place and case.op ~= "broadcast" then
    other = constructors.empty(parts == "both" and whole:numel() or case.count, options)
  end
  if parts == "output" then
    return other, whole, { whole, other }
  end
  return whole, other, { whole, other }
end

---The rank whose data a send or a sendrecv gives to this one. A send goes from each even rank to the next.
---@param case distrun.BenchCase
---@param group distrun.Group
---@return integer?
local function find_sender(case, group)
  return (case.op == "sendrecv" or group:rank() % 2 == 1) and (group:rank() - 1) % group:size()
    or nil
end

---@param case distrun.BenchCase
---@param group distrun.Group
---@param output distrun.Tensor
---@return distrun.Tensor? expected nil on a rank that gets nothing
local function make_expected(case, group, output)
  local op, rank, ranks = case.op, group:rank(), group:size()
  local traits = cases.TRAITS[op]
  local source = case.root >= 0 and case.root or find_sender(case, group)
  if (op == "reduce" or op == "gather") and rank ~= case.root or op == "send" and not source then
    return nil
  end
  local expected = constructors.empty(output:numel(), { dtype = case.dtype })
  local offset = traits.parts and traits.parts ~= "output" and rank * case.count or 0
  if traits.reduces then
    return pattern.fill(expected, pattern.reduced(case.redop, ranks), offset)
  elseif not traits.parts or op == "scatter" then
    return pattern.fill(expected, pattern.input("none", assert(source), ranks), offset)
  end
  for member = 0, ranks - 1 do
    local part = expected:narrow(member * case.count + 1, case.count)
    pattern.fill(part, pattern.input("none", member, ranks), offset)
  end
  return expected
end

---@param case distrun.BenchCase
---@param group distrun.Group
---@param input distrun.Tensor
---@param output distrun.Tensor
---@return function call
---@return any ... its arguments
local function arrange_call(case, group, input, output)
  local op, rank, ranks = case.op, group:rank(), group:size()
  local call = express.in_full[op] or native.group_methods[op]
  if op == "sendrecv" then
    return call, group, input, (rank + 1) % ranks, output, find_sender(case, group)
  elseif op == "send" and rank % 2 == 1 then
    return native.group_methods.recv, group, output, rank - 1
  elseif op == "send" then
    return rank + 1 < ranks and call or group.rank, group, input, rank + 1 -- an odd one out has no part
  end
  return call,
    group,
    input,
    {
      op = case.redop ~= "none" and case.redop or nil,
      root = case.root >= 0 and case.root or nil,
      out = op ~= "broadcast" and output or nil,
    }
end

---@param case distrun.BenchCase
---@param settings table
---@param group distrun.Group
---@param effort distrun.Effort
---@param ... any the call and its arguments
---@return distrun.BenchStats
local function time(case, settings, group, effort, ...)
  local call = { ... }
  settings.express, settings.group = case.op, group
  local function timer(sampled)
    return function(calls)
      settings.calls, settings.sampled = calls, sampled
      return native.time_calls(settings, unpack(call))
    end
  end
  return measure.run(group, effort, timer(true), not case.rewrite and timer(false) or nil)
end

---@param case distrun.BenchCase
---@param group distrun.Group
---@param effort distrun.Effort
---@return distrun.BenchStats stats
---@return integer wrong on this rank
local function run_on_tensors(case, group, effort)
  local input, output, owned = allocate(case, group)
  local expected = make_expected(case, group, output)
  local function prepare()
    output:fill(0)
    pattern.fill(input, pattern.input(case.redop, group:rank(), group:size()), 0)
  end
  local function call_afresh()
    prepare()
    native.time_calls({ calls = 1 }, arrange_call(case, group, input, output))
  end
  local function count_wrong()
    local tolerance = case.redop == "avg" and AVG_TOLERANCE[case.dtype] or 0
    return expected and native.count_differences(output, expected, tolerance) or 0
  end
  call_afresh()
  local wrong = count_wrong()
  prepare()
  local settings = {
    data = input,
    out = output,
    choice = express.OPS[case.redop] or math.max(case.root, 0),
    pristine = case.rewrite and input:clone() or nil,
    on_device = input.device ~= "cpu" and not case.op:find "^send",
  }
  local stats = time(case, settings, group, effort, arrange_call(case, group, input, output))
  if case.in_place then -- the timed calls have worked on each other's results
    call_afresh()
  end
  wrong = math.max(wrong, count_wrong())
  for _, tensor in pairs { owned[1], owned[2], expected, settings.pristine } do
    tensor:free()
  end
  return stats, wrong
end

---@param case distrun.BenchCase
---@param group distrun.Group
---@param effort distrun.Effort
---@return distrun.BenchStats stats
---@return integer wrong
local function run_barrier(case, group, effort)
  return time(case, {}, group, effort, express.in_full.barrier, group), 0
end

---@param case distrun.BenchCase
---@param group distrun.Group
---@param effort distrun.Effort
---@return distrun.BenchRow
return function(case, group, effort)
  local stats, wrong = (case.op == "barrier" and run_barrier or run_on_tensors)(case, group, effort)
  local row = stats --[[@as any]]
  for key, value in next, case do
    row[key] = value
  end
  row.wrong, row.per_rank = 0, nil
  for _, each in ipairs(group:all_gather_object(wrong)) do
    row.wrong = row.wrong + each
  end
  row.algbw = case.bytes / math.max(row.time_us, 1e-6) / 1e3
  row.busbw = row.algbw * cases.bus_factor(case.op, group:size())
  return row
end
