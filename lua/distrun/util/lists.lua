-- Small operations on lists.
local lists = {}

---@generic T
---@param list T[]
---@param value any
---@return integer? index
function lists.index_of(list, value)
  for index, item in ipairs(list) do
    if item == value then
      return index
    end
  end
  return nil
end

---A new list of the items that pass the test.
---@generic T
---@param list T[]
---@param test fun(item: T): any
---@return T[]
function lists.filter(list, test)
  local kept = {}
  for _, item in ipairs(list) do
    if test(item) then
      kept[#kept + 1] = item
    end
  end
  return kept
end

---A new list of one field of each item.
---@param list table[]
---@param field string
---@return any[]
function lists.pluck(list, field)
  local values = {}
  for index, item in ipairs(list) do
    values[index] = item[field]
  end
  return values
end

return lists
