-- The owner's side of the handshake in secure_link.lua, and the one loop that admits callers. It
-- never waits for a single caller, so one that stays silent holds nobody up.
local codec = require "distrun.util.codec"
local failure = require "distrun.util.failure"
local native = require "distrun.native"
local protocol = require "distrun.net.protocol"
local secure_link = require "distrun.net.secure_link"
local tasks = require "distrun.util.tasks"

local POLL_INTERVAL = 0.05

---@class distrun.PendingConnection
---@field deadline number
---@field awaits "key"|"proof"|"hello"|"join"
---@field own_proof? string
---@field expected_proof? string
---@field hello? distrun.Message

---Takes over the link of a caller that has the secret, and runs our version.
---@alias distrun.OnJoin fun(link: distrun.Link, hello: distrun.Message, join: distrun.Message)

---@class distrun.Listener
---@field socket distrun.Link
---@field endpoint distrun.Endpoint
---@field pending table<distrun.Link, distrun.PendingConnection>
local Listener = {}
Listener.__index = Listener

---@param socket distrun.Link one that listens at the endpoint
---@param endpoint distrun.Endpoint
---@return distrun.Listener
function Listener.new(socket, endpoint)
  if endpoint.is_unauthenticated then
    codec.use_safe_decoder()
  end
  return setmetatable({ socket = socket, endpoint = endpoint, pending = {} }, Listener)
end

---A caller of another version belongs to our job, since it has the secret. So the job fails.
---@param link distrun.Link
---@param hello distrun.Message
local function check_version(link, hello)
  if hello.version ~= native.version then
    local err = "%s runs distrun %s, but %s runs %s; all nodes need the same version"
    err = err:format(hello.host, hello.version, native.hostname(), native.version)
    protocol.send_result(
      link,
      { status = 1, text = "distrun: " .. err .. "\n", is_unreported = true }
    )
    failure.raise("error", "%s", err)
  end
end

---Takes the message that a connection awaits.
---@param link distrun.Link
---@param connection distrun.PendingConnection
---@param message distrun.Message
---@return boolean is_valid
function Listener:take_step(link, connection, message)
  if message.kind ~= connection.awaits then
    return false
  elseif message.kind == "key" then
    link:send("key", { public_key = link:offer_key() })
    connection.own_proof, connection.expected_proof =
      link:agree(message.public_key, self.endpoint.secret, true)
    connection.awaits = "proof"
  elseif message.kind == "hello" then
    check_version(link, message)
    connection.hello = message
    connection.awaits = "join"
  elseif connection.expected_proof and message.proof == connection.expected_proof then
    link:send("proof", { proof = connection.own_proof })
    link:start_encryption()
    connection.awaits = "hello"
  else
    link:send "proof"
    return false
  end
  return true
end

---Goes through as much of one handshake as has arrived.
---@param link distrun.Link
---@param connection distrun.PendingConnection
---@param on_join distrun.OnJoin
function Listener:advance(link, connection, on_join)
  local message, reason
  repeat
    message, reason = protocol.receive(link, 0)
    if message and connection.awaits == "join" then
      self.pending[link] = nil
      return on_join(link, connection.hello, message)
    end
  until not message or not self:take_step(link, connection, message)
  if reason ~= "timeout" or native.now() > connection.deadline then
    self.pending[link] = nil
    link:close()
  end
end

---Goes on with all handshakes, as far as that needs no waiting.
---@param on_join distrun.OnJoin
function Listener:poll(on_join)
  for link in self.socket.accept, self.socket do
    self.pending[link] = { deadline = native.now() + secure_link.HANDSHAKE_TIMEOUT, awaits = "key" }
  end
  for link, connection in next, self.pending do
    self:advance(link, connection, on_join)
  end
end

---Admits callers until `is_done` says that all who are awaited have come. That function is called
---at least 20 times a second, and at once when one of the links that it gives can be read.
---@param is_done fun(): is_done: boolean, watched: distrun.Link[]
---@param check_deadline distrun.SetupDeadline
---@param on_join distrun.OnJoin
function Listener:admit_until(is_done, check_deadline, on_join)
  while true do
    local done, links = is_done()
    if done then
      return
    end
    links[#links + 1] = self.socket
    for link in next, self.pending do
      links[#links + 1] = link
    end
    tasks.wait(links, math.min(check_deadline(), native.now() + POLL_INTERVAL))
    self:poll(on_join)
  end
end

function Listener:close()
  self.socket:close()
  for link in next, self.pending do
    link:close()
  end
  self.pending = {}
end

return Listener
