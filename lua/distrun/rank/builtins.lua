-- The globals that exist before any script runs. A packed closure carries only the other globals.
local builtins = {}

---@type table<string, any>
builtins.values = {}

function builtins.record()
  for name, value in next, _G do
    builtins.values[name] = value
  end
end

return builtins
