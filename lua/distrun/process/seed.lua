-- The seed of this rank's random numbers.
local native = require "distrun.native"

local seed = {}

local current = 0 ---@type number|ffi.cdata*

---Seeds dist.rand and math.random.
---@param value number|ffi.cdata*
function seed.set(value)
  native.seed(value)
  math.randomseed(tonumber(value) --[[@as integer]])
  current = value
end

---@return number|ffi.cdata*
function seed.get()
  return current
end

return seed
