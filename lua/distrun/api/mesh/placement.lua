-- How a tensor lies along one dimension of a mesh.
local lists = require "distrun.util.lists"
local validate = require "distrun.util.validate"

local placement = {}

---@class distrun.Placement
---@field kind "Shard"|"Replicate"|"Partial"
---@field dim? integer of a Shard
---@field op? string of a Partial

local OPS = { "sum", "avg", "min", "max", "prod" }
local NUMBERING =
  "dimensions count from 1, so torch's Shard(0) is Shard{dim = 1}, and -1 is the last"

local metatable = {}

---@param self distrun.Placement
---@return string
function metatable.__tostring(self)
  return self.dim and ("Shard{dim = %d}"):format(self.dim)
    or self.op and ('Partial("%s")'):format(self.op)
    or "Replicate()"
end

---@param a distrun.Placement
---@param b distrun.Placement
---@return boolean
function placement.are_equal(a, b)
  return a.dim == b.dim and a.op == b.op
end

-- As a member of the module it keeps its identity in a spawn, which == needs.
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
  op = op == "product" and "prod" or op or "sum"
  validate.name("Partial", "op", op, OPS)
  return setmetatable({ kind = "Partial", op = op }, metatable)
end

---Checks a user's list, and gives a copy in which all dimensions count from the front. Entries that
---have travelled to another process are plain tables, so those are taken too.
---@param call string
---@param given? distrun.Placement[] all Replicate by default
---@param mesh distrun.Mesh
---@param dimensions integer of the tensor
---@return distrun.Placement[]
function placement.read(call, given, mesh, dimensions)
  if given ~= nil and (type(given) ~= "table" or table.maxn(given) ~= #mesh.axes) then
    local reason = "%s: %s needs a list of %d placement%s, one for each of its dimensions"
    validate.fail(reason, call, tostring(mesh), #mesh.axes, mesh.axes[2] and "s" or "")
  end
  local list, op = {}, nil
  for i = 1, #mesh.axes do
    local each = not given and placement.Replicate() or assert(given)[i]
    if
      type(each) ~= "table" or not lists.index_of({ "Shard", "Replicate", "Partial" }, each.kind)
    then
      local reason = "%s: a placement is Shard{dim = N}, Replicate() or Partial(op), not %s"
      validate.fail(reason, call, validate.describe(each))
    end
    list[i] = placement[each.kind](each.kind == "Shard" and { dim = each.dim } or each.op)
    local dim = list[i].dim
    if dim and math.abs(dim) > dimensions then
      validate.fail(
        "%s: %s needs more than the tensor's %d dimensions",
        call,
        tostring(list[i]),
        dimensions
      )
    elseif op and list[i].op and list[i].op ~= op then
      validate.fail("%s: one tensor cannot be Partial in both %s and %s", call, op, list[i].op)
    end
    list[i].dim, op = dim and (dim < 0 and dim + dimensions + 1 or dim), op or list[i].op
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
