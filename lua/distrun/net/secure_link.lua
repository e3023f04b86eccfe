-- The links on which a job of several nodes is set up. Both sides show a fresh key, and prove that
-- they have the secret: the caller first, so that a stranger who calls learns nothing. From then on
-- the link is sealed, and each frame is one table. The first is the caller's greeting.
local codec = require "distrun.util.codec"
local native = require "distrun.native"

local channel = {}

---Where a job's owner listens, and what gets one in.
---@class distrun.Invitation
---@field addresses? string[]
---@field port? integer
---@field local_name? string of an abstract socket, in place of those two
---@field secret string
---@field is_exposed? boolean others may know the secret

local HANDSHAKE_SECONDS, CONNECT_SECONDS = 10, 3

---The invitation to a place that the user has named.
---@param host string
---@param port integer
---@param job string tells it from other jobs that may come there
---@return distrun.Invitation
function channel.public_invitation(host, port, job)
  local secret = os.getenv "DISTRUN_SECRET" or ""
  return {
    addresses = { host },
    port = port,
    secret = secret .. "\0" .. job,
    is_exposed = secret == "",
  }
end

---@param invitation distrun.Invitation
---@return string
function channel.describe(invitation)
  if invitation.local_name then
    return "on this host"
  end
  return ("at port %d of %s"):format(invitation.port, table.concat(invitation.addresses, " or "))
end

---@param link distrun.Link
---@param deadline? number
---@return string[]? fields
---@return string? obstacle "timeout" or "closed"
local function receive_fields(link, deadline)
  while true do
    local kind, fields = link:receive(deadline)
    if kind == "hello" then
      return fields
    elseif fields ~= "signal" then
      return nil, kind and "closed" or fields
    end
  end
end

---@param link distrun.Link
---@param message table
---@return boolean sent
function channel.send(link, message)
  return link:send("hello", { codec.encode("distrun", message) })
end

---@param link distrun.Link
---@param deadline? number
---@return table? message
---@return string? obstacle "timeout" or "closed"
function channel.receive(link, deadline)
  local fields, obstacle = receive_fields(link, deadline)
  if not fields then
    return nil, obstacle
  end
  local ok, message = pcall(codec.decode, fields[1])
  if not ok or type(message) ~= "table" then
    return nil, "closed"
  end
  return message
end

---@param link distrun.Link
---@param secret string
---@param deadline number
---@return string? problem
---@return boolean? is_final
local function prove(link, secret, deadline)
  link:send("hello", { link:offer_key() })
  local own, expected = link:agree((receive_fields(link, deadline) or {})[1], secret, false)
  local answer = own and link:send("hello", { own }) and receive_fields(link, deadline)
  if not answer then
    return "what listens there does not answer as distrun does"
  elseif answer[1] ~= expected then
    return "it has another secret or job id; DISTRUN_SECRET and --rdzv-id must be the same on all nodes",
      true
  end
  link:seal()
  return nil
end

---One try.
---@param invitation distrun.Invitation
---@param greeting table
---@param deadline? number
---@return distrun.Link? link
---@return string? problem
---@return boolean? is_final trying again is of no use
function channel.dial(invitation, greeting, deadline)
  if invitation.is_exposed then
    codec.distrust()
  end
  local now = native.now()
  local link, problem
  deadline = math.min(deadline or math.huge, now + HANDSHAKE_SECONDS)
  if invitation.local_name then
    link, problem = native.connect_link(invitation.local_name)
  else
    link, problem = native.connect(
      invitation.addresses,
      invitation.port,
      math.min(deadline, now + CONNECT_SECONDS)
    )
  end
  if not link then
    return nil, problem
  end
  local unproven, is_final = prove(link, invitation.secret, deadline)
  if unproven then
    link:close()
    return nil, unproven, is_final
  end
  greeting.version, greeting.host = native.version, native.hostname()
  greeting.address = greeting.address or link:ends()
  channel.send(link, greeting)
  return link
end

---@class distrun.Caller
---@field deadline number
---@field step "key"|"proof"|"greeting"
---@field own? string
---@field expected? string

---The side that listens. It never waits for a caller, so one that is silent holds nobody up.
---@class distrun.Door
---@field listener distrun.Link
---@field secret string
---@field callers table<distrun.Link, distrun.Caller>
local Door = {}
Door.__index = Door

---@param listener distrun.Link
---@param invitation distrun.Invitation
---@return distrun.Door
function channel.open_door(listener, invitation)
  if invitation.is_exposed then
    codec.distrust()
  end
  return setmetatable({ listener = listener, secret = invitation.secret, callers = {} }, Door)
end

---@param link distrun.Link
---@param caller distrun.Caller
---@return table? greeting
---@return string? obstacle
function Door:advance(link, caller)
  while caller.step ~= "greeting" do
    local fields, obstacle = receive_fields(link, 0)
    if not fields then
      return nil, obstacle
    elseif caller.step == "key" then
      local key = link:offer_key()
      caller.own, caller.expected = link:agree(fields[1], self.secret, true)
      caller.step = "proof"
      link:send("hello", { key })
    elseif caller.expected and fields[1] == caller.expected then
      caller.step = "greeting"
      link:send("hello", { caller.own })
      link:seal()
    else
      link:send("hello", { "refused" })
      return nil, "closed"
    end
  end
  return channel.receive(link, 0)
end

---Waits until a caller or one of `others` has something new, and lets in those who are through.
---@param deadline number
---@param others distrun.Link[]
---@param admit fun(link: distrun.Link, greeting: table)
function Door:attend(deadline, others, admit)
  others[#others + 1] = self.listener
  for link in next, self.callers do
    others[#others + 1] = link
  end
  native.wait_for_links(others, deadline)
  for link in self.listener.accept, self.listener do
    self.callers[link] = { deadline = native.now() + HANDSHAKE_SECONDS, step = "key" }
  end
  for link, caller in next, self.callers do
    local greeting, obstacle = self:advance(link, caller)
    if greeting then
      self.callers[link] = nil
      admit(link, greeting)
    elseif obstacle == "closed" or native.now() > caller.deadline then
      self.callers[link] = nil
      link:close()
    end
  end
end

function Door:close()
  self.listener:close()
  for link in next, self.callers do
    link:close()
  end
  self.callers = {}
end

return channel
