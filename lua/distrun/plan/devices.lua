-- Which device and which CPUs each rank of a node gets.
local lazy = require "distrun.util.lazy"
local programs = require "distrun.plan.program"

local affinity = lazy "distrun.plan.affinity"

local rank_devices = {}

---@param needed integer
---@param devices distrun.RoleDevices
---@return string
local function explain_shortage(needed, devices)
  local visible = #devices.accelerators
  return ("%d ranks need a device each, but only %d %s device%s visible; %s, %s"):format(
    needed,
    visible,
    devices.type,
    visible == 1 and " is" or "s are",
    devices.type == "npu" and "HCCL cannot share one" or "--share-devices lets them share",
    "and --device cpu runs them on the CPU"
  )
end

---Sets `device` and `cpus` of a node's ranks. The accelerators go, in order, to the ranks that use
---one. External ranks get only a device type, and choose the device themselves.
---@param plan distrun.Plan
---@param node_ranks distrun.RankPlan[]
---@param inventory distrun.Inventory
---@return boolean? shares_devices whether some ranks share an accelerator; nil on an error
---@return string? err
function rank_devices.assign(plan, node_ranks, inventory)
  local options, taken, shares_devices = plan.options, 0, false
  for i, rank in ipairs(node_ranks) do
    local devices = inventory.devices[rank.role.name]
    local accelerators = devices.accelerators
    local may_share = (inventory.options or options).share_devices == true
    rank.device = devices.type
    -- Under another launcher, the inventory is that of the node's first task. If that sees fewer devices
    -- than there are tasks, the others may each have their own.
    local is_chosen_by_rank = plan.mode.has_node_daemons
      and #accelerators < #node_ranks
      and not may_share
    if #accelerators > 0 and not is_chosen_by_rank then
      local accelerator = accelerators[taken % #accelerators + 1]
      rank.device = devices.type .. ":" .. accelerator.index
      rank.cpus = accelerator.cpus
      taken = taken + 1
      shares_devices = may_share and taken > #accelerators
      local is_last_of_role = i == #node_ranks or node_ranks[i + 1].role ~= rank.role
      if is_last_of_role and taken > #accelerators and (not may_share or devices.type == "npu") then
        local shortage = programs.in_role(rank.role, explain_shortage(taken, devices))
        if not plan.program.is_torchruns or options.device then
          return nil, shortage
        end
        plan.warnings[1] = shortage -- torchrun would start them, and they may not use any device.
      end
    end
  end
  if inventory.cpu_sets then
    local own = inventory.options and inventory.options.map_by or options.map_by
    local assigned = own
        and affinity.map(own, #node_ranks, inventory.cpu_sets, inventory.cpu_domains)
      or affinity.assign(options.bind, #node_ranks, inventory.cpu_sets)
    for i, cpus in ipairs(assigned) do
      node_ranks[i].cpus = cpus
    end
  end
  return shares_devices
end

---The ranks of a role must use the same type of device on all nodes.
---@param all_ranks distrun.RankPlan[]
---@return string? err
---@return integer? node the one to blame
function rank_devices.check_types(all_ranks)
  local first_of_role = {}
  for _, rank in ipairs(all_ranks) do
    local first = first_of_role[rank.role] or rank
    first_of_role[rank.role] = first
    local expected, found = first.device:match "^%a+", rank.device:match "^%a+"
    if found ~= expected then
      local err = "%s would use %s, but %s would use %s; --device names one for all"
      local blamed = found == "cpu" and rank or first
      return err:format(first.host, expected, rank.host, found), blamed.node_rank
    end
  end
  return nil
end

return rank_devices
