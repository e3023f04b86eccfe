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

return nodes
