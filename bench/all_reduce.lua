-- Our side of scripts/compare: all_reduce from an ordinary Lua loop, with every check on.
-- Usage: all_reduce.lua [MODE BYTES...]. With no arguments it does one all_reduce and exits.
-- MODE is "reused" (the input never changes), "rewritten" (it is filled before each call) or
-- "in-place" (filled before each call, and overwritten with the result).
local dist = require "distrun"
local ffi = require "ffi"

local BATCHES = 7
-- Both sides rewrite with memset. Four such bytes are an f32 of about 0.75.
local BYTE = 0x3f
local mode = arg[1]
local size = dist.all_reduce(1)

-- The best batch's seconds for each call, taking the slowest rank's time in each batch.
local function measure(input, output, count)
  local calls, best = math.floor(8000000 / (count + 200)) + 3, math.huge
  local options = input ~= output and { out = output } or nil
  local memory, rewrites = input:ptr(), mode ~= "reused"
  for _ = 1, BATCHES do
    dist.barrier()
    local start = dist.now()
    for _ = 1, calls do
      if rewrites then
        ffi.fill(memory, 4 * count, BYTE)
      end
      dist.all_reduce(input, options)
    end
    best = math.min(best, dist.all_reduce((dist.now() - start) / calls, { op = "max" }))
  end
  return best
end

for i = 2, #arg do
  local count = tonumber(arg[i]) / 4
  local input = dist.empty(count)
  ffi.fill(input:ptr(), 4 * count, BYTE)
  local sum = size * input:get(1)
  local output = mode == "in-place" and input or dist.empty(count)
  local seconds = measure(input, output, count)
  assert(output:min() == sum and output:max() == sum, "wrong result")
  if dist.rank() == 0 then
    print(seconds)
  end
end
