-- distrun check on real hosts.
local helper = require "support.helper"
local hosts = require "support.hosts"

it("check names a host whose network is throttled", function()
  local shape = "on-host node2 tc qdisc add dev eth0 root tbf rate 100mbit burst 64kb latency 1s"
  hosts.must(helper.words(shape))
  finally(function()
    hosts.must(helper.words "on-host node2 tc qdisc delete dev eth0 root")
  end)
  local run = helper.expect(helper.run { "check", "--hosts=head:1,node[1-3]:1" }, 3)
  assert.matches(
    "^rank 2 on node2: link: its links to other hosts carry [^\n]*\n1 finding ",
    run.stdout
  )
end)

it("check outlives a dead rank under srun", function()
  local run =
    hosts.run { "srun", "-N3", "--quiet", helper.binary, "check", "--inject=rank=1,action=kill" }
  assert.equal(
    "rank 1 on node2: link: was killed by SIGKILL\n1 finding among 3 ranks on 3 hosts\n",
    helper.expect(run, 3).stdout
  )
end)

it("check names a dead link, and keeps the other hosts", function()
  hosts.must(helper.words "ip -n node2 route add blackhole 10.77.0.3/32")
  finally(function()
    hosts.must(helper.words "ip -n node2 route delete blackhole 10.77.0.3/32")
  end)
  local run =
    helper.run(helper.words "check --hosts=head:1,node[1-3]:1 --timeout=2 --message=1K --healthy=-")
  assert.matches(
    "ranks 2%-3 on node2,node3: link: [^\n]* carries nothing[^\n]*\n1 finding ",
    run.stderr
  )
  assert.equal("head slots=1\nnode1 slots=1\n", helper.expect(run, 3).stdout)
end)
