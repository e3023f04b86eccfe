-- Chooses and runs the cheapest steps from one layout of a distributed tensor to another. Reductions
-- come first, and all other changes then take at most one collective together.
-- box.lua defines cuts and axes.
local box = require "distrun.api.mesh.box"
local lists = require "distrun.util.lists"
local validate = require "distrun.util.validate"

local route = {}

---Drops the axes that have only one rank, since those cut nothing.
---@param cuts distrun.Cuts
---@param sizes integer[] the shape of the mesh
---@return distrun.Cuts
local function without_single_rank_axes(cuts, sizes)
  local kept = {}
  for d, axes in ipairs(cuts) do
    kept[d] = lists.filter(axes, function(axis)
      return sizes[axis] > 1
    end)
  end
  return kept
end

---@param a integer[]
---@param b integer[]
---@return integer
local function common_prefix_length(a, b)
  local length = 0
  while a[length + 1] and a[length + 1] == b[length + 1] do
    length = length + 1
  end
  return length
end

---Adds the goal's next cuts to a copy of `cuts`, for as long as they need no data from another rank.
---A cut along a replicated axis needs none: each rank keeps only a part of what it has.
---@param cuts distrun.Cuts
---@param goal distrun.Cuts
---@param from distrun.Placement[]
---@return distrun.Cuts
local function add_local_cuts(cuts, goal, from)
  local extended = {}
  for d in ipairs(cuts) do
    local axes = { unpack(cuts[d]) }
    if common_prefix_length(axes, goal[d]) == #axes then
      for i = #axes + 1, #goal[d] do
        if from[goal[d][i]].kind ~= "Replicate" then
          break
        end
        axes[i] = goal[d][i]
      end
    end
    extended[d] = axes
  end
  return extended
end

---Reduces along each Partial axis that does not stay Partial. An axis that becomes a Shard takes a
---reduce_scatter, and the axes that become Replicate share one all_reduce. Local cuts come before each
---reduction, so that it covers as few elements as possible.
---@param shard distrun.LocalShard
---@param goal distrun.Cuts
---@param from distrun.Placement[]
---@param to distrun.Placement[]
local function reduce(shard, goal, from, to)
  local all_reduce_axes = {}
  for axis, each in ipairs(from) do
    if each.op and shard.mesh.shape[axis] > 1 then
      if to[axis].kind == "Shard" then
        local cuts = add_local_cuts(shard.cuts, goal, from)
        table.insert(cuts[to[axis].dim], axis)
        shard:reduce_scatter(cuts, axis, each.op)
      elseif to[axis].kind == "Replicate" then
        table.insert(all_reduce_axes, axis)
      end
    end
  end
  if #all_reduce_axes > 0 then
    shard:ensure_owned(add_local_cuts(shard.cuts, goal, from))
    local op = from[all_reduce_axes[1]].op
    shard.mesh:group(unpack(all_reduce_axes)):all_reduce(shard.tensor, { op = op })
  end
end

---Brings the shard into the new layout. The shard then owns its tensor.
---@param shard distrun.LocalShard
---@param from distrun.Placement[]
---@param to distrun.Placement[]
function route.apply(shard, from, to)
  local sizes = shard.mesh.shape
  local goal = without_single_rank_axes(box.cuts_of(to, #shard.shape), sizes)
  shard.cuts = without_single_rank_axes(shard.cuts, sizes)
  reduce(shard, goal, from, to)
  -- In each dimension, the cuts stay for as long as they match the goal's, and the later ones must be
  -- undone. From {1, 2, 3} to {1, 3}, the ranks exchange data along axes 2 and 3.
  local exchange_axes = {}
  local is_gather = true -- none of those axes shards the new layout
  for d, axes in ipairs(shard.cuts) do
    for i = common_prefix_length(axes, goal[d]) + 1, #axes do
      table.insert(exchange_axes, axes[i])
      if to[axes[i]].kind == "Shard" then
        is_gather = false
      end
    end
  end
  table.sort(exchange_axes)
  if #exchange_axes > 0 then
    shard:exchange(goal, exchange_axes, is_gather)
  else
    shard:ensure_owned(goal)
  end
end

---Raises an error if there is no way between the layouts: nothing can become Partial.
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
