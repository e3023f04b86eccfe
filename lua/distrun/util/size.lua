-- Parses and formats sizes in bytes, such as "64K" or "8MiB". Every unit is a power of 1024.
local size = {}

---@alias distrun.Size number|string bytes, or text like "64K", "1.5G" or "8MiB"

local POWERS = { [""] = 0, k = 1, m = 2, g = 3, t = 4 }
local UNITS = { [0] = "B", "KiB", "MiB", "GiB", "TiB" }

---@param value any
---@return integer? bytes
---@return string? expected describes a valid value, for an error message
function size.parse(value)
  local bytes = value
  if type(value) == "string" then
    local amount, prefix, suffix = value:lower():match "^%s*([%d.]+)%s*([kmgt]?)(%a*)%s*$"
    local is_valid_unit = suffix == "" or suffix == "b" or (suffix == "ib" and prefix ~= "")
    if is_valid_unit and tonumber(amount) then
      bytes = tonumber(amount) * 1024 ^ POWERS[prefix]
    end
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
