-- Placements: Shard, Replicate and Partial. Each says how a tensor lies along one dimension of a mesh.
local validate = require "distrun.util.validate"

local placement = {}

---@class distrun.Placement
---@field kind "Shard"|"Replicate"|"Partial"
---@field dim? integer for a Shard: the dimension of the tensor that is cut
---@field op? string for a Partial: the reduction that gives the true values

local KINDS = { Shard = true, Replicate = true, Partial = true }
local OPS = { "sum", "avg", "min", "max", "prod" }
local NUMBERING =
  "dimensions count from 1, so torch's Shard(0) is Shard{dim = 1}, and -1 is the last"

local metatable = {}

---@param self distrun.Placement
---@return string
function metatable.__tostring(self)
  if self.dim then
    return ("Shard{dim = %d}"):format(self.dim)
  elseif self.op then
    return ('Partial("%s")'):format(self.op)
  end
  return "Replicate()"
end

---@param a distrun.Placement
---@param b distrun.Placement
---@return boolean
function placement.are_equal(a, b)
  return a.dim == b.dim and a.op == b.op
end

-- Lua calls __eq only if both operands have the very same function. `spawn` sends a module's member by
-- name, and not as a copy, so a placement that `spawn` has sent still compares with a new one.
metatable.__eq = placement.are_equal

---@param options {dim: integer}
---@return distrun.Placement
function placement.Shard(options)
  if type(options) ~= "table" or options[1] ~= nil or not next(options) then
    validate.fail("Shard: write Shard{dim = N}; %s", NUMBERING)
  end
  local dim = validate.options("Shard", options, { "dim" }).dim
  if type(dim) ~= "number" or not validate.to_whole(math.abs(dim), 1, 8) then
    validate.fail("Shard: no tensor has the dimension %s; %s", validate.describe(dim), NUMBERING)
  end
  return setmetatable({ kind = "Shard", dim = dim }, metatable)
end

---@return distrun.Placement
function placement.Replicate()
  return setmetatable({ kind = "Replicate" }, metatable)
end

---@param op? string sum by default
---@return distrun.Placement
function placement.Partial(op)
  op = op or "sum"
  if op == "product" then
    op = "prod"
  end
  validate.name("Partial", "op", op, OPS)
  return setmetatable({ kind = "Partial", op = op }, metatable)
end

---Checks one entry of a user's list, and makes a new placement from it. A placement that was sent in
---an object collective arrives as a plain table, so plain tables are accepted too.
---@param call string
---@param given any
---@return distrun.Placement
local function copy_placement(call, given)
  if type(given) ~= "table" or not KINDS[given.kind] then
    local reason = "%s: a placement is Shard{dim = N}, Replicate() or Partial(op), not %s"
    validate.fail(reason, call, validate.describe(given))
  end
  if given.kind == "Shard" then
    return placement.Shard { dim = given.dim }
  elseif given.kind == "Partial" then
    return placement.Partial(given.op)
  end
  return placement.Replicate()
end

---Checks a user's list of placements, and returns a copy in which no `dim` is negative.
---@param call string
---@param given? distrun.Placement[] all Replicate by default
---@param mesh distrun.Mesh
---@param dimensions integer how many dimensions the tensor has
---@return distrun.Placement[]
function placement.read(call, given, mesh, dimensions)
  if given ~= nil and (type(given) ~= "table" or table.maxn(given) ~= #mesh.axes) then
    local reason = "%s: %s needs a list of %d placement%s, one for each of its dimensions"
    validate.fail(reason, call, tostring(mesh), #mesh.axes, #mesh.axes > 1 and "s" or "")
  end
  local list = {}
  local op ---@type string? the op of the Partial placements so far
  for i = 1, #mesh.axes do
    local each = given and copy_placement(call, given[i]) or placement.Replicate()
    if each.dim and math.abs(each.dim) > dimensions then
      local reason = "%s: %s needs more than the tensor's %d dimensions"
      validate.fail(reason, call, tostring(each), dimensions)
    elseif op and each.op and each.op ~= op then
      validate.fail("%s: one tensor cannot be Partial in both %s and %s", call, op, each.op)
    end
    if each.dim and each.dim < 0 then
      each.dim = each.dim + dimensions + 1
    end
    op = op or each.op
    list[i] = each
  end
  return list
end

---@param list distrun.Placement[]
---@return string
function placement.format(list)
  local texts = {}
  for i, each in ipairs(list) do
    texts[i] = tostring(each)
  end
  return "{" .. table.concat(texts, ", ") .. "}"
end

return placement
