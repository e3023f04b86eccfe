-- The caller's side of an encrypted link to a job's owner. listener.lua is the other side.
--
--   caller   key ->          proof ->            hello, and a join message ->
--   owner           <- key             <- proof
--
-- The caller proves first that it has the secret, so a stranger who calls learns nothing. Both sides
-- encrypt everything after the proofs.
local codec = require "distrun.util.codec"
local deadlines = require "distrun.net.deadline"
local endpoints = require "distrun.net.endpoint"
local failure = require "distrun.util.failure"
local native = require "distrun.native"
local protocol = require "distrun.net.protocol"

local secure_link = {}

secure_link.HANDSHAKE_TIMEOUT = 10
local CONNECT_TIMEOUT = 3

---What a caller says about itself.
---@class distrun.Join
---@field kind "join_node"|"join_rank"|"join_supervisor"
---@field fields table
---@field address? string at which other nodes reach the caller; by default its end of the link

---@param link distrun.Link
---@param secret string
---@param deadline number
---@return string? err
---@return boolean? is_final
local function shake_hands(link, secret, deadline)
  link:send("key", { public_key = link:offer_key() })
  local key = protocol.expect(link, "key", deadline)
  local own, expected = link:agree(key and key.public_key, secret, false)
  local answer = own
    and link:send("proof", { proof = own })
    and protocol.expect(link, "proof", deadline)
  if not answer then
    return "what listens there does not answer as distrun does"
  elseif answer.proof ~= expected then
    return "it has another secret or job id; DISTRUN_SECRET and --rdzv-id must be the same on all nodes",
      true
  end
  link:start_encryption()
  return nil
end

---Tries once.
---@param endpoint distrun.Endpoint
---@param join distrun.Join
---@param deadline? number
---@return distrun.Link? link
---@return string? err
---@return boolean? is_final trying again is of no use
function secure_link.connect(endpoint, join, deadline)
  if endpoint.is_unauthenticated then
    codec.use_safe_decoder()
  end
  local now = native.now()
  deadline = math.min(deadline or math.huge, now + secure_link.HANDSHAKE_TIMEOUT)
  local link, err, is_final
  if endpoint.local_name then
    link, err = native.connect_link(endpoint.local_name)
  else
    local connect_by = math.min(deadline, now + CONNECT_TIMEOUT)
    link, err = native.connect(endpoint.addresses, endpoint.port, connect_by)
  end
  if not link then
    return nil, err
  end
  err, is_final = shake_hands(link, endpoint.secret, deadline)
  if err then
    link:close()
    return nil, err, is_final
  end
  local address = join.address or link:ends()
  link:send("hello", { version = native.version, host = native.hostname(), address = address })
  link:send(join.kind, join.fields)
  return link
end

---Calls the owner until it answers, since it may start later than we do. It raises a failure after
---the timeout in the options.
---@param find fun(): distrun.Endpoint?, string? gives the endpoint, or why it is not known yet
---@param join distrun.Join
---@param options distrun.JobOptions
---@param owner string what messages call the owner
---@param give_up_at? number
---@return distrun.Link? link nil at `give_up_at`
---@return distrun.Endpoint? endpoint
function secure_link.connect_with_retry(find, join, options, owner, give_up_at)
  give_up_at = give_up_at or math.huge
  local state, pause = "", 0.001
  local check_deadline = deadlines.for_setup(options, function()
    return owner .. state
  end)
  repeat
    local endpoint, err = find()
    local link, is_final
    if endpoint then
      link, err, is_final =
        secure_link.connect(endpoint, join, math.min(check_deadline(), give_up_at))
    end
    if link then
      return link, endpoint
    end
    state = ("%s: %s"):format(endpoint and " " .. endpoints.describe(endpoint) or "", err)
    if is_final then
      failure.raise("error", "cannot join %s%s", owner, state)
    end
    check_deadline()
    native.sleep(pause)
    pause = math.min(1.5 * pause, 0.25)
  until native.now() >= give_up_at
  return nil
end

return secure_link
