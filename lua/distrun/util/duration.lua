-- Parses and formats durations, such as "250ms" or "5m".
local duration = {}

---@alias distrun.Duration number|string seconds, or text like "250ms", "30s", "5m" or "2h"

local UNITS = { [""] = 1, us = 1e-6, ms = 1e-3, s = 1, m = 60, min = 60, h = 3600, d = 86400 }

---@param value any
---@return number? seconds
---@return string? expected describes a valid value, for an error message
function duration.parse(value)
  local seconds = value
  if type(value) == "string" then
    local amount, unit = value:lower():match "^%s*([%d.e+-]+)%s*(%a*)%s*$"
    if tonumber(amount) and UNITS[unit] then
      seconds = tonumber(amount) * UNITS[unit]
    end
  end
  if type(seconds) == "number" and seconds >= 0 then
    return seconds
  end
  return nil, "seconds, or a duration like 250ms, 30s, 5m or 2h"
end

---@param seconds number
---@return string
function duration.format(seconds)
  if seconds < 1 then
    return ("%.4g ms"):format(seconds * 1000)
  end
  return ("%.6g s"):format(seconds)
end

return duration
