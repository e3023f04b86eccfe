-- Meshes. A mesh lays ranks out row-major in named dimensions, and has a group along each dimension.
-- In the mesh {2, 3}, rank 4 is at {1, 1}. Its group along dimension 1 is {1, 4}, and its group along
-- dimension 2 is {3, 4, 5}.
local check_consistent = require "distrun.api.mesh.check_consistent"
local group = require "distrun.api.group"
local lazy = require "distrun.util.lazy"
local lists = require "distrun.util.lists"
local native = require "distrun.native"
local ranks = require "distrun.util.ranks"
local validate = require "distrun.util.validate"

local world = lazy "distrun.api.world"

---@alias distrun.MeshDimension string|integer

---The state of a mesh that `dist.mesh` has made. The slices of that mesh share it.
---@class distrun.RootMesh
---@field id string the same on all ranks of the mesh
---@field members integer[] world ranks
---@field own_index integer this rank's index among the members, from 0
---@field groups table<string, distrun.Group> the groups made so far, by the numbers of their axes

---One dimension of a mesh.
---@class distrun.MeshAxis
---@field number integer the position of this axis in the root mesh
---@field name? string
---@field size integer
---@field stride integer the distance between neighbours along this axis, in the root's members
---@field coordinate integer this rank's coordinate, from 0

---@class distrun.Mesh
---@field shape integer[]
---@field names? string[]
---@field root distrun.RootMesh
---@field axes distrun.MeshAxis[]
local Mesh = {}
Mesh.__index = Mesh

local DIMENSION_LIMIT = 16

---@param root distrun.RootMesh
---@param axes distrun.MeshAxis[]
---@return distrun.Mesh
local function make_mesh(root, axes)
  local shape, names = {}, {}
  for i, axis in ipairs(axes) do
    shape[i], names[i] = axis.size, axis.name
  end
  return setmetatable({ shape = shape, names = names[1] and names, root = root, axes = axes }, Mesh)
end

---@return string
function Mesh:__tostring()
  local parts = {}
  for i, axis in ipairs(self.axes) do
    parts[i] = (axis.name and axis.name .. " = " or "") .. axis.size
  end
  return "mesh(" .. table.concat(parts, ", ") .. ")"
end

---@param call string
---@param value any
function Mesh.expect(call, value)
  if getmetatable(value) ~= Mesh then
    validate.fail("%s: expected a mesh, not %s", call, validate.describe(value))
  end
end

---The axes that the user has given by name or number, or all axes if none is given.
---@param self distrun.Mesh
---@param call string
---@param ... distrun.MeshDimension
---@return distrun.MeshAxis[]
local function select_axes(self, call, ...)
  Mesh.expect(call .. " (use a colon)", self)
  local chosen, count = {}, #self.axes
  for i = 1, select("#", ...) do
    local wanted = select(i, ...)
    if type(wanted) == "string" and self.names then
      validate.name(call, "dimension", wanted, self.names)
      wanted = lists.index_of(self.names, wanted)
    elseif type(wanted) ~= "number" or not validate.to_whole(math.abs(wanted), 1, count) then
      local reason = "%s: %s has no dimension %s; they count from 1, and -1 is the last"
      validate.fail(reason, call, tostring(self), validate.describe(wanted))
    end
    local number = wanted < 0 and wanted + count + 1 or wanted
    local axis = self.axes[number]
    if lists.index_of(chosen, axis) then
      validate.fail("%s: dimension %s is given twice", call, validate.describe(axis.name or wanted))
    end
    chosen[i] = axis
  end
  if #chosen == 0 then
    return self.axes
  end
  return chosen
end

