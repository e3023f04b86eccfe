-- Distributed tensors. Each has a global shape, a mesh, and placements that say which part of the
-- global tensor each rank of the mesh holds.
local LocalShard = require "distrun.api.mesh.local_shard"
local Mesh = require "distrun.api.mesh"
local box = require "distrun.api.mesh.box"
local check_consistent = require "distrun.api.mesh.check_consistent"
local constructors = require "distrun.util.tensor_metatable"
local native = require "distrun.native"
local placement = require "distrun.api.mesh.placement"
local route = require "distrun.api.mesh.reshard_plan"
local validate = require "distrun.util.validate"

local distributed = {}

---@class distrun.DTensor
---@field shape integer[]
---@field dtype string
---@field device string
---@field placements distrun.Placement[]
---@field mesh distrun.Mesh
---@field part distrun.Tensor this rank's elements
local DTensor = {}
DTensor.__index = DTensor

---@param mesh distrun.Mesh
---@param shape integer[]
---@param placements distrun.Placement[]
---@param part distrun.Tensor
---@return distrun.DTensor
local function wrap(mesh, shape, placements, part)
  return setmetatable({
    shape = { unpack(shape) },
    dtype = part.dtype,
    device = part.device,
    placements = placements,
    mesh = mesh,
    part = part,
  }, DTensor)
end

---@param shape integer[]
---@return string
local function format_shape(shape)
  return "{" .. table.concat(shape, ", ") .. "}"
end

---Describes what all ranks must agree on apart from the shape: dtype, device type and placements.
---@param tensor distrun.Tensor
---@param placements distrun.Placement[]
---@return string
local function describe(tensor, placements)
  return ("%s on %s, %s"):format(
    tensor.dtype,
    tensor.device:match "^%a+",
    placement.format(placements)
  )
end

---@return string
function DTensor:__tostring()
  local text = "distributed(%s, %s, %s, %s)"
  return text:format(
    format_shape(self.shape),
    self.dtype,
    tostring(self.mesh),
    placement.format(self.placements)
  )
end

---@param call string
---@param tensor any
local function expect_tensor(call, tensor)
  local is_tensor, alive = native.is_tensor(tensor)
  if is_tensor and not alive then
    validate.fail("%s: expected a tensor, not a freed one", call)
  elseif getmetatable(tensor) == DTensor then
    validate.fail("%s: expected a tensor, not a distributed one; use :redistribute", call)
  elseif not is_tensor then
    validate.fail("%s: expected a tensor, not %s", call, validate.describe(tensor))
  end
end

---Checks `self`, and describes this rank's part of it.
---@param call string
---@param self distrun.DTensor
---@return distrun.LocalShard
local function shard_of(call, self)
  if getmetatable(self) ~= DTensor then
    validate.fail("%s: expected a distributed tensor as self (use a colon)", call)
  end
  expect_tensor(call, self.part)
  return LocalShard.new(self.mesh, self.shape, self.placements, self.part)
end

---This rank's part itself, and not a copy.
---@return distrun.Tensor
function DTensor:to_local()
  return shard_of("to_local", self).tensor
end

---How many elements precede this rank's part in each dimension.
---@return integer[]
function DTensor:offset()
  return shard_of("offset", self).box.offset
end

