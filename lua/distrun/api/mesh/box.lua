-- The geometry of distributed tensors. A box is a rectangular part of the global tensor. This file
-- finds the box that a rank holds, and copies elements between tensors that hold different boxes.
-- In this folder, an axis is a dimension of the mesh, and a dimension is one of the tensor.
local native = require "distrun.native"

local box = {}

---@class distrun.Box
---@field offset integer[] how many elements precede the box in each dimension
---@field shape integer[]

---For each dimension of a tensor, the axes that shard it, in the order in which they cut. For a matrix,
---the placements {Shard{dim = 1}, Replicate(), Shard{dim = 1}} give the cuts {{1, 3}, {}}.
---@alias distrun.Cuts integer[][]

---A box, and the tensor that holds the box's elements in row-major order.
---@class distrun.Block
---@field tensor distrun.Tensor
---@field box distrun.Box
---@field first? integer how many elements of the tensor precede the box's elements

---@param placements distrun.Placement[]
---@param dimensions integer
---@return distrun.Cuts
function box.cuts_of(placements, dimensions)
  local cuts = {}
  for d = 1, dimensions do
    cuts[d] = {}
  end
  for axis, each in ipairs(placements) do
    if each.dim then
      table.insert(cuts[each.dim], axis)
    end
  end
  return cuts
end

---The box of the rank at a coordinate of the mesh. It follows torch's rule: a length L over n ranks is
---cut into parts of ceil(L / n), so 5 over 4 gives 2, 2, 1 and 0. The offset of an empty part is the
---global length.
---@param shape integer[] the global shape
---@param cuts distrun.Cuts
---@param sizes integer[] the shape of the mesh
---@param coordinate integer[]
---@return distrun.Box
function box.at(shape, cuts, sizes, coordinate)
  local found = { offset = {}, shape = {} }
  for d, length in ipairs(shape) do
    local offset = 0
    for _, axis in ipairs(cuts[d]) do
      local part = math.ceil(length / sizes[axis])
      local before = math.min(part * coordinate[axis], length)
      offset = offset + before
      length = math.min(part, length - before)
    end
    found.offset[d] = length > 0 and offset or shape[d]
    found.shape[d] = length
  end
  return found
end

---@param shape integer[]
---@return integer elements
function box.count(shape)
  local count = 1
  for _, length in ipairs(shape) do
    count = count * length
  end
  return count
end

---@param a distrun.Box
---@param b distrun.Box
---@return distrun.Box intersection which may be empty
function box.overlap(a, b)
  local both = { offset = {}, shape = {} }
  for d in ipairs(a.shape) do
    both.offset[d] = math.max(a.offset[d], b.offset[d])
    local stop = math.min(a.offset[d] + a.shape[d], b.offset[d] + b.shape[d])
    both.shape[d] = math.max(stop - both.offset[d], 0)
  end
  return both
end

---@param part distrun.Box
---@param whole distrun.Box
---@return integer first how many elements of the whole precede the part's first element
---@return integer[] pitches for each dimension, the distance between neighbours in the whole
local function locate(part, whole)
  local first, pitch, pitches = 0, 1, {}
  for d = #whole.shape, 1, -1 do
    first = first + (part.offset[d] - whole.offset[d]) * pitch
    pitches[d] = pitch
    pitch = pitch * whole.shape[d]
  end
  return first, pitches
end

---Whether the parts, laid end to end, are exactly the whole in row-major order. That holds for a
---matrix that is cut into groups of rows, but not for one that is cut into columns.
---@param parts distrun.Box[]
---@param whole distrun.Box
---@return boolean
function box.are_in_order(parts, whole)
  local done = 0
  for _, part in ipairs(parts) do
    local first, pitches = locate(part, whole)
    local count = box.count(part.shape)
    local span = 1 -- from the part's first element to its last; equal to `count` if it has no gaps
    for d, length in ipairs(part.shape) do
      span = span + (length - 1) * pitches[d]
    end
    if count > 0 and (first ~= done or span ~= count) then
      return false
    end
    done = done + count
  end
  return done == box.count(whole.shape)
end

---One of the nested loops of a copy. Its steps are counted in elements.
---@class distrun.CopyLoop
---@field count integer
---@field target_step integer
---@field source_step integer

---Describes a copy as nested loops around a run of contiguous elements. Dimensions are merged wherever
---both tensors allow it, so that there are few loops and the runs are long.
---@param shape integer[] the shape of the box to copy
---@param target_pitches integer[]
---@param source_pitches integer[]
---@return integer width the length of a run
---@return distrun.CopyLoop[] loops the longest first
local function plan_copy(shape, target_pitches, source_pitches)
  local width, loops = 1, {}
  for d = #shape, 1, -1 do
    local count, last = shape[d], loops[#loops]
    if count > 1 and target_pitches[d] == width and source_pitches[d] == width then
      width = width * count
    elseif
      last
      and target_pitches[d] == last.count * last.target_step
      and source_pitches[d] == last.count * last.source_step
    then
      last.count = last.count * count
    elseif count > 1 then
      loops[#loops + 1] =
        { count = count, target_step = target_pitches[d], source_step = source_pitches[d] }
    end
  end
  table.sort(loops, function(a, b)
    return a.count > b.count
  end)
  return width, loops
end

---Copies the elements that two blocks have in common.
---@param target distrun.Block
---@param source distrun.Block
function box.copy(target, source)
  local part = box.overlap(target.box, source.box)
  if box.count(part.shape) == 0 then
    return
  end
  local target_first, target_pitches = locate(part, target.box)
  local source_first, source_pitches = locate(part, source.box)
  local width, loops = plan_copy(part.shape, target_pitches, source_pitches)
  -- The device runs the longest loop in one call, and Lua runs the other loops around that call.
  local rows = loops[1] or { count = 1, target_step = 0, source_step = 0 }
  local function walk(level, target_at, source_at)
    if level <= 1 then
      return native.copy_rows(
        rows.count,
        width,
        target.tensor,
        target_at,
        rows.target_step,
        source.tensor,
        source_at,
        rows.source_step
      )
    end
    local loop = loops[level]
    for i = 0, loop.count - 1 do
      walk(level - 1, target_at + i * loop.target_step, source_at + i * loop.source_step)
    end
  end
  walk(#loops, target_first + (target.first or 0), source_first + (source.first or 0))
end

return box
