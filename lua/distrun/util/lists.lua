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

---A new list of the items of some lists, each only where it first occurs.
---@generic T
---@param sources T[][]
---@return T[]
function lists.union(sources)
  local items, is_listed = {}, {}
  for _, list in ipairs(sources) do
    for _, item in ipairs(list) do
      if not is_listed[item] then
        items[#items + 1], is_listed[item] = item, true
      end
    end
  end
  return items
end

---@generic K
---@param map table<K, any>
---@return K[] keys in the order of `pairs`, which distrun makes a sorted one
function lists.keys(map)
  local keys = {}
  for key in pairs(map) do
    keys[#keys + 1] = key
  end
  return keys
end

---A new list of what a function gives for each item.
---@generic T, U
---@param list T[]
---@param convert fun(item: T): U
---@return U[]
function lists.map(list, convert)
  local results = {}
  for _, item in ipairs(list) do
    results[#results + 1] = convert(item)
  end
  return results
end

return lists
