-- What a job's owner asks of the other nodes' agents about a plan.
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local script = require "distrun.rank.script"

local bundle = lazy "distrun.rank.bundle"
local uv = lazy "luv"

local orders = {}

---@param kind string
---@param plan distrun.Plan
---@return fun(name: string): table
local function about(kind, plan)
  local program, nodes = {}, {}
  for key, value in next, plan.program do
    program[key] = key ~= "others" and value or nil
  end
  for index, name in ipairs(plan.layout.names) do
    nodes[name] = index - 1
  end
  local cluster = assert(plan.cluster)
  return function(name)
    return {
      kind = kind,
      options = plan.options,
      program = cluster.is_led and program or nil,
      has_company = plan.has_company,
      layout = plan.layout,
      node = nodes[name],
      address = cluster:address_of(name),
    }
  end
end

---Has each node plan its own ranks, and notes their devices.
---@param plan distrun.Plan
---@return string? refusal
function orders.check(plan)
  local cluster, layout = assert(plan.cluster), plan.layout
  local answers, refusal = cluster:ask(layout.names, about("plan", plan))
  local first_of = {}
  for _, rank in ipairs(not refusal and plan.ranks or {}) do
    local answer = answers[layout.names[rank.node_rank + 1]]
    rank.device = answer and answer.devices[rank.local_rank + 1] or rank.device
    local first, kind = first_of[rank.role] or rank, rank.device:match "^%a+"
    first_of[rank.role], plan.device = first, kind ~= "cpu" and kind or plan.device
    if first.device:match "^%a+" ~= kind then
      cluster.blamed = { layout.names[(kind == "cpu" and rank or first).node_rank + 1] }
      local unlike = "%s would use %s, but %s would use %s; --device names one for all"
      return unlike:format(first.host, first.device:match "^%a+", rank.host, kind)
    end
  end
  return refusal
end

---The wall clock less the monotonic one, by which the nodes' traces are laid side by side.
---@return number microseconds
function orders.clock_base()
  local seconds, microseconds = uv.gettimeofday()
  return seconds * 1e6 + microseconds - native.now() * 1e6
end

---@param plan distrun.Plan
---@param request? distrun.Request
---@return table<integer, distrun.Link> ties by node
function orders.start(plan, request)
  local cluster, describe = assert(plan.cluster), about("start", plan)
  local source = request and request.script
  local folder = source and source.folder or script.current.folder
  local sources = { source or { text = script.current.text or "" } }
  for _, role in ipairs(plan.program.roles or {}) do
    sources[#sources + 1] = role.request and role.request.script
  end
  local surroundings = cluster.is_led
    and {
      script_folder = folder,
      modules = bundle(sources),
      path = package.path,
      cpath = package.cpath,
      has_terminal = native.is_terminal(1),
    }
  local by_name = cluster:tie(plan.layout.names, function(name)
    local order = describe(name)
    order.request = (cluster.is_led or request and request.call) and request or nil
    order.surroundings, order.clock_base = surroundings, orders.clock_base()
    return order
  end)
  local ties = {}
  for index, name in ipairs(plan.layout.names) do
    ties[index - 1] = by_name[name]
  end
  return ties
end

return orders
