-- The part of a plan that the owner sends to a node's agent. Its size does not grow with the ranks or
-- the nodes of a regular job: it has the ranks as ranges, and it lists no hosts.
local node_map = require "distrun.plan.node_map"

local node_plan = {}

---A distrun.Layout without its lists of nodes and ranks.
---@class distrun.PackedLayout: distrun.Layout
---@field ranges distrun.RankRange[]

---@generic T: table
---@param fields T
---@return T
local function copy(fields)
  local copied = {}
  for key, value in next, fields do
    copied[key] = value
  end
  return copied
end

---Only the owner places ranks, so an agent needs no hosts.
---@param options distrun.JobOptions
---@return distrun.JobOptions
function node_plan.pack_options(options)
  local packed = copy(options)
  packed.hosts, packed.spares = nil, nil
  return packed
end

---@param roles distrun.Role[]
---@return distrun.Role[]
function node_plan.pack_roles(roles)
  local packed = {}
  for i, role in ipairs(roles) do
    packed[i] = copy(role)
    packed[i].options = node_plan.pack_options(role.options)
  end
  return packed
end

---@param program distrun.Program
---@return distrun.Program program of that one world
function node_plan.pack_program(program)
  local packed = copy(program)
  packed.others, packed.roles = nil, program.roles and node_plan.pack_roles(program.roles)
  return packed
end

---@param layout distrun.Layout the owner's
---@return distrun.PackedLayout[] layouts by node + 1, each with the pids of that node's ranks only
function node_plan.pack_layouts(layout)
  local common, layouts = copy(layout), {} ---@type table, table[]
  common.names, common.hosts, common.node_of_rank = nil, nil, nil
  common.ranges = node_map.to_ranges(layout.node_of_rank)
  for node = 1, layout.node_count do
    layouts[node] = copy(common)
    layouts[node].pids = layout.pids and {}
  end
  for index, pid in ipairs(layout.pids or {}) do
    layouts[layout.node_of_rank[index] + 1].pids[index] = pid
  end
  return layouts
end

---@param packed distrun.PackedLayout
---@return distrun.Layout? layout nil if it is malformed
function node_plan.unpack_layout(packed)
  local layout = copy(packed) ---@type table
  layout.ranges, layout.node_of_rank = nil, node_map.from_ranges(packed.ranges)
  if not layout.node_of_rank or layout.node_count > #layout.node_of_rank then
    return nil
  end
  layout.names, layout.hosts = {}, {}
  return layout
end

return node_plan
