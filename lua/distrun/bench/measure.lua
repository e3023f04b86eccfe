-- Times a call on all ranks of a group, and gives every rank the same figures. The ranks exchange their
-- times through object collectives, because an injected fault never corrupts those.
local ffi = require "ffi"
local validate = require "distrun.util.validate"

local measure = {}

---How much to run.
---@class distrun.RunLength
---@field warmup? integer the calls before the timed ones
---@field iters? integer the timed calls
---@field duration? number the seconds that the timed calls should take, unless `iters` is given
---@field average? "max"|"mean"|"min"|"first" which of the ranks' mean times counts
---@field parts? integer a call consists of this many, and the times are those of one

---One rank's times for a series of calls, from bind/timing.c.
---@class distrun.Timing
---@field seconds number the time inside the calls, by the device's clock if the device times them
---@field is_on_device boolean the device has timed them
---@field on_host number the same time by the host's clock, if each call was timed by itself
---@field elapsed number the time of the whole series
---@field waited number how much of that time this rank waited for other ranks
---@field samples string the seconds of single calls, as an array of doubles

---@class distrun.BenchStats
---@field time_us number the mean time of a call, on the rank where that mean is longest
---@field p50_us number
---@field p99_us number
---@field samples integer how many calls the percentiles are taken from
---@field iters integer
---@field per_rank number[] each rank's mean
---@field slowest_rank integer
---@field gate_us? number on an accelerator: what a blocking call takes on top of its device time

local DEFAULT_WARMUP = 5
local DEFAULT_SECONDS = 0.02
local LEAST_ITERS = 5
-- When a batch gives the mean, at most this many more calls are timed singly for the percentiles.
local SAMPLES_BESIDE_A_BATCH = 2000

---@param call string
---@param options table
---@return distrun.RunLength
function measure.read_run_length(call, options)
  return {
    warmup = options.warmup and validate.whole(call, "warmup", options.warmup, 0, 2 ^ 40),
    iters = options.iters and validate.whole(call, "iters", options.iters, 1, 2 ^ 40),
    duration = options.duration and validate.duration(call, "duration", options.duration),
  }
end

---@param times number[]
---@param kind? string as in distrun.RunLength
---@return number
function measure.average(times, kind)
  local result = times[1]
  for i = 2, kind == "first" and 1 or #times do
    if kind == "mean" then
      result = result + (times[i] - result) / i
    else
      result = (kind == "min" and math.min or math.max)(result, times[i])
    end
  end
  return result
end

---Estimates how many calls take `seconds`. It doubles their number until they take an eighth of that
---time, which also warms them up.
---@param group distrun.Group
---@param seconds number
---@param time fun(calls: integer): distrun.Timing
---@return integer calls
local function calibrate(group, seconds, time)
  local calls = 1
  while true do
    local timing = time(calls) -- A device's batch passes the gate once, which must not count.
    local own = timing.is_on_device and timing.seconds or timing.elapsed
    local elapsed = math.max(unpack(group:all_gather_object(own)))
    if elapsed >= seconds / 8 then
      return math.max(math.ceil(calls * seconds / elapsed), LEAST_ITERS)
    end
    calls = calls * 2
  end
end

---Gives each sampled call the time that it took on the rank where it took longest.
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

---Finds the rank that spent most time on its own work, and not on waiting. A call takes about equally
---long on all ranks, but the rank that arrives last waits least.
---@param timings distrun.Timing[]
---@return integer
local function find_slowest(timings)
  local slowest, longest = 0, -math.huge
  for i, timing in ipairs(timings) do
    local busy = timing.elapsed - timing.waited
    if busy > longest then
      slowest, longest = i - 1, busy
    end
  end
  return slowest
end

---@param timings distrun.Timing[] by rank
---@param iters integer
---@param length distrun.RunLength
---@return distrun.BenchStats
local function summarise(timings, iters, length)
  local samples, scale = merge_samples(timings), 1e6 / (length.parts or 1)
  local per_rank = {}
  for i, timing in ipairs(timings) do
    per_rank[i] = timing.seconds / iters * scale
  end
  return {
    time_us = measure.average(per_rank, length.average),
    p50_us = samples[math.ceil(#samples * 0.5)] * scale,
    p99_us = samples[math.ceil(#samples * 0.99)] * scale,
    samples = #samples,
    iters = iters,
    per_rank = per_rank,
    slowest_rank = find_slowest(timings),
  }
end

---All members of the group must call this function.
---@param group distrun.Group
---@param length distrun.RunLength
---@param time_singly fun(calls: integer): distrun.Timing times each call by itself, for the percentiles
---@param time_batch? fun(calls: integer): distrun.Timing reads no clock between calls, for a better mean
---@return distrun.BenchStats
function measure.run(group, length, time_singly, time_batch)
  local time = time_batch or time_singly
  if length.warmup ~= 0 then
    time(length.warmup or DEFAULT_WARMUP)
  end
  local iters = length.iters or calibrate(group, length.duration or DEFAULT_SECONDS, time)
  group:barrier()
  local batch = time(iters)
  local own, singles = batch, iters
  if time_batch then
    singles = math.min(iters, SAMPLES_BESIDE_A_BATCH)
    own = time_singly(singles)
  end
  local gate_us = (own.on_host - own.seconds) / singles * 1e6
  own.seconds = batch.seconds
  local timings = group:gather_object(own)
  local stats
  if timings then -- on rank 0
    stats = summarise(timings, iters, length)
    if gate_us > 0 then -- without an accelerator, both times come from the same clock
      stats.gate_us = gate_us
    end
  end
  return group:broadcast_object(stats)
end

return measure
