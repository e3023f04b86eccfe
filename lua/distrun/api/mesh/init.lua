-- Meshes: ranks laid out row-major in named dimensions, with a group along each.
local check_consistent = require "distrun.api.mesh.check_consistent"
local group = require "distrun.api.group"
local lazy = require "distrun.util.lazy"
local lists = require "distrun.util.lists"
local native = require "distrun.native"
local ranks = require "distrun.util.ranks"
local validate = require "distrun.util.validate"

local world = lazy "distrun.api.world"

---@alias distrun.MeshDimension string|integer

---What a mesh shares with its slices.
---@class distrun.MeshFamily
---@field id string the same on all its ranks
---@field members integer[] world ranks
---@field own integer this rank's place among them, from 0
---@field groups table<string, distrun.Group>

---@class distrun.MeshAxis
---@field number integer in the mesh that `dist.mesh` has made
---@field name? string
---@field size integer
---@field stride integer
---@field own integer this rank's coordinate

---@class distrun.Mesh
---@field shape integer[]
---@field names? string[]
---@field family distrun.MeshFamily
---@field axes distrun.MeshAxis[]
local Mesh = {}
Mesh.__index = Mesh

local DIMENSION_LIMIT = 16

---@param family distrun.MeshFamily
---@param axes distrun.MeshAxis[]
---@return distrun.Mesh
local function assemble(family, axes)
  local shape, names = {}, {}
  for i, axis in ipairs(axes) do
    shape[i], names[i] = axis.size, axis.name
  end
  return setmetatable(
    { shape = shape, names = names[1] and names, family = family, axes = axes },
    Mesh
  )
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

---The named dimensions, or all of them.
---@param self distrun.Mesh
---@param call string
---@param ... distrun.MeshDimension
---@return distrun.MeshAxis[]
local function choose(self, call, ...)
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
    local axis = self.axes[wanted < 0 and wanted + count + 1 or wanted]
    if lists.index_of(chosen, axis) then
      validate.fail("%s: dimension %s is given twice", call, validate.describe(axis.name or wanted))
    end
    chosen[i] = axis
  end
  return chosen[1] and chosen or self.axes
end

---@param family distrun.MeshFamily
---@param axes distrun.MeshAxis[]
---@return integer[] ranks of the world that differ from this one only along the axes, row-major
local function ranks_along(family, axes)
  local places = { family.own }
  for _, axis in ipairs(axes) do
    local longer = {}
    for _, place in ipairs(places) do
      for coordinate = 0, axis.size - 1 do
        longer[#longer + 1] = place + (coordinate - axis.own) * axis.stride
      end
    end
    places = longer
  end
  for i, place in ipairs(places) do
    places[i] = family.members[place + 1]
  end
  return places
end

---How many ranks it has along these dimensions, or in all.
---@param ... distrun.MeshDimension
---@return integer
function Mesh:size(...)
  local size = 1
  for _, axis in ipairs(choose(self, "size", ...)) do
    size = size * axis.size
  end
  return size
end

---This rank's, from 0: in one dimension, or as a list.
---@param dimension? distrun.MeshDimension
---@return integer|integer[]
function Mesh:coordinate(dimension)
  if dimension ~= nil then
    return choose(self, "coordinate", dimension)[1].own
  end
  local coordinate = {}
  for i, axis in ipairs(choose(self, "coordinate")) do
    coordinate[i] = axis.own
  end
  return coordinate
end

---@param ... distrun.MeshDimension
---@return integer[] ranks of the world, row-major
function Mesh:ranks(...)
  return ranks_along(self.family, choose(self, "ranks", ...))
end

---The ranks that differ from this one only in these dimensions, or all of them.
---@param ... distrun.MeshDimension
---@return distrun.Group
function Mesh:group(...)
  local axes, numbers, names = choose(self, "group", ...), {}, {}
  for i, axis in ipairs(axes) do
    numbers[i], names[i] = axis.number, axis.name or axis.number
  end
  local family, key = self.family, table.concat(numbers, ",")
  if not family.groups[key] then
    local members = ranks_along(family, axes)
    local identity = ("%s %s %d"):format(family.id, key, members[1])
    family.groups[key] = group.open(identity, "mesh " .. table.concat(names, ","), members)
  end
  return family.groups[key]
end

---The mesh of these dimensions that holds this rank.
---@param ... distrun.MeshDimension
---@return distrun.Mesh
function Mesh:slice(...)
  local axes = choose(self, "slice", ...)
  return assemble(self.family, axes)
end

---@param shape any
---@param total integer
---@param whose string
---@return integer[] sizes
local function read_shape(shape, total, whose)
  shape = type(shape) == "number" and { shape } or shape
  if type(shape) ~= "table" or not validate.to_whole(table.maxn(shape), 1, DIMENSION_LIMIT) then
    validate.fail("mesh: the shape must list 1 to %d sizes, like {2, 4}", DIMENSION_LIMIT)
  end
  local sizes, known, open = {}, 1, nil
  for i = 1, table.maxn(shape) do
    if shape[i] == -1 and open then
      validate.fail "mesh: only one size may be -1"
    end
    open = shape[i] == -1 and i or open
    sizes[i] = open == i and 1 or validate.whole("mesh", "a size", shape[i], 1, ranks.WORLD_LIMIT)
    known = known * sizes[i]
  end
  if open and total % known == 0 then
    sizes[open] = total / known
  elseif open or known ~= total then
    local reason = "mesh: the shape {%s} needs %s%.0f ranks, but the %s has %d"
    validate.fail(
      reason,
      table.concat(shape, ", "),
      open and "a multiple of " or "",
      known,
      whose,
      total
    )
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

---A collective.
---@param shape integer|integer[]
---@param names? string[]
---@param options? {group: distrun.Group?}
---@return distrun.Mesh
function Mesh.new(shape, names, options)
  if type(names) == "table" and not names[1] and next(names) and not options then
    names, options = nil, names
  end
  local given = validate.options("mesh", options, { "group" }).group
  if given ~= nil and not native.group_name(given) then
    validate.fail("mesh: group must be a group, not %s", validate.describe(given))
  end
  local parent = given or world.world()
  local sizes, stride, axes = read_shape(shape, parent:size(), given and "group" or "world"), 1, {}
  if names ~= nil then
    check_names(names, #sizes)
  end
  for i = #sizes, 1, -1 do
    local own = math.floor(parent:rank() / stride) % sizes[i]
    axes[i] = { number = i, name = names and names[i], size = sizes[i], stride = stride, own = own }
    stride = stride * sizes[i]
  end
  local family = { id = "", members = parent:ranks(), own = parent:rank(), groups = {} }
  local mesh = assemble(family, axes)
  check_consistent(parent, "mesh", tostring(mesh):sub(6, -2))
  family.id = parent:broadcast_object(native.random_id())
  return mesh
end

return Mesh
