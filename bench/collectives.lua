-- Our side of scripts/compare: collectives from an ordinary Lua loop, with every check on.
-- Usage: collectives.lua [MODE OP:BYTES[:DTYPE]...]. With no arguments it does one all_reduce and
-- exits. In MODE "rewritten" the input is filled before each call, and in "reused" it is not. Rank 0
-- prints the seconds of one call for each case. BYTES is the larger of a rank's input and output.
local dist = require "distrun"
local ffi = require "ffi"

local BATCHES, BATCH_SECONDS = 5, 0.005
-- Every side rewrites with memset. Four such bytes are an f32 of about 0.75.
local BYTE = 0x3f
local rewrites = arg[1] == "rewritten"
local rank, size = dist.rank(), dist.all_reduce(1)

local function loop(op, input, output, calls)
  local memory, bytes, call = input:ptr(), input:nbytes(), dist[op]
  if op == "barrier" then
    for _ = 1, calls do
      call()
    end
  elseif op == "broadcast" then
    local options = {}
    for i = 1, calls do
      options.root = i % size
      if rewrites and options.root == rank then
        ffi.fill(memory, bytes, BYTE)
      end
      call(input, options)
    end
  else
    local options = { out = output }
    for _ = 1, calls do
      if rewrites then
        ffi.fill(memory, bytes, BYTE)
      end
      call(input, options)
    end
  end
end

-- The batches grow until they are long enough. A batch's time is the slowest rank's.
local function measure(op, input, output)
  local calls, best, batches = size, math.huge, 0
  while batches < BATCHES do
    dist.barrier()
    local start = dist.now()
    loop(op, input, output, calls)
    local seconds = dist.all_reduce(dist.now() - start, { op = "max" })
    if seconds < BATCH_SECONDS then
      calls, best, batches = calls * 2, math.huge, 0
    else
      best, batches = math.min(best, seconds / calls), batches + 1
    end
  end
  return best
end

for i = 2, #arg do
  local op, bytes, dtype = arg[i]:match "^(.-):(%d+):?(.*)$"
  local options = { dtype = dtype ~= "" and dtype or "f32" }
  local count = bytes / dist.empty(1, options):nbytes()
  local input = dist.empty(op == "all_gather" and count / size or count, options)
  local output = dist.zeros(op == "reduce_scatter" and count / size or count, options)
  ffi.fill(input:ptr(), input:nbytes(), BYTE)
  local seconds = measure(op, input, output)
  if op ~= "barrier" and op ~= "broadcast" then
    local expected = (op:find "reduce" and size or 1) * input:get(1)
    assert(output:allclose(output:clone():fill(expected)), "wrong result")
  end
  if rank == 0 then
    print(seconds)
  end
end
