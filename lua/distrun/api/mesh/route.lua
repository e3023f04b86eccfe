-- The cheapest way from one layout to another.
local lazy = require "distrun.util.lazy"
local validate = require "distrun.util.validate"

local box = lazy "distrun.api.mesh.box"

local route = {}

---@param cuts distrun.Cuts
---@return distrun.Cuts
local function copy(cuts)
  local made = {}
  for d, axes in ipairs(cuts) do
    made[d] = { unpack(axes) }
  end
  return made
end

---Dimensions of the mesh that have one rank cut nothing.
---@param cuts distrun.Cuts
---@param sizes integer[]
---@return distrun.Cuts
local function without_ones(cuts, sizes)
  cuts = copy(cuts)
  for _, axes in ipairs(cuts) do
    for i = #axes, 1, -1 do
      if sizes[axes[i]] == 1 then
        table.remove(axes, i)
      end
    end
  end
  return cuts
end

---@param a integer[]
---@param b integer[]
---@return integer length of the start that they share
local function shared(a, b)
  local length = 0
  while a[length + 1] and a[length + 1] == b[length + 1] do
    length = length + 1
  end
  return length
end

---The cuts, with those further ones of the goal that need no data from another rank.
---@param cuts distrun.Cuts
---@param goal distrun.Cuts
---@param from distrun.Placement[]
---@return distrun.Cuts
local function advance(cuts, goal, from)
  cuts = copy(cuts)
  for d, axes in ipairs(cuts) do
    while shared(axes, goal[d]) == #axes and (from[goal[d][#axes + 1]] or {}).kind == "Replicate" do
      axes[#axes + 1] = goal[d][#axes + 1]
    end
  end
  return cuts
end

---Reduces what is Partial and must not stay so, each time over as few elements as can be.
---@param holding distrun.Holding
---@param goal distrun.Cuts
---@param from distrun.Placement[]
---@param to distrun.Placement[]
local function reduce(holding, goal, from, to)
  local whole = {}
  for axis, each in ipairs(from) do
    if each.op and holding.mesh.shape[axis] > 1 and to[axis].dim then
      local cuts = advance(holding.cuts, goal, from)
      table.insert(cuts[to[axis].dim], axis)
      holding:reduce_scatter(cuts, axis, each.op)
    elseif each.op and holding.mesh.shape[axis] > 1 and not to[axis].op then
      whole[#whole + 1] = axis
    end
  end
  if whole[1] then
    holding:own(advance(holding.cuts, goal, from))
    holding.mesh:group(unpack(whole)):all_reduce(holding.tensor, { op = from[whole[1]].op })
  end
end

---Leaves the holding with a tensor of its own, in the new layout.
---@param holding distrun.Holding
---@param from distrun.Placement[]
---@param to distrun.Placement[]
function route.follow(holding, from, to)
  local sizes = holding.mesh.shape
  local goal = without_ones(box.cuts_of(to, #holding.shape), sizes)
  holding.cuts = without_ones(holding.cuts, sizes)
  reduce(holding, goal, from, to)
  local undone, want_the_same = {}, true
  for d, axes in ipairs(holding.cuts) do
    for i = shared(axes, goal[d]) + 1, #axes do
      undone[#undone + 1], want_the_same = axes[i], want_the_same and not to[axes[i]].dim
    end
  end
  table.sort(undone)
  if undone[1] then
    holding:exchange(goal, undone, want_the_same)
  else
    holding:own(goal)
  end
end

---@param from distrun.Placement[]
---@param to distrun.Placement[]
function route.check(from, to)
  for axis, each in ipairs(to) do
    if each.op and each ~= from[axis] then
      local reason = "redistribute: %s cannot become %s; from_local makes a Partial tensor"
      validate.fail(reason, tostring(from[axis]), tostring(each))
    end
  end
end

return route
