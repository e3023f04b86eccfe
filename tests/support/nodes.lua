-- Jobs of several nodes on this machine. Each node has its own supervisor, and they talk over loopback.
local dist = require "distrun"
local helper = require "support.helper"

local nodes = {}

nodes.ssh = helper.root .. "/tests/doubles/ssh"

-- distrun's options for these hosts, followed by the other arguments.
function nodes.on(hosts, ...)
  return { "--ssh", nodes.ssh, "--iface", "lo", "--hosts", hosts, ... }
end

function nodes.run_code(hosts, code, ...)
  return helper.run(helper.join(nodes.on(hosts, ...), { "-e", code }))
end

-- Gives a function that starts one node of a job of `count`, as a user of torchrun's flags would.
function nodes.meeting(count, host)
  local port = tostring(dist.free_port())
  return function(node, arguments, options)
    local place = { "--nnodes", tostring(count), "--node-rank", tostring(node) }
    local master = { "--master-addr", host or "127.0.0.1", "--master-port", port }
    return helper.start(helper.join(place, master, arguments), options)
  end,
    tonumber(port)
end

local function one_host_each(count)
  return ("n[1-%d]"):format(count)
end

local function on_own_nodes(count, body, options)
  options = options or {}
  options.hosts, options.ssh, options.iface = one_host_each(count), nodes.ssh, "lo"
  return helper.on_ranks(count, body, options)
end

-- The helper's ways to run ranks, on one node and with a node for each rank.
nodes.LAYOUTS = {
  {
    name = "on one node",
    on_ranks = helper.on_ranks,
    it_on = helper.it_on,
    run_code = helper.run_code,
  },
  {
    name = "on several nodes",
    on_ranks = on_own_nodes,
    it_on = function(count, name, body)
      require("busted").it(name, function()
        on_own_nodes(count, body)
      end)
    end,
    run_code = function(count, code, ...)
      -- A test's short --timeout is for its calls, and would otherwise also limit the nodes' start.
      return nodes.run_code(one_host_each(count), code, "--rdzv-conf=join_timeout=120", ...)
    end,
  },
}

return nodes