---@param call string
---@param self distrun.DTensor
---@param placements? distrun.Placement[]
---@return distrun.DTensor
local function redistribute(call, self, placements)
  local shard = shard_of(call, self)
  local from = self.placements
  local to = placement.read(call, placements, self.mesh, #self.shape)
  route.check(from, to)
  local text = ("%s %s to %s"):format(
    format_shape(self.shape),
    describe(self.part, from),
    placement.format(to)
  )
  check_consistent(self.mesh:group(), "redistribute", text, call)
  route.apply(shard, from, to)
  return wrap(self.mesh, self.shape, to, shard.tensor)
end

---A new distributed tensor with the same elements.
---@param placements distrun.Placement[]
---@return distrun.DTensor
function DTensor:redistribute(placements)
  return (redistribute("redistribute", self, placements))
end

---The whole tensor, on every rank of the mesh.
---@return distrun.Tensor
function DTensor:full()
  return redistribute("full", self).part
end

---@param dtype string
---@return boolean
local function is_floating_point(dtype)
  return (select(3, native.describe_dtype(dtype)))
end

---@param call string
---@param tensor distrun.Tensor
---@param mesh distrun.Mesh
---@param given? distrun.Placement[]
---@return distrun.Placement[]
local function read_arguments(call, tensor, mesh, given)
  expect_tensor(call, tensor)
  Mesh.expect(call, mesh)
  local placements = placement.read(call, given, mesh, #tensor.shape)
  for _, each in ipairs(placements) do
    if each.op == "avg" and not is_floating_point(tensor.dtype) then
      validate.fail("%s: a tensor of %s has no average", call, tensor.dtype)
    elseif each.op == "prod" and call == "distribute" then
      validate.fail "distribute: a tensor cannot be split into factors; use from_local"
    end
  end
  return placements
end

---Turns a rank's copy into its term of a sum along the axis. The terms are equal, as in torch.
---Integers cannot be divided exactly, so the first rank keeps their values and the others get zeros.
---@param part distrun.Tensor
---@param axis distrun.MeshAxis
local function split_sum(part, axis)
  if is_floating_point(part.dtype) then
    part:mul(1 / axis.size)
  elseif axis.coordinate > 0 then
    part:fill(0)
  end
end

---Distributes the tensor of the mesh's first rank. The tensors of the other ranks give only their shape
---and dtype.
---@param tensor distrun.Tensor
---@param mesh distrun.Mesh
---@param given? distrun.Placement[]
---@return distrun.DTensor
function distributed.distribute(tensor, mesh, given)
  local placements = read_arguments("distribute", tensor, mesh, given)
  local shape = tensor.shape
  check_consistent(
    mesh:group(),
    "distribute",
    format_shape(shape) .. " " .. describe(tensor, placements)
  )
  local shard = LocalShard.new(mesh, shape, {}, tensor)
  local cuts = box.cuts_of(placements, #shape)
  -- The data takes two steps. It is scattered along the sharding axes, among the ranks whose other
  -- coordinates are all 0. Those ranks then broadcast their parts along the other axes.
  local sharding_axes, other_axes = {}, {}
  local joins_scatter = true
  for i, axis in ipairs(mesh.axes) do
    if placements[i].dim then
      table.insert(sharding_axes, i)
    else
      table.insert(other_axes, i)
      joins_scatter = joins_scatter and axis.coordinate == 0
    end
  end
  if not joins_scatter then
    shard:replace(constructors.empty(shard:own_box(cuts).shape, shard.tensor_options), cuts)
  elseif #sharding_axes > 0 then
    shard:scatter(cuts, sharding_axes)
  else
    shard:ensure_owned(cuts)
  end
  if #other_axes > 0 then
    mesh:group(unpack(other_axes)):broadcast(shard.tensor)
  end
  for i, axis in ipairs(mesh.axes) do
    if placements[i].op == "sum" then
      split_sum(shard.tensor, axis)
    end
  end
  return wrap(mesh, shape, placements, shard.tensor)
end

---Adds the ranks' shapes up to the global shape. The length of dimension d is the sum over the ranks
---whose coordinate is 0 on every axis that does not shard d. The other ranks repeat those lengths.
---@param mesh distrun.Mesh
---@param placements distrun.Placement[]
---@param shapes integer[][] the shape of each rank's part, in the mesh's order
---@return integer[]
local function find_global_shape(mesh, placements, shapes)
  local total = {}
  for d in ipairs(shapes[1]) do
    total[d] = 0
    for index, shape in ipairs(shapes) do
      local rest, is_counted = index - 1, true
      for axis = #placements, 1, -1 do
        local coordinate = rest % mesh.shape[axis]
        if placements[axis].dim ~= d and coordinate ~= 0 then
          is_counted = false
        end
        rest = math.floor(rest / mesh.shape[axis])
      end
      if is_counted then
        total[d] = total[d] + shape[d]
      end
    end
  end
  return total
end

---Makes a distributed tensor whose parts are the ranks' tensors, without copying them.
---@param tensor distrun.Tensor
---@param mesh distrun.Mesh
---@param given? distrun.Placement[]
---@return distrun.DTensor
function distributed.from_local(tensor, mesh, given)
  local placements = read_arguments("from_local", tensor, mesh, given)
  local group = mesh:group()
  -- The ranks must agree on the length of each dimension that is not sharded.
  local common = tensor.shape --[[@as any[] ]]
  for _, each in ipairs(placements) do
    if each.dim then
      common[each.dim] = "any"
    end
  end
  check_consistent(group, "from_local", format_shape(common) .. " " .. describe(tensor, placements))
  local shapes = group:all_gather_object(tensor.shape)
  local shard =
    LocalShard.new(mesh, find_global_shape(mesh, placements, shapes), placements, tensor)
  local axes = {}
  for i in ipairs(placements) do
    axes[i] = i
  end
  for i, expected in ipairs(shard:member_boxes(shard.cuts, axes)) do
    if format_shape(expected.shape) ~= format_shape(shapes[i]) then
      validate.fail(
        "from_local: the parts form no layout: rank %d has the shape %s, but its part of %s under %s is %s",
        group:ranks()[i],
        format_shape(shapes[i]),
        format_shape(shard.shape),
        placement.format(placements),
        format_shape(expected.shape)
      )
    end
  end
  return wrap(mesh, shard.shape, placements, tensor)
end

return distributed