---@param root distrun.RootMesh
---@param axes distrun.MeshAxis[]
---@return integer[] ranks the world ranks that differ from this rank only along the axes, row-major
local function ranks_along(root, axes)
  local indexes = { root.own_index }
  for _, axis in ipairs(axes) do
    local longer = {}
    for _, index in ipairs(indexes) do
      for coordinate = 0, axis.size - 1 do
        longer[#longer + 1] = index + (coordinate - axis.coordinate) * axis.stride
      end
    end
    indexes = longer
  end
  for i, index in ipairs(indexes) do
    indexes[i] = root.members[index + 1]
  end
  return indexes
end

---How many ranks the mesh has along these dimensions, or in all.
---@param ... distrun.MeshDimension
---@return integer
function Mesh:size(...)
  local size = 1
  for _, axis in ipairs(select_axes(self, "size", ...)) do
    size = size * axis.size
  end
  return size
end

---This rank's coordinate in one dimension, or the list of all its coordinates. They count from 0.
---@param dimension? distrun.MeshDimension
---@return integer|integer[]
function Mesh:coordinate(dimension)
  if dimension ~= nil then
    return select_axes(self, "coordinate", dimension)[1].coordinate
  end
  local coordinate = {}
  for i, axis in ipairs(select_axes(self, "coordinate")) do
    coordinate[i] = axis.coordinate
  end
  return coordinate
end

---@param ... distrun.MeshDimension
---@return integer[] ranks of the world, row-major
function Mesh:ranks(...)
  return ranks_along(self.root, select_axes(self, "ranks", ...))
end

---The group of the ranks that differ from this rank only in these dimensions, or else of the whole
---mesh. It is made at first use.
---@param ... distrun.MeshDimension
---@return distrun.Group
function Mesh:group(...)
  local axes = select_axes(self, "group", ...)
  local numbers, names = {}, {}
  for i, axis in ipairs(axes) do
    numbers[i], names[i] = axis.number, axis.name or axis.number
  end
  local root = self.root
  local key = table.concat(numbers, ",")
  if not root.groups[key] then
    local members = ranks_along(root, axes)
    local group_key = ("%s %s %d"):format(root.id, key, members[1])
    root.groups[key] = group.open(group_key, "mesh " .. table.concat(names, ","), members)
  end
  return root.groups[key]
end

---The neighbours of a shift along one dimension, as ranks of the group that the mesh was made from.
---@param dimension string|integer
---@param by integer
---@param options? {periodic: boolean?}
---@return distrun.Peer source
---@return distrun.Peer destination
function Mesh:shift(dimension, by, options)
  local axis = select_axes(self, "shift", dimension)[1]
  validate.whole("shift", "the distance", by, -2 ^ 31, 2 ^ 31)
  local is_periodic = validate.options("shift", options, { "periodic" }).periodic or false
  validate.type("shift", "periodic", is_periodic, "boolean")
  local function neighbour(coordinate)
    if coordinate % axis.size ~= coordinate and not is_periodic then
      return "none"
    end
    return self.root.own_index + (coordinate % axis.size - axis.coordinate) * axis.stride
  end
  return neighbour(axis.coordinate - by), neighbour(axis.coordinate + by)
end

---The smaller mesh that has only these dimensions, and that contains this rank.
---@param ... distrun.MeshDimension
---@return distrun.Mesh
function Mesh:slice(...)
  local axes = select_axes(self, "slice", ...)
  return make_mesh(self.root, axes)
end

---Checks a mesh's shape, and works out the size that is given as -1.
---@param shape any
---@param total integer how many ranks the mesh must have
---@param parent_name "group"|"world"
---@return integer[] sizes
local function read_shape(shape, total, parent_name)
  if type(shape) == "number" then
    shape = { shape }
  end
  if type(shape) ~= "table" or not validate.to_whole(table.maxn(shape), 1, DIMENSION_LIMIT) then
    validate.fail("mesh: the shape must list 1 to %d sizes, like {2, 4}", DIMENSION_LIMIT)
  end
  local sizes = {}
  local product = 1 -- of the sizes that are given
  local inferred ---@type integer? the index of the -1
  for i = 1, table.maxn(shape) do
    if shape[i] ~= -1 then
      sizes[i] = validate.whole("mesh", "a size", shape[i], 1, ranks.WORLD_LIMIT)
      product = product * sizes[i]
    elseif inferred then
      validate.fail "mesh: only one size may be -1"
    else
      inferred = i
    end
  end
  if inferred and total % product == 0 then
    sizes[inferred] = total / product
  elseif inferred or product ~= total then
    local reason = "mesh: the shape {%s} needs %s%.0f ranks, but the %s has %d"
    local multiple = inferred and "a multiple of " or ""
    validate.fail(reason, table.concat(shape, ", "), multiple, product, parent_name, total)
  end
  return sizes
end

---@param names any
---@param count integer
local function check_names(names, count)
  if type(names) ~= "table" or table.maxn(names) ~= count then
    validate.fail("mesh: the names must be a list of %d, one for each dimension", count)
  end
  for i = 1, count do
    validate.type("mesh", "a name", names[i], "string")
    if lists.index_of(names, names[i]) ~= i then
      validate.fail("mesh: the name %s is repeated", validate.describe(names[i]))
    end
  end
end

---`dist.mesh`. All ranks of the world, or of the given group, must call it.
---@param shape integer|integer[]
---@param names? string[]
---@param options? {group: distrun.Group?}
---@return distrun.Mesh
function Mesh.new(shape, names, options)
  if type(names) == "table" and not names[1] and next(names) and not options then
    -- The names were left out, as in dist.mesh(4, {group = g}).
    names, options = nil, names
  end
  local given = validate.options("mesh", options, { "group" }).group
  if given ~= nil and not native.group_name(given) then
    validate.fail("mesh: group must be a group, not %s", validate.describe(given))
  end
  local parent = given or world.world()
  local sizes = read_shape(shape, parent:size(), given and "group" or "world")
  if names ~= nil then
    check_names(names, #sizes)
  end
  local axes, stride = {}, 1
  for i = #sizes, 1, -1 do
    axes[i] = {
      number = i,
      name = names and names[i],
      size = sizes[i],
      stride = stride,
      coordinate = math.floor(parent:rank() / stride) % sizes[i],
    }
    stride = stride * sizes[i]
  end
  local root = { id = "", members = parent:ranks(), own_index = parent:rank(), groups = {} }
  local mesh = make_mesh(root, axes)
  check_consistent(parent, "mesh", tostring(mesh):match "^mesh%((.*)%)$")
  root.id = parent:broadcast_object(native.random_id())
  return mesh
end

return Mesh
