-- Timing something on all ranks of a group, and agreeing on the figures. What the ranks tell each
-- other travels as objects, which no injected fault corrupts.
local ffi = require "ffi"
local validate = require "distrun.util.validate"

local measure = {}

---@class distrun.Effort
---@field warmup? integer
---@field iters? integer
---@field duration? number

---One rank's, from bind/timing.c.
---@class distrun.Timing
---@field seconds number in the calls
---@field on_host number the same by the host's clock, where they are timed singly
---@field elapsed number
---@field waited number for other ranks
---@field samples string doubles

---@class distrun.BenchStats
---@field time_us number the mean of a call, on the rank where that is longest
---@field p50_us number
---@field p99_us number
---@field samples integer
---@field iters integer
---@field per_rank number[] each rank's mean
---@field slowest_rank integer
---@field gate_us? number

local DEFAULT_WARMUP, DEFAULT_SECONDS = 5, 0.02
local LEAST_ITERS, SAMPLES_BESIDE_A_BATCH = 5, 2000

---@param call string
---@param options table
---@return distrun.Effort
function measure.read_effort(call, options)
  return {
    warmup = options.warmup and validate.whole(call, "warmup", options.warmup, 0, 2 ^ 40),
    iters = options.iters and validate.whole(call, "iters", options.iters, 1, 2 ^ 40),
    duration = options.duration and validate.duration(call, "duration", options.duration),
  }
end

---Doubles the calls until they take a fair share of the time, which also warms them up.
---@param group distrun.Group
---@param seconds number
---@param time fun(calls: integer): distrun.Timing
---@return integer
local function calibrate(group, seconds, time)
  local calls = 1
  while true do
    local elapsed = math.max(unpack(group:all_gather_object(time(calls).elapsed)))
    if elapsed >= seconds / 8 then
      return math.max(math.ceil(calls * seconds / elapsed), LEAST_ITERS)
    end
    calls = calls * 2
  end
end

---Each sample is the time of that call on the rank where it took longest.
---@param timings distrun.Timing[]
---@return number[] sorted
local function merge_samples(timings)
  local merged = {}
  for _, timing in ipairs(timings) do
    local samples = ffi.cast("const double *", timing.samples)
    for i = 1, #timing.samples / 8 do
      merged[i] = math.max(merged[i] or 0, samples[i - 1])
    end
  end
  table.sort(merged)
  return merged
end

---The rank that arrives last waits least, so it is the one that spends most time on its own work.
---@param timings distrun.Timing[]
---@return integer
local function find_slowest(timings)
  local slowest = 1
  for i, timing in ipairs(timings) do
    slowest = timing.elapsed - timing.waited > timings[slowest].elapsed - timings[slowest].waited
        and i
      or slowest
  end
  return slowest - 1
end

---@param group distrun.Group
---@param effort distrun.Effort
---@param time_singly fun(calls: integer): distrun.Timing
---@param time_batch? fun(calls: integer): distrun.Timing gives the mean without reading a clock between calls
---@return distrun.BenchStats
function measure.run(group, effort, time_singly, time_batch)
  local time = time_batch or time_singly
  if effort.warmup ~= 0 then
    time(effort.warmup or DEFAULT_WARMUP)
  end
  local iters = effort.iters or calibrate(group, effort.duration or DEFAULT_SECONDS, time)
  group:barrier()
  local batch = time(iters)
  local singles = time_batch and math.min(iters, SAMPLES_BESIDE_A_BATCH) or iters
  local own = time_batch and time_singly(singles) or batch
  local gate_us = (own.on_host - own.seconds) / singles * 1e6
  own.seconds = batch.seconds
  local timings, stats = group:gather_object(own), nil
  if timings then
    local samples, per_rank = merge_samples(timings), {}
    for i, timing in ipairs(timings) do
      per_rank[i] = timing.seconds / iters * 1e6
    end
    stats = {
      time_us = math.max(unpack(per_rank)),
      p50_us = samples[math.ceil(#samples * 0.5)] * 1e6,
      p99_us = samples[math.ceil(#samples * 0.99)] * 1e6,
      samples = #samples,
      iters = iters,
      per_rank = per_rank,
      slowest_rank = find_slowest(timings),
      gate_us = gate_us > 0 and gate_us or nil, -- without a device the two clocks are one
    }
  end
  return group:broadcast_object(stats)
end

return measure
