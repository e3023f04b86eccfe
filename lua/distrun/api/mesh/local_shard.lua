-- A rank's part of a distributed tensor while its layout changes. Each step is one collective, in the
-- smallest group that it concerns, and frees what the step before has made.
local box = require "distrun.api.mesh.box"
local constructors = require "distrun.util.tensor"

---@class distrun.Holding: distrun.Block
---@field mesh distrun.Mesh
---@field shape integer[] the global one
---@field cuts distrun.Cuts
---@field kind distrun.TensorOptions
---@field is_own? boolean the tensor is not the caller's
local Holding = {}
Holding.__index = Holding

---@param mesh distrun.Mesh
---@param shape integer[]
---@param placements distrun.Placement[]
---@param tensor distrun.Tensor
---@return distrun.Holding
function Holding.new(mesh, shape, placements, tensor)
  local self = setmetatable({ mesh = mesh, shape = shape, tensor = tensor }, Holding)
  self.cuts, self.kind =
    box.cuts_of(placements, #shape), { dtype = tensor.dtype, device = tensor.device }
  self.box = self:own_box(self.cuts)
  return self
end

---@param cuts distrun.Cuts
---@return distrun.Box
function Holding:own_box(cuts)
  return box.at(self.shape, cuts, self.mesh.shape, self.mesh:coordinate() --[[@as integer[] ]])
end

---@param cuts distrun.Cuts
---@param axes integer[]
---@param within? distrun.Box
---@return distrun.Box[] boxes of each member of the axes' group, or their parts within another
function Holding:members_boxes(cuts, axes, within)
  local boxes, sizes, coordinate = {}, self.mesh.shape, self.mesh:coordinate() --[[@as integer[] ]]
  for i = 1, self.mesh:size(unpack(axes)) do
    local rest = i - 1
    for j = #axes, 1, -1 do
      coordinate[axes[j]], rest = rest % sizes[axes[j]], math.floor(rest / sizes[axes[j]])
    end
    boxes[i] = box.at(self.shape, cuts, sizes, coordinate)
    boxes[i] = within and box.overlap(boxes[i], within) or boxes[i]
  end
  return boxes
end

---@param tensor distrun.Tensor of ours, whose first elements are the new part
---@param cuts distrun.Cuts
function Holding:become(tensor, cuts)
  self:release()
  self.cuts, self.box, self.is_own = cuts, self:own_box(cuts), true
  local flat = tensor:view(tensor:numel())
  local used = flat:narrow(1, box.count(self.box.shape))
  self.tensor = used:view(self.box.shape)
  for _, each in ipairs { tensor, flat, used } do
    each:free()
  end
end

function Holding:release()
  if self.is_own then
    self.tensor:free()
  end
  self.is_own = false
end

---@param boxes distrun.Box[]
---@return integer[] counts
---@return integer total
local function count_all(boxes)
  local counts, total = {}, 0
  for i, each in ipairs(boxes) do
    counts[i] = box.count(each.shape)
    total = total + counts[i]
  end
  return counts, total
end

---@param parts distrun.Box[]
---@param slot? integer the room for each, if that is equal
---@return distrun.Tensor flat the parts one after the other; a view if they lie so already, which
---cannot be freed while work of the caller's reads it
function Holding:pack(parts, slot)
  local counts, total = count_all(parts)
  local room, first = slot and slot * #parts or total, 0
  if room == total and box.are_in_order(parts, self.box) then
    return self.tensor:view(total)
  end
  local packed = constructors[room == total and "empty" or "zeros"](room, self.kind)
  for i, part in ipairs(parts) do
    box.copy({ tensor = packed, box = part, first = first }, self)
    first = first + (slot or counts[i])
  end
  return packed
end

---Keeps a copy of a part of what it has.
---@param cuts distrun.Cuts
function Holding:slice(cuts)
  local part = self:own_box(cuts)
  local tensor = constructors.empty(part.shape, self.kind)
  box.copy({ tensor = tensor, box = part }, self)
  self:become(tensor, cuts)
end

---Makes sure that the tensor is ours, and no more than the cuts leave.
---@param cuts distrun.Cuts
function Holding:own(cuts)
  if not self.is_own or box.count(self:own_box(cuts).shape) < box.count(self.box.shape) then
    self:slice(cuts)
  else
    self:become(self.tensor:view(self.box.shape), cuts)
  end
end

---@param cuts distrun.Cuts with `axis` as the latest one
---@param axis integer
---@param op string
function Holding:reduce_scatter(cuts, axis, op)
  local parts = self:members_boxes(cuts, { axis })
  local packed = self:pack(parts, box.count(parts[1].shape))
  self:release()
  self:become(self.mesh:group(axis):reduce_scatter(packed, { op = op }), cuts)
  pcall(packed.free, packed)
end

---@param cuts distrun.Cuts
---@param axes integer[] along which the members have, between them, what each wants
---@param want_the_same boolean
function Holding:exchange(cuts, axes, want_the_same)
  local group, wanted = self.mesh:group(unpack(axes)), self:own_box(cuts)
  local incoming = self:members_boxes(self.cuts, axes, wanted)
  local outgoing = want_the_same and { incoming[group:rank() + 1] }
    or self:members_boxes(cuts, axes, self.box)
  local packed, counts = self:pack(outgoing), count_all(incoming)
  self:release()
  local is_even = true
  for _, count in ipairs(counts) do
    is_even = is_even and count == counts[1]
  end
  local received = want_the_same
      and group:all_gather(packed, { counts = not is_even and counts or nil })
    or group:all_to_all(packed, { send_counts = count_all(outgoing), recv_counts = counts })
  pcall(packed.free, packed)
  if box.are_in_order(incoming, wanted) then
    return self:become(received, cuts)
  end
  local target, first = { tensor = constructors.empty(wanted.shape, self.kind), box = wanted }, 0
  for i, part in ipairs(incoming) do
    box.copy(target, { tensor = received, box = part, first = first })
    first = first + counts[i]
  end
  received:free()
  self:become(target.tensor, cuts)
end

---Deals out the whole tensor, which the first member has.
---@param cuts distrun.Cuts
---@param axes integer[] all that cut it
function Holding:deal(cuts, axes)
  local group, parts = self.mesh:group(unpack(axes)), self:members_boxes(cuts, axes)
  local slot = box.count(parts[1].shape)
  local packed = group:rank() == 0 and self:pack(parts, slot) or nil
  self:become(group:scatter(packed, { out = constructors.empty(slot, self.kind) }), cuts)
  if packed then
    pcall(packed.free, packed)
  end
end

return Holding
