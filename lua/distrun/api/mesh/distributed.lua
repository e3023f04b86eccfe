-- Distributed tensors: a global shape, and each rank's part of it on a mesh.
local Holding = require "distrun.api.mesh.local_shard"
local Mesh = require "distrun.api.mesh"
local box = require "distrun.api.mesh.box"
local check_consistent = require "distrun.api.mesh.check_consistent"
local constructors = require "distrun.util.tensor"
local native = require "distrun.native"
local placement = require "distrun.api.mesh.placement"
local route = require "distrun.api.mesh.route"
local validate = require "distrun.util.validate"

local distributed = {}

---@class distrun.DTensor
---@field shape integer[]
---@field dtype string
---@field device string
---@field placements distrun.Placement[]
---@field mesh distrun.Mesh
---@field part distrun.Tensor
local DTensor = {}
DTensor.__index = DTensor

---@param mesh distrun.Mesh
---@param shape integer[]
---@param placements distrun.Placement[]
---@param part distrun.Tensor
---@return distrun.DTensor
local function wrap(mesh, shape, placements, part)
  local self = { shape = { unpack(shape) }, placements = placements, mesh = mesh, part = part }
  self.dtype, self.device = part.dtype, part.device
  return setmetatable(self, DTensor)
end

---@param shape integer[]
---@return string
local function format_shape(shape)
  return "{" .. table.concat(shape, ", ") .. "}"
end

---What all ranks must have in common, but for the shape.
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
  if not alive then
    local found = getmetatable(tensor) == DTensor and "a distributed one; use :redistribute"
    validate.fail(
      "%s: expected a tensor, not %s",
      call,
      is_tensor and "a freed one" or found or validate.describe(tensor)
    )
  end
end

---@param call string
---@param self distrun.DTensor
---@return distrun.Holding
local function hold(call, self)
  if getmetatable(self) ~= DTensor then
    validate.fail("%s: expected a distributed tensor as self (use a colon)", call)
  end
  expect_tensor(call, self.part)
  return Holding.new(self.mesh, self.shape, self.placements, self.part)
end

---This rank's part itself, and not a copy.
---@return distrun.Tensor
function DTensor:to_local()
  return hold("to_local", self).tensor
end

---How many elements precede this rank's part in each dimension.
---@return integer[]
function DTensor:offset()
  return hold("offset", self).box.offset
end

---@param call string
---@param self distrun.DTensor
---@param placements? distrun.Placement[]
---@return distrun.DTensor
local function redistribute(call, self, placements)
  local holding, from = hold(call, self), self.placements
  local to = placement.read(call, placements, self.mesh, #self.shape)
  route.check(from, to)
  local text = ("%s %s to %s"):format(
    format_shape(self.shape),
    describe(self.part, from),
    placement.format(to)
  )
  check_consistent(self.mesh:group(), "redistribute", text, call)
  route.follow(holding, from, to)
  return wrap(self.mesh, self.shape, to, holding.tensor)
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
    if each.op == "avg" and not select(3, native.describe_dtype(tensor.dtype)) then
      validate.fail("%s: a tensor of %s has no average", call, tensor.dtype)
    elseif each.op == "prod" and call == "distribute" then
      validate.fail "distribute: a tensor cannot be split into factors; use from_local"
    end
  end
  return placements
end

---The parts of a sum are equal, as in torch. Of integers, the first has all.
---@param part distrun.Tensor
---@param axis distrun.MeshAxis
local function split_sum(part, axis)
  if select(3, native.describe_dtype(part.dtype)) then
    part:mul(1 / axis.size)
  elseif axis.own > 0 then
    part:fill(0)
  end
end

---Spreads the elements that the mesh's first rank has. The others' tensors give only shape and dtype.
---@param tensor distrun.Tensor
---@param mesh distrun.Mesh
---@param given? distrun.Placement[]
---@return distrun.DTensor
function distributed.distribute(tensor, mesh, given)
  local placements, shape = read_arguments("distribute", tensor, mesh, given), tensor.shape
  check_consistent(
    mesh:group(),
    "distribute",
    format_shape(shape) .. " " .. describe(tensor, placements)
  )
  local holding, cuts = Holding.new(mesh, shape, {}, tensor), box.cuts_of(placements, #shape)
  local cutting, copying, is_in_front = {}, {}, true
  for i, axis in ipairs(mesh.axes) do
    table.insert(placements[i].dim and cutting or copying, i)
    is_in_front = is_in_front and (placements[i].dim ~= nil or axis.own == 0)
  end
  if not is_in_front then
    holding:become(constructors.empty(holding:own_box(cuts).shape, holding.kind), cuts)
  elseif cutting[1] then
    holding:deal(cuts, cutting)
  else
    holding:own(cuts)
  end
  if copying[1] then
    mesh:group(unpack(copying)):broadcast(holding.tensor)
  end
  for i, axis in ipairs(mesh.axes) do
    if placements[i].op == "sum" then
      split_sum(holding.tensor, axis)
    end
  end
  return wrap(mesh, shape, placements, holding.tensor)
end

---Each length is the sum over the ranks that cut it, and that come first in all other dimensions.
---@param mesh distrun.Mesh
---@param placements distrun.Placement[]
---@param shapes integer[][] each rank's
---@return integer[]
local function add_up(mesh, placements, shapes)
  local total = {}
  for d in ipairs(shapes[1]) do
    total[d] = 0
    for place, shape in ipairs(shapes) do
      local rest, counts = place - 1, true
      for axis = #placements, 1, -1 do
        counts = counts and (placements[axis].dim == d or rest % mesh.shape[axis] == 0)
        rest = math.floor(rest / mesh.shape[axis])
      end
      total[d] = total[d] + (counts and shape[d] or 0)
    end
  end
  return total
end

---Makes each rank's tensor its part of a distributed one, without a copy.
---@param tensor distrun.Tensor
---@param mesh distrun.Mesh
---@param given? distrun.Placement[]
---@return distrun.DTensor
function distributed.from_local(tensor, mesh, given)
  local placements = read_arguments("from_local", tensor, mesh, given)
  local group, axes = mesh:group(), {}
  local common = tensor.shape --[[@as any[] ]]
  for _, each in ipairs(placements) do
    common[each.dim or 0] = "any"
  end
  check_consistent(group, "from_local", format_shape(common) .. " " .. describe(tensor, placements))
  local shapes = group:all_gather_object(tensor.shape)
  local holding = Holding.new(mesh, add_up(mesh, placements, shapes), placements, tensor)
  for i in ipairs(placements) do
    axes[i] = i
  end
  for i, due in ipairs(holding:members_boxes(holding.cuts, axes)) do
    if format_shape(due.shape) ~= format_shape(shapes[i]) then
      validate.fail(
        "from_local: the parts form no layout: rank %d has the shape %s, but its part of %s under %s is %s",
        group:ranks()[i],
        format_shape(shapes[i]),
        format_shape(holding.shape),
        placement.format(placements),
        format_shape(due.shape)
      )
    end
  end
  return wrap(mesh, holding.shape, placements, tensor)
end

return distributed
