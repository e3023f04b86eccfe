-- Restarts with half the batch after a rank has run out of memory, and after no other failure.
--   BATCH_SIZE=64 distrun --policy halve_batch.lua --max-restarts 3 -n 8 train.py
local batch_size = tonumber(os.getenv "BATCH_SIZE") or 64

return {
  failure = function(_, event)
    local exception = event.cause.exception or { type = "" }
    local is_out_of_memory = event.cause.out_of_memory or exception.type:find "MemoryError$"
    if not is_out_of_memory or batch_size == 1 then
      return { action = "stop" }
    end
    batch_size = math.floor(batch_size / 2)
    return { action = "restart", env = { BATCH_SIZE = batch_size } }
  end,
}
