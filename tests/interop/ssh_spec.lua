-- Real ssh, to hosts that are network namespaces.
local helper = require "support.helper"
local hosts = require "support.hosts"

local THREE, DISK = "--hosts=node[1-3]:2", "/run/hosts/disk"
local IDLE = 'os.execute "sleep 999 &" dist.barrier() io.stderr:write "up\\n" dist.sleep(999)'

-- Runs a shell command with one of its own in place of /etc/hosts.
local function with_names(names, command)
  local prepare = [[echo "$NAMES" >/run/hosts/$$ && mount --bind /run/hosts/$$ /etc/hosts]]
  return hosts.start(
    { "unshare", "--mount", "sh", "-c", prepare .. " && exec " .. command, helper.binary },
    { env = { NAMES = names } }
  )
end

describe("over ssh", function()
  after_each(function()
    hosts.expect_nothing_left()
  end)

  it("a script and its modules need no shared disk", function()
    helper.write(DISK .. "/job.lua", 'print(require "part"(), (io.open(arg[0])))')
    helper.write(DISK .. "/part.lua", 'return require("distrun").hostname')
    local output = hosts.must { helper.binary, "--hosts=node1,root@10.77.0.2", DISK .. "/job.lua" }
    assert.same({ "node1\tnil", "node2\tnil" }, helper.sorted_lines(output))
  end)

  it("so do those of a role's script", function()
    helper.write(DISK .. "/role.lua", 'print((require "seven"))')
    helper.write(DISK .. "/seven.lua", "return 7")
    local code =
      "dist.launch { hosts = 'node1', iface = 'eth0', { name = 'a', script = 'role.lua' } }"
    assert.equal("7\n", hosts.must({ helper.binary, "-e", code }, { cwd = DISK }))
  end)

  it("a suite fails where its specs are missing", function()
    helper.write(DISK .. "/a_spec.lua", 'it("passes", function() end)')
    for _, list in ipairs { "node1,node2", "head,node1" } do
      local run = hosts.run { helper.binary, "--hosts", list, "test", DISK .. "/a_spec.lua" }
      assert.matches("has 0 of the 1 spec files", helper.expect(run, 1).stdout)
    end
  end)

  it("arguments and variables arrive unchanged", function()
    local text = "a b 'c' \"d\" $HOME $(id) (e) \\ ;\nf"
    local echo = { "exec", "sh", "-c", 'printf %s "$V|$0"', text }
    local command = helper.join({ helper.binary, "--hosts=node1", "--env", "V=" .. text }, echo)
    assert.equal(text .. "|" .. text, hosts.must(command))
  end)

  it("this host takes part without ssh, and a decoy interface is passed over", function()
    hosts.must { "ip", "link", "add", "decoy", "type", "bridge" }
    finally(function()
      hosts.must { "ip", "link", "delete", "decoy" }
    end)
    hosts.must { "ip", "address", "add", "10.1.1.1/24", "dev", "decoy" }
    hosts.must { "ip", "link", "set", "decoy", "up" }
    local output =
      hosts.must { helper.binary, "--hosts=head:3,node1:3", "tests/interop/answer.lua" }
    assert.equal(6, helper.count(output, "distrun 2 nodes: 21 "))
  end)

  it("Gloo conforms", function()
    require("support.conformance").expect(100, { THREE }, "gloo", { "random", 1, 400 })
  end)

  it("another version is refused", function()
    local older = ('#!/bin/sh\nexec "%s" --agent=0.0.1\n'):format(helper.binary)
    hosts.must { "chmod", "+x", helper.write("/run/hosts/other", older) }
    local run =
      hosts.run { helper.binary, "--hosts=node1", "--remote-distrun=/run/hosts/other", "-e", "" }
    helper.expect(run, 1, "node1 has distrun", "but the job needs 0.0.1")
  end)

  it("a mismatch ends all nodes", function()
    local code = "dist.all_reduce(dist.ones(9), { op = dist.rank() == 5 and 'max' or 'sum' })"
    helper.expect(hosts.run { helper.binary, THREE, "-e", code }, 1, "disagree", "on node3")
  end)

  it("SIGKILL of distrun leaves nothing on any host", function()
    helper.start({ THREE, "-e", IDLE }):expect("up", 6, "stderr"):signal("sigkill"):finish(5)
  end)

  it("a cut link ends the job on both sides", function()
    local job = helper.start({ THREE, "--heartbeat=1s", "-e", IDLE }):expect("up", 6, "stderr")
    hosts.must { "ip", "link", "set", "node2", "nomaster" }
    finally(function()
      hosts.must { "ip", "link", "set", "node2", "master", "switch" }
    end)
    helper.expect(job:finish(5), 1, "node 1 (node2), with ranks 2-3, has been silent for 1 s")
    hosts.expect_nothing_left()
  end)

  local BUSY = [[local t, uv = dist.ones(tonumber(arg[1])), require "luv"
    dist.all_reduce(t) io.stderr:write "up\n"
    while true do dist.all_reduce(t, { op = "max" }) end]]

  local function isolate(state)
    for _, host in ipairs { "node2", "node3" } do
      hosts.must { "bridge", "link", "set", "dev", host, "isolated", state }
    end
  end

  for name, count in pairs { ["a small call"] = "1", ["a transfer"] = "1e6" } do
    it("a node that is cut off in " .. name .. " takes the blame for a timeout alone", function()
      local job = helper
        .start({ THREE, "--timeout=3", "--heartbeat=8", "-e", BUSY, count })
        :expect("up", 6, "stderr")
      hosts.must { "ip", "link", "set", "node2", "nomaster" }
      finally(function()
        hosts.must { "ip", "link", "set", "node2", "master", "switch" }
      end)
      helper.expect(
        job:finish(15),
        1,
        "timed out after 3 s waiting for ranks 2-3: their node does not answer\n"
      )
      hosts.expect_nothing_left(15)
    end)

    for _, limit in ipairs { "--timeout=3", "--heartbeat=1s" } do
      it("a link that is cut in " .. name .. " is named by its hosts under " .. limit, function()
        local job = helper.start({ THREE, limit, "-e", BUSY, count }):expect("up", 6, "stderr")
        isolate "on"
        finally(function()
          isolate "off"
        end)
        helper.expect(job:finish(5), 1, "the link between node2 and node3 is cut\n")
      end)
    end
  end

  it("a host that is down is named", function()
    local run = hosts.run { helper.binary, "--hosts=node1,10.77.0.200", "--timeout=2", "-e", "" }
    helper.expect(run, 1, "10.77.0.200")
  end)
end)

