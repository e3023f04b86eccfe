-- Planning for the commands that go on without the hosts that cannot take part: check and each.
local lists = require "distrun.util.lists"

local absent_hosts = {}

---@class distrun.AbsentHost
---@field host string
---@field message string

---@param hosts distrun.Host[]
---@return integer
local function count_slots(hosts)
  local count = 0
  for _, host in ipairs(hosts) do
    count = count + (host.slots or 1)
  end
  return count
end

---@param owner distrun.Owner whose hosts are changed
---@param absent distrun.AbsentHost[] gets the hosts that are left out
---@return distrun.Plan? plan nil, without an error, if no host is left
---@return string? err
function absent_hosts.plan(owner, absent)
  local options, cluster = owner.options, owner.cluster
  local ok, plan, err = pcall(owner.plan, owner)
  if ok and plan then
    return plan
  end
  local blamed = cluster and owner.mode.owner_starts_nodes and cluster:drop_blamed()
  if not cluster or not blamed then
    if not ok then
      error(plan, 0)
    end
    return nil, err
  end
  local all = options.hosts or assert(cluster.hosts)
  for _, host in ipairs(all) do
    absent[#absent + 1] = blamed[host.name]
        and { host = host.name, message = tostring(err or plan) }
      or nil
  end
  local left = lists.filter(all, function(host)
    return not blamed[host.name]
  end)
  if #left == 0 or #left == #all then
    return nil
  end
  options.hosts, cluster.hosts = options.hosts and left, cluster.hosts and left
  if type(options.nproc) == "number" then
    options.nproc = math.max(math.floor(options.nproc * count_slots(left) / count_slots(all)), 1)
  end
  return absent_hosts.plan(owner, absent)
end

return absent_hosts
