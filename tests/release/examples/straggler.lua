-- Finding a device that computes slowly. All work at once, and none communicates while it is timed.
--   distrun -n auto examples/straggler.lua
local dist = require "distrun"

local function median(list)
  local sorted = { unpack(list) }
  table.sort(sorted)
  return sorted[math.ceil(#sorted / 2)]
end

local a, b, windows = dist.rand(2 ^ 20), dist.ones(2 ^ 20), {}
dist.barrier()
for window = 1, 15 do
  local started = dist.now()
  for _ = 1, 10 do
    a:mul(b) -- or your own kernel, through the FFI on dist.stream()
  end
  dist.synchronize()
  windows[window] = dist.now() - started
end

local times = dist.gather_object(median(windows))
local names =
  dist.gather_object(("%s %s"):format(dist.hostname(), dist.device_info().uuid or dist.device()))
if times then
  local typical, deviations = median(times), {}
  for i, time in ipairs(times) do
    deviations[i] = math.abs(time - typical)
  end
  local limit = math.max(typical + 3.5 * 1.4826 * median(deviations), 1.05 * typical)
  for i, time in ipairs(times) do
    print(
      ("rank %d, %s: %.2f of typical%s"):format(
        i - 1,
        names[i],
        time / typical,
        time > limit and ", SLOW" or ""
      )
    )
  end
end
