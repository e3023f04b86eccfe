-- A `pairs` whose order is the same in every process. The order of LuaJIT's `pairs` differs from run
-- to run. With that order, ranks that loop over a table of tensors and reduce each one would silently
-- mix up tensors of equal size.
local next, rawget, sort, type = next, rawget, table.sort, type

---@param t table
---@return any[] keys the sorted numbers, then the sorted strings, then other keys in any order
local function ordered_keys(t)
  local keys, strings, others = {}, {}, {}
  local ascending = true
  for key in next, t do
    if type(key) == "number" then
      ascending = ascending and (#keys == 0 or keys[#keys] < key)
      keys[#keys + 1] = key
    elseif type(key) == "string" then
      strings[#strings + 1] = key
    else
      others[#others + 1] = key
    end
  end
  if not ascending then
    sort(keys)
  end
  sort(strings)
  for i = 1, #strings do
    keys[#keys + 1] = strings[i]
  end
  for i = 1, #others do
    keys[#keys + 1] = others[i]
  end
  return keys
end

---@generic K, V
---@param t table<K, V>
---@return fun(t: table<K, V>, previous: K?): K?, V? iterator
---@return table<K, V>
---@return nil
return function(t)
  if type(t) ~= "table" then
    error(("bad argument #1 to 'pairs' (table expected, got %s)"):format(type(t)), 2)
  end
  local keys, at = ordered_keys(t), 0
  local function step(_, previous)
    if previous == nil then -- like `next`, the iterator can be started again
      at = 0
    end
    while at < #keys do
      at = at + 1
      local value = rawget(t, keys[at])
      if type(value) ~= "nil" then -- the loop's body may have cleared the entry
        return keys[at], value
      end
    end
    return nil
  end
  return step, t, nil
end
