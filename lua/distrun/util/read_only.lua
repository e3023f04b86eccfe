-- A view of a module's state that other files can read but not change.

---@generic T: table
---@param state T
---@return T view
return function(state)
  return setmetatable({}, {
    __index = state,
    __newindex = function(_, key)
      error(("the field %s is read-only; its module has a function to change it"):format(key), 2)
    end,
  })
end
