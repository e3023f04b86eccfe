-- One distrun on each node, with torchrun's flags and variables.
local dist = require "distrun"
local helper = require "support.helper"
local hosts = require "support.hosts"
local nodes = require "support.nodes"
local uv = require "luv"

local SUM = { "--nproc-per-node=2", "-e", "print(dist.rank(), dist.all_reduce(1))" }

local function lines_of(job)
  return helper.sorted_lines(helper.expect(job:finish(), 0).stdout)
end

-- Connects as soon as something listens, and sends the bytes.
local function pester(port, bytes)
  local socket, state
  helper.wait_until(function()
    if not state then
      socket, state = uv.new_tcp(), "connecting"
      socket:connect("127.0.0.1", port, function(problem)
        state = not problem and "connected" or socket:close()
      end)
    end
    return state == "connected"
  end, "the port to open")
  socket:write(bytes)
  return socket
end

describe("nodes that meet", function()
  for _, host in ipairs { "127.0.0.1", "::1" } do
    it("form one world at " .. host .. ", whichever starts first", function()
      if not require("distrun.net.address").is_own(host) then
        pending "this machine lacks that address"
      end
      local start = nodes.meeting(2, host)
      local code = "print(dist.rank(), dist.all_reduce(dist.ones(1e5)):max())"
      local second = start(1, { "--nproc-per-node=1", "-e", code })
      assert.same({ "0\t3", "1\t3" }, lines_of(start(0, { "--nproc-per-node=2", "-e", code })))
      assert.same({ "2\t3" }, lines_of(second))
    end)
  end

  it("number themselves at an endpoint", function()
    local flags = { "--nnodes=2:2", "--rdzv_backend=c10d", "--rdzv_id=7" }
    local arguments = helper.join(flags, { "--rdzv_endpoint=localhost:" .. dist.free_port() }, SUM)
    local first, second = helper.start(arguments), helper.start(arguments)
    local lines = helper.join(lines_of(first), lines_of(second))
    table.sort(lines)
    assert.same({ "0\t4", "1\t4", "2\t4", "3\t4" }, lines)
  end)

  it("make 8 ranks of two pods with PET_NPROC_PER_NODE=4", function()
    local port, pods = dist.free_port(), {}
    for pod = 0, 1 do
      local env = { RANK = pod, WORLD_SIZE = 2, PET_NPROC_PER_NODE = 4 }
      env.MASTER_ADDR, env.MASTER_PORT = "127.0.0.1", port
      pods[pod] = helper.start({ "exec", "sh", "-c", "echo $RANK/$WORLD_SIZE" }, { env = env })
    end
    assert.same({ "0/8", "1/8", "2/8", "3/8" }, lines_of(pods[0]))
    assert.same({ "4/8", "5/8", "6/8", "7/8" }, lines_of(pods[1]))
  end)

  it("take PET_NO_PYTHON, and give their ranks the id", function()
    local env = { PET_NO_PYTHON = 1, PET_RDZV_ID = "abc", PET_NNODES = 1 }
    assert.same(
      { "abc" },
      lines_of(helper.start({ "printenv", "TORCHELASTIC_RUN_ID" }, { env = env }))
    )
  end)

  it("all end with the same status and the same report", function()
    local start, jobs = nodes.meeting(3), {}
    for node = 0, 2 do
      jobs[node] = start(node, { "-e", "if dist.rank() == 1 then os.exit(9) end dist.sleep(999)" })
    end
    for node = 0, 2 do
      helper.expect(jobs[node]:finish(), 9, "job failed: rank 1 exited with status 9")
      assert.equal(jobs[0].stderr, jobs[node].stderr)
    end
  end)

  it("restart together", function()
    local start = nodes.meeting(2)
    local code = "assert(dist.restart_count() + dist.rank() ~= 0) print(dist.all_reduce(1))"
    local arguments = { "--max-restarts=1", "-e", code }
    local second = start(1, arguments)
    assert.same({ { "2" }, { "2" } }, { lines_of(start(0, arguments)), lines_of(second) })
  end)

  it("end when the first one is killed", function()
    local start = nodes.meeting(2)
    local arguments = { "-e", "dist.barrier() io.stderr:write 'up\\n' dist.sleep(999)" }
    local first, second = start(0, arguments), start(1, arguments):expect("up", 1, "stderr")
    first:signal("sigkill"):finish(5)
    helper.expect(second:finish(), 1, "first node")
  end)

  it("name those that never come", function()
    local start = nodes.meeting(4)
    local third = start(2, SUM)
    local first = start(0, helper.join({ "--timeout=2", "--notice=1" }, SUM))
    helper.expect(first:finish(), 1, "still waiting", "of waiting for nodes 1,3 to join")
    helper.expect(third:finish(), 1, "of waiting for nodes 1,3 to join")
    helper.expect(start(1, { "--timeout=0.2", "-e", "" }):finish(), 1, "Connection refused")
  end)

  it("heed Ctrl-C while they wait", function()
    for node = 0, 1 do
      local job = nodes.meeting(2)(node, { "--notice=10ms", "-e", "" })
      helper.expect(job:expect("still waiting", 1, "stderr"):signal("sigint"):finish(), 130)
    end
  end)

  it("fail at once on a port that is busy", function()
    local start, port = nodes.meeting(2)
    local listener = require("distrun.native").listen("127.0.0.1", port)
    helper.expect(start(0, SUM):finish(), 2, "cannot use port " .. port)
    listener:close()
  end)

  it("refuse a wrong secret, and are not harmed by junk", function()
    local start, port = nodes.meeting(2)
    local right = { env = { DISTRUN_SECRET = "right" } }
    local first, sockets = start(0, SUM, right), {}
    for i, junk in ipairs { "", "GET / HTTP/1.1\r\n\r\n", ("\255"):rep(99999), ("\1\0"):rep(9) } do
      sockets[i] = pester(port, junk)
    end
    for _, secret in ipairs { "wrong", "" } do
      local stranger = start(1, SUM, { env = { DISTRUN_SECRET = secret } })
      helper.expect(stranger:finish(), 1, "it has another secret")
    end
    assert.same({ "2\t4", "3\t4" }, lines_of(start(1, SUM, right)))
    assert.same({ "0\t4", "1\t4" }, lines_of(first))
    for _, socket in ipairs(sockets) do
      socket:close()
    end
  end)

  it("have ranks that are not harmed by junk on their own ports", function()
    local start = nodes.meeting(2)
    local code = [[local listeners = {}
      for line in io.lines "/proc/self/net/tcp" do
        local port, inode = line:match ":(%x+) 00000000:0000 0A.- +%d+ +%d+ (%d+) "
        listeners["socket:[" .. tostring(inode) .. "]"] = port and tonumber(port, 16)
      end
      for descriptor = 3, 99 do
        local port = listeners[require("luv").fs_readlink("/proc/self/fd/" .. descriptor)]
        if port then print("port " .. port) end
      end
      local is_done = false
      dist.on_signal("USR1", function() is_done = true end)
      print "ready"
      while not is_done do dist.sleep(0.01) end
      print("sum " .. dist.all_reduce(1))]]
    local jobs, sockets = { start(0, { "-e", code }), start(1, { "-e", code }) }, {}
    for node, job in ipairs(jobs) do
      local port = tonumber(job:expect("ready").stdout:match "port (%d+)")
      -- The last has the length of the other rank's greeting, and its number.
      for _, junk in ipairs { "", ("\255"):rep(99999), string.char(2 - node) .. ("\0"):rep(19) } do
        sockets[#sockets + 1] = pester(port, junk)
      end
    end
    for _, job in ipairs(jobs) do
      job:signal "sigusr1"
    end
    for _, job in ipairs(jobs) do
      assert.matches("sum 2\n$", helper.expect(job:finish(), 0).stdout)
    end
    for _, socket in ipairs(sockets) do
      socket:close()
    end
  end)

  it("send each other code only with a secret", function()
    local start = nodes.meeting(2)
    helper.expect(start(0, { "repl" }):finish(), 2, "set DISTRUN_SECRET")
    local options = { env = { DISTRUN_SECRET = "s" }, input = "dist.all_reduce(1)\n" }
    local second = start(1, { "repl" }, options)
    assert.same({ "[0-1] 2" }, lines_of(start(0, { "repl" }, options)))
    helper.expect(second:finish(), 0)
  end)
end)

describe("a node that has joined, while another is still awaited,", function()
  local ONLY_NODE_2 = "for node 2 to join"

  it("keeps the first node's timeout when that node is frozen", function()
    local start = nodes.meeting(3)
    local second = start(1, { "-e", "" })
    local first = start(0, { "--timeout=4", "--notice=10ms", "-e", "" })
    first:expect(ONLY_NODE_2, 1, "stderr"):signal "sigstop"
    second:finish()
    first:signal("sigcont"):finish()
    helper.expect(second, 1, "gave up after 4 s of waiting for the job's first node")
  end)

  it("ends when it is cut off, and can be replaced", function()
    local unshare = { "unshare", "--map-root-user", "--net" }
    helper.need_namespaces("--net", "ip link set lo up")
    local hold = "ip link set lo up && echo ready && exec sleep 120"
    local network = hosts.start(helper.join(unshare, { "sh", "-c", hold })):expect "ready"
    finally(function()
      network:signal("sigkill"):finish()
    end)
    local inside =
      { "nsenter", "--target", network.pid, "--user", "--net", "--preserve-credentials" }
    local function must(command)
      return hosts.must(helper.join(inside, helper.words(command)))
    end
    local function start(node, ...)
      local flags = { helper.binary, "--nnodes=3", "--node-rank=" .. node, ... }
      return hosts.start(helper.join(inside, flags, { "-e", "print(dist.all_reduce(1))" }))
    end

    local second, first = start(1), start(0, "--heartbeat=1", "--notice=10ms")
    first:expect(ONLY_NODE_2, 1, "stderr")
    must "ip link set lo down"
    helper.expect(second:finish(), 1, "the job's first node has been silent for 1 s")
    repeat
      local connections = must "ss --no-header --tcp state established"
    until connections == ""
    must "ip link set lo up"
    for _, job in ipairs { start(2), start(1), first } do
      assert.same({ "3" }, lines_of(job))
    end
  end)
end)

describe("bytes that no secret vouches for", function()
  local buffer, wary = require "string.buffer", require "distrun.util.safe_decoder"

  it("are read as LuaJIT reads them", function()
    local long = ("x"):rep(9000)
    for _, value in ipairs { true, -1, 0.1, 1 / 0, "", long, long:sub(1, 300), { 1, { a = 2 } } } do
      assert.same(value, wary(buffer.encode(value)):decode())
    end
    assert.equal("-2LL", tostring(wary(buffer.encode(helper.integer "-2LL")):decode()))
  end)

  it("cannot hold a pointer, a huge table or endless nesting", function()
    for _, bytes in ipairs { "\5pointer!", "\12\255\255\255\255\127", ("\12\2"):rep(99), "\255" } do
      assert.has_error(function()
        wary(bytes):decode()
      end)
    end
    local forged = wary("\7\1\2\3\4\5\0\250\255"):decode()
    assert.is_true(type(forged) == "number" and forged ~= forged)
  end)
end)
