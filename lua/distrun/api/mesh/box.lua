-- Boxes of a global tensor: which one a rank holds, and copying between tensors that hold them.
local native = require "distrun.native"

local box = {}

---@class distrun.Box
---@field offset integer[] how many elements precede it in each dimension
---@field shape integer[]

---For each dimension of a tensor, the dimensions of the mesh that cut it, in the order of cutting.
---@alias distrun.Cuts integer[][]

---A box's elements, row-major in a tensor.
---@class distrun.Block
---@field tensor distrun.Tensor
---@field box distrun.Box
---@field first? integer how many elements of the tensor precede them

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

---torch's rule: all parts but the last ones have the length that is rounded up, and an empty one
---lies at the global end.
---@param shape integer[] the global one
---@param cuts distrun.Cuts
---@param sizes integer[] the mesh's
---@param coordinate integer[]
---@return distrun.Box
function box.at(shape, cuts, sizes, coordinate)
  local found = { offset = {}, shape = {} }
  for d, length in ipairs(shape) do
    local offset = 0
    for _, axis in ipairs(cuts[d]) do
      local part = math.ceil(length / sizes[axis])
      local before = math.min(part * coordinate[axis], length)
      offset, length = offset + before, math.min(part, length - before)
    end
    found.offset[d], found.shape[d] = length > 0 and offset or shape[d], length
  end
  return found
end

---@param shape integer[]
---@return integer
function box.count(shape)
  local count = 1
  for _, length in ipairs(shape) do
    count = count * length
  end
  return count
end

---@param a distrun.Box
---@param b distrun.Box
---@return distrun.Box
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
---@return integer first how many elements of the whole precede the part's first
---@return integer[] pitches the whole's
local function locate(part, whole)
  local first, pitch, pitches = 0, 1, {}
  for d = #whole.shape, 1, -1 do
    first, pitches[d] = first + (part.offset[d] - whole.offset[d]) * pitch, pitch
    pitch = pitch * whole.shape[d]
  end
  return first, pitches
end

---Whether the parts, one after the other, are the whole's elements in their order.
---@param parts distrun.Box[]
---@param whole distrun.Box
---@return boolean
function box.are_in_order(parts, whole)
  local done = 0
  for _, part in ipairs(parts) do
    local first, pitches = locate(part, whole)
    local count, span = box.count(part.shape), 1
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

---Copies the elements that two blocks have in common.
---@param target distrun.Block
---@param source distrun.Block
function box.copy(target, source)
  local part = box.overlap(target.box, source.box)
  if box.count(part.shape) == 0 then
    return
  end
  local to, target_pitches = locate(part, target.box)
  local from, source_pitches = locate(part, source.box)
  local width, loops = 1, {}
  for d = #part.shape, 1, -1 do
    local count, last = part.shape[d], loops[#loops]
    if count > 1 and target_pitches[d] == width and source_pitches[d] == width then
      width = width * count
    elseif
      last
      and target_pitches[d] == last.count * last.to
      and source_pitches[d] == last.count * last.from
    then
      last.count = last.count * count
    elseif count > 1 then
      loops[#loops + 1] = { count = count, to = target_pitches[d], from = source_pitches[d] }
    end
  end
  table.sort(loops, function(a, b) -- the longest loop is the device's
    return a.count > b.count
  end)
  local rows = loops[1] or { count = 1, to = 0, from = 0 }
  local function walk(level, at, of)
    if level <= 1 then
      return native.copy_rows(
        rows.count,
        width,
        target.tensor,
        at,
        rows.to,
        source.tensor,
        of,
        rows.from
      )
    end
    for i = 0, loops[level].count - 1 do
      walk(level - 1, at + i * loops[level].to, of + i * loops[level].from)
    end
  end
  walk(#loops, to + (target.first or 0), from + (source.first or 0))
end

return box