describe("one distrun on each host", function()
  local SUM = [[-e 'print(dist.all_reduce(dist.ones(1e5)):max())']]

  for case, names in pairs {
    ["whose own name means loopback"] = { "127.0.1.1 node1", "10.77.0.1 node1", "node1" },
    ["that have no names"] = { "", "", "10.77.0.1" },
    ["over IPv6"] = { "", "", "fd77::1" },
  } do
    it("joins hosts " .. case, function()
      local jobs = {}
      for node = 1, 2 do
        local flags = ("--nnodes 2 --node-rank %d --master-addr %s"):format(node - 1, names[3])
        jobs[node] = with_names(names[node], ('on-host node%d "$0" %s %s'):format(node, flags, SUM))
      end
      for node = 1, 2 do
        assert.equal("2\n", helper.expect(jobs[node]:finish(), 0).stdout)
      end
    end)
  end

  for family, removal in pairs {
    IPv4 = "echo 1 >/proc/sys/net/ipv6/conf/all/disable_ipv6",
    IPv6 = "ip address delete 127.0.0.1/8 dev lo",
  } do
    it("works with only " .. family, function()
      local command = ([[ip link set lo up && %s && exec "$0" --hosts a,b --ssh "$1" %s]]):format(
        removal,
        SUM
      )
      local ssh = helper.root .. "/tests/doubles/ssh"
      assert.equal(
        "2\n2\n",
        hosts.must { "unshare", "--net", "sh", "-c", command, helper.binary, ssh }
      )
    end)
  end
end)
