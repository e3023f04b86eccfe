-- The defaults of a check, which depend on the kind of device.
local defaults = {
  cpu = { timeout = 5, rounds = 15, slowdown = 3, memory = 2 ^ 24, message = 2 ^ 20 },
  accelerator = { timeout = 60, rounds = 15, slowdown = 1.8, memory = 2 ^ 28, message = 2 ^ 26 },
}

---@param device string a type
---@return table
function defaults.for_device(device)
  return defaults[device == "cpu" and "cpu" or "accelerator"]
end

return defaults
