-- Sizes in bytes as people write them.
local size = {}

---@alias distrun.Size number|string bytes, or text like "64K", "1.5G" or "8MiB"

local POWERS = { [""] = 0, k = 1, m = 2, g = 3, t = 4 }
local UNITS = { [0] = "B", "KiB", "MiB", "GiB", "TiB" }

---@param value any
---@return integer? bytes
---@return string? expected what it should have been
function size.parse(value)
  local bytes = value
  if type(value) == "string" then
    local amount, unit, rest = value:lower():match "^%s*([%d.]+)%s*([kmgt]?)(%a*)%s*$"
    local has_unit = rest == "" or rest == "b" or rest == "ib" and unit ~= ""
    bytes = has_unit and tonumber(amount) and tonumber(amount) * 1024 ^ POWERS[unit]
  end
  if type(bytes) == "number" and bytes >= 0 and bytes <= 2 ^ 53 then
    return math.floor(bytes)
  end
  return nil, "bytes, or a size like 64K, 1.5G or 8MiB"
end

---@param bytes number
---@return string like "64 KiB"
function size.format(bytes)
  local power = 0
  while bytes >= 1024 ^ (power + 1) and UNITS[power + 1] do
    power = power + 1
  end
  return ("%.4g %s"):format(bytes / 1024 ^ power, UNITS[power])
end

return size
