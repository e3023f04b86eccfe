-- Messages in Lua, over a real socket.
local dist = require "distrun"
local helper = require "support.helper"
local native = require "distrun.native"
local protocol = require "distrun.net.protocol"

describe("a message", function()
  local sender, receiver

  before_each(function()
    local name = "distrun-spec-" .. native.random_id()
    local socket = assert(native.listen_locally(name))
    receiver = assert(native.connect_link(name))
    sender = assert(socket:accept())
    socket:close()
  end)

  after_each(function()
    sender:close()
    receiver:close()
  end)

  for kind, fields in pairs {
    kill = { is_grace_over = true },
    heartbeat = {},
    stop = { signal = 15 },
    job_error = { status = -3, text = "a\0b", node = 0 },
    program = { is_lua = false, arguments = { "sh", "", "a\0b" }, variables = {} },
    rank_states = { runs = { 0, 131071, -1, 2 } },
    rank_event = { rank = 1, topic = "row", value = { nested = { 1.5, true } } },
    store_reply = { rank = 0, request_id = 2 ^ 53, has_more = false, culprits = {} },
  } do
    it("keeps the fields of " .. kind, function()
      assert.is_true(sender:send(kind, fields))
      local received = protocol.receive(receiver)
      assert.equal(kind, received.kind)
      received.kind = nil
      assert.same(fields, setmetatable(received, nil))
    end)
  end

  for expected, message in pairs {
    ["there is no message 'halt'"] = { "halt", {} },
    ["the message stop lacks its field 'signal'"] = { "stop", { reason = "quit" } },
    ["the message stop has no field 'why'"] = { "stop", { signal = 15, why = "quit" } },
    ["the message suspend lacks its field 'is_suspended'"] = { "suspend" },
    ["'signal' of the message stop has the wrong type"] = { "stop", { signal = "15" } },
    ["'pid' of the message watch_rank has the wrong type"] = { "watch_rank", { pid = 1.5 } },
    ["'rank' of the message signal has the wrong type"] = { "signal", { number = 1, rank = -1 } },
    ["'ranks' of the message deadlock has the wrong type"] = { "deadlock", { ranks = { "0" } } },
    ["inventory.run is a function"] = { "inventory", { inventory = { run = print } } },
  } do
    it("is refused where " .. expected, function()
      assert.error_matches(function()
        sender:send(message[1], message[2])
      end, expected, 1, true)
      assert.same({ nil, "timeout" }, { protocol.receive(receiver, 0) })
    end)
  end

  it("has no field that its definition lacks", function()
    sender:send("stop", { signal = 15 })
    local received = protocol.receive(receiver)
    assert.is_nil(received.reason)
    assert.error_matches(function()
      return received.reasons
    end, "the message stop has no field 'reasons'")
  end)

  it("is awaited by its kind, until a deadline or the end of the link", function()
    sender:send "heartbeat"
    sender:send("port", { port = 80 })
    assert.equal(80, protocol.expect(receiver, "port").port)
    assert.same({ nil, "timeout" }, { protocol.expect(receiver, "port", dist.now() + 0.01) })
    assert.is_false(protocol.has_closed(receiver))
    sender:close()
    assert.same({ nil, "closed" }, { protocol.expect(receiver, "port") })
  end)
end)

describe("a message in C", function()
  local function compile(arguments)
    local code = '#include "base/message.h"\nint f(void) { return MESSAGE(signal, %s)->type; }'
    local options = { program = "cc", input = code:format(arguments) }
    return helper.run({ "-Isrc", "-fsyntax-only", "-xc", "-" }, options)
  end

  it("compiles only with all of its fields", function()
    helper.expect(compile ".number = 1, .rank = 0", 0)
    helper.expect(compile ".number = 1", 1, "every field of the message must be given")
  end)
end)

describe("a listener", function()
  it("tells a caller of another version so, and fails the job", function()
    local port = dist.free_port()
    local owner = helper.start { "--nnodes=2", "--node-rank=0", "--master-port=" .. port, "-e", "" }
    local code = "require('distrun.native').version = '0.0.1' "
      .. "os.exit(require('distrun.cli').run { '--nnodes=2', '--node-rank=1', '--master-port=%d', '-e', '' })"
    local text = "runs distrun 0.0.1, but " .. dist.hostname() .. " runs " .. dist.version
    helper.expect(helper.run { "-e", code:format(port) }, 1, text)
    helper.expect(owner:finish(), 1, text)
  end)
end)
