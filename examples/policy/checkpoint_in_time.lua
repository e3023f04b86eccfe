-- Sends the ranks SIGUSR1, on which they are to save, once SAVE_AFTER seconds have passed.
--   SAVE_AFTER=3300 distrun --policy checkpoint_in_time.lua --time-limit 1h -n 8 train.py
local dist = require "distrun"

local save_at = dist.now() + assert(tonumber(os.getenv "SAVE_AFTER"), "SAVE_AFTER must be a number")

return {
  tick = function(job)
    if dist.now() >= save_at then
      save_at = math.huge
      job:signal "USR1"
    end
  end,
}
