-- Nodes that come and go where the user starts one distrun on each: spares, and elastic jobs.
local deadlines = require "distrun.net.deadline"
local lists = require "distrun.util.lists"
local native = require "distrun.native"

local late_nodes = {}

-- An elastic job that has its fewest nodes waits this many seconds for more.
local LAST_CALL = 5

---@param cluster distrun.Cluster
---@return distrun.Host[] hosts the owner's, and those whose agents are there
local function list_present(cluster)
  cluster:seat_spares()
  return lists.filter(cluster.places, function(host)
    return host.name == cluster.own_name or not cluster:is_vacant(host.name)
  end)
end

---Decides which nodes the next attempt has. It raises a failure if too few come.
---@param cluster distrun.Cluster
function late_nodes.gather(cluster)
  local least, last_call = cluster.options.min_nodes, math.huge
  if not least then
    return cluster:seat_spares()
  end
  local last_call_timeout = (cluster.options.rdzv_conf or {}).last_call or LAST_CALL
  local check_deadline = deadlines.for_setup(cluster.options, function()
    return ("at least %d nodes, of which %d have come"):format(least, #list_present(cluster))
  end)
  assert(cluster.listener):admit_until(function()
    cluster:check_interruption()
    cluster.hosts = list_present(cluster)
    last_call = #cluster.hosts >= least and math.min(last_call, native.now() + last_call_timeout)
      or math.huge
    return #cluster.hosts == #cluster.places or native.now() >= last_call, {}
  end, function()
    return last_call < math.huge and last_call or check_deadline()
  end, function(link, hello, join)
    cluster:on_join(link, hello, join)
  end)
end

---Admits the nodes that call while an attempt runs.
---@param cluster distrun.Cluster
---@return boolean can_grow the next attempt would have more nodes
function late_nodes.poll(cluster)
  assert(cluster.listener):poll(function(link, hello, join)
    cluster:on_join(link, hello, join)
  end)
  return #cluster.hosts < #cluster.places and #list_present(cluster) > #cluster.hosts
end

return late_nodes
