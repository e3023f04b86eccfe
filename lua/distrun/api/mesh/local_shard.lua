-- A rank's part of a distributed tensor while the tensor's layout changes. Each step is one collective,
-- in the smallest group that the step concerns, and frees the tensor that the step before has made.
-- box.lua defines boxes, cuts and axes.
local box = require "distrun.api.mesh.box"
local constructors = require "distrun.util.tensor_metatable"

---@class distrun.LocalShard: distrun.Block
---@field mesh distrun.Mesh
---@field shape integer[] the global shape
---@field cuts distrun.Cuts the current layout
---@field tensor_options distrun.TensorOptions the dtype and device, for making more tensors
---@field owns_tensor? boolean a step has made the tensor. The user's tensor is never changed or freed.
local LocalShard = {}
LocalShard.__index = LocalShard

---@param mesh distrun.Mesh
---@param shape integer[] the global shape
---@param placements distrun.Placement[]
---@param tensor distrun.Tensor the user's
---@return distrun.LocalShard
function LocalShard.new(mesh, shape, placements, tensor)
  local self = setmetatable({
    mesh = mesh,
    shape = shape,
    tensor = tensor,
    cuts = box.cuts_of(placements, #shape),
    tensor_options = { dtype = tensor.dtype, device = tensor.device },
  }, LocalShard)
  self.box = self:own_box(self.cuts)
  return self
end

---The box that this rank has under these cuts.
---@param cuts distrun.Cuts
---@return distrun.Box
function LocalShard:own_box(cuts)
  return box.at(self.shape, cuts, self.mesh.shape, self.mesh:coordinate() --[[@as integer[] ]])
end

---The box that each member of the group along these axes has under these cuts.
---@param cuts distrun.Cuts
---@param axes integer[]
---@param within? distrun.Box limits each box to its overlap with this one
---@return distrun.Box[] boxes in the group's order
function LocalShard:member_boxes(cuts, axes, within)
  local sizes = self.mesh.shape
  local coordinate = self.mesh:coordinate() --[[@as integer[] ]]
  local boxes = {}
  for i = 1, self.mesh:size(unpack(axes)) do
    local rest = i - 1
    for j = #axes, 1, -1 do
      coordinate[axes[j]] = rest % sizes[axes[j]]
      rest = math.floor(rest / sizes[axes[j]])
    end
    boxes[i] = box.at(self.shape, cuts, sizes, coordinate)
    if within then
      boxes[i] = box.overlap(boxes[i], within)
    end
  end
  return boxes
end

---Takes over a tensor that a step has made, as this rank's part under the new cuts.
---@param tensor distrun.Tensor its first elements are the part, and any others are padding
---@param cuts distrun.Cuts
function LocalShard:replace(tensor, cuts)
  self:release()
  self.cuts = cuts
  self.box = self:own_box(cuts)
  self.owns_tensor = true
  local flat = tensor:view(tensor:numel())
  local used = flat:narrow(1, box.count(self.box.shape))
  self.tensor = used:view(self.box.shape)
  -- The memory lives on in the last view, so freeing that view alone will release it.
  for _, each in ipairs { tensor, flat, used } do
    each:free()
  end
end

---Frees the tensor, unless it is the user's.
function LocalShard:release()
  if self.owns_tensor then
    self.tensor:free()
  end
  self.owns_tensor = false
end

---@param boxes distrun.Box[]
---@return integer[] counts the elements of each box
---@return integer total
local function count_all(boxes)
  local counts, total = {}, 0
  for i, each in ipairs(boxes) do
    counts[i] = box.count(each.shape)
    total = total + counts[i]
  end
  return counts, total
end

---@param counts integer[]
---@return boolean
local function are_equal(counts)
  for _, count in ipairs(counts) do
    if count ~= counts[1] then
      return false
    end
  end
  return true
end

---Frees a result of `pack`. That may be a view of the user's tensor, which cannot be freed while the
---user's async work reads the tensor. Such a view is left to the garbage collector.
---@param packed distrun.Tensor
local function free_packed(packed)
  pcall(packed.free, packed)
end

---Lays parts of this rank's box end to end in a flat tensor, as the input of a collective.
---@param parts distrun.Box[]
---@param padded_count? integer pads each part with zeros to this many elements
---@return distrun.Tensor packed a view, and no copy, if the parts already lie in that order
function LocalShard:pack(parts, padded_count)
  local counts, total = count_all(parts)
  local length = padded_count and padded_count * #parts or total
  local packed
  if length ~= total then
    packed = constructors.zeros(length, self.tensor_options)
  elseif box.are_in_order(parts, self.box) then
    return self.tensor:view(total)
  else
    packed = constructors.empty(length, self.tensor_options)
  end
  local first = 0
  for i, part in ipairs(parts) do
    box.copy({ tensor = packed, box = part, first = first }, self)
    first = first + (padded_count or counts[i])
  end
  return packed
end

---Moves to cuts whose box lies within the current box, and makes sure that the shard owns its tensor.
---This step needs no other rank.
---@param cuts distrun.Cuts
function LocalShard:ensure_owned(cuts)
  local part = self:own_box(cuts)
  if not self.owns_tensor or box.count(part.shape) < box.count(self.box.shape) then
    local copy = constructors.empty(part.shape, self.tensor_options)
    box.copy({ tensor = copy, box = part }, self)
    self:replace(copy, cuts)
  else
    self:replace(self.tensor:view(self.box.shape), cuts)
  end
end

---Reduces the ranks' terms along an axis, and leaves each rank only its part of the result.
---@param cuts distrun.Cuts the new cuts, in which `axis` is the last to cut its dimension
---@param axis integer
---@param op string
function LocalShard:reduce_scatter(cuts, axis, op)
  local parts = self:member_boxes(cuts, { axis })
  local packed = self:pack(parts, box.count(parts[1].shape)) -- the first part is the largest
  self:release()
  self:replace(self.mesh:group(axis):reduce_scatter(packed, { op = op }), cuts)
  free_packed(packed)
end

---Moves to any other cuts with one all_gather or all_to_all.
---@param cuts distrun.Cuts
---@param axes integer[] the members along these axes have, between them, all that each of them needs
---@param is_gather boolean all those members need the same box
function LocalShard:exchange(cuts, axes, is_gather)
  local group = self.mesh:group(unpack(axes))
  local wanted = self:own_box(cuts)
  local incoming = self:member_boxes(self.cuts, axes, wanted)
  local counts = count_all(incoming)
  local outgoing, options
  if is_gather then
    outgoing = { incoming[group:rank() + 1] }
    options = are_equal(counts) and {} or { counts = counts }
  else
    outgoing = self:member_boxes(cuts, axes, self.box)
    options = { send_counts = count_all(outgoing), recv_counts = counts }
  end
  local packed = self:pack(outgoing)
  self:release()
  local collective = is_gather and group.all_gather or group.all_to_all
  local received = collective(group, packed, options)
  free_packed(packed)

  if box.are_in_order(incoming, wanted) then
    self:replace(received, cuts)
    return
  end
  local target = { tensor = constructors.empty(wanted.shape, self.tensor_options), box = wanted }
  local first = 0
  for i, part in ipairs(incoming) do
    box.copy(target, { tensor = received, box = part, first = first })
    first = first + counts[i]
  end
  received:free()
  self:replace(target.tensor, cuts)
end

---Scatters the global tensor from the first member of the group along the axes.
---@param cuts distrun.Cuts
---@param axes integer[] all the axes that shard the tensor
function LocalShard:scatter(cuts, axes)
  local group = self.mesh:group(unpack(axes))
  local parts = self:member_boxes(cuts, axes)
  local largest = box.count(parts[1].shape)
  local packed
  if group:rank() == 0 then
    packed = self:pack(parts, largest)
  end
  local out = constructors.empty(largest, self.tensor_options)
  self:replace(group:scatter(packed, { out = out }), cuts)
  if packed then
    free_packed(packed)
  end
end

return LocalShard
