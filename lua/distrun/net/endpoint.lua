-- An endpoint says where a job's owner listens, and which secret a caller must know.
local native = require "distrun.native"
local net_address = require "distrun.net.address"

local endpoints = {}

---@class distrun.Endpoint
---@field addresses? string[]
---@field port? integer
---@field local_name? string an abstract socket, in place of the addresses and the port
---@field secret string
---@field is_everywhere? boolean the owner listens at all its addresses, even if this one is loopback
---@field path? string a file in which the owner has posted this endpoint
---@field is_unauthenticated? boolean strangers may know the secret, so the links must carry no code

-- torchrun's port for an --rdzv-endpoint that names none.
endpoints.RENDEZVOUS_PORT = 29400

---The endpoint at a host and port that the user has named. Only DISTRUN_SECRET protects it.
---@param host string
---@param port integer
---@param job string tells this job from others that may call the same port
---@return distrun.Endpoint
function endpoints.public(host, port, job)
  local secret = os.getenv "DISTRUN_SECRET" or ""
  return {
    addresses = { host },
    port = port,
    secret = secret .. "\0" .. job,
    is_unauthenticated = secret == "",
  }
end

---An endpoint on this host. It needs no secret, since only our own user can connect to it.
---@param id string
---@return distrun.Endpoint
function endpoints.on_this_host(id)
  local _, user = native.process_ids()
  return { local_name = ("distrun-meeting-%d-%s"):format(user, native.digest(id)), secret = "" }
end

---Listens at an endpoint that the callers already know.
---@param endpoint distrun.Endpoint
---@return distrun.Link? socket
---@return string? err
function endpoints.listen(endpoint)
  if endpoint.local_name then
    return native.listen_locally(endpoint.local_name)
  end
  -- A host's name may mean loopback on that host alone, so we listen on all addresses unless the
  -- user has asked for loopback.
  local host = endpoint.addresses[1]
  local is_loopback = net_address.is_loopback(host) and not endpoint.is_everywhere
  return net_address.listen(is_loopback and host or nil, endpoint.port)
end

---Listens at a new endpoint with a random secret, which the callers must be told.
---@param iface? string
---@param port? integer
---@return distrun.Link? socket
---@return distrun.Endpoint|string endpoint_or_err
function endpoints.listen_privately(iface, port)
  local address, err
  if iface then
    address, err = net_address.address_of(iface)
  end
  if err then
    return nil, err
  end
  local socket
  socket, err = net_address.listen(address, port or 0)
  if not socket then
    return nil, err --[[@as string]]
  end
  return socket,
    {
      addresses = address and { address } or net_address.list_own(),
      port = tonumber((select(2, socket:ends()))),
      secret = native.random_id() .. native.random_id(),
    }
end

---An endpoint as "SECRET,PORT,ADDRESS,...", since PMI's values are short text without spaces. A local
---socket has the port 0.
---@param endpoint distrun.Endpoint
---@return string
function endpoints.format(endpoint)
  local where = endpoint.local_name or table.concat(endpoint.addresses, ",")
  return ("%s,%d,%s"):format(endpoint.secret, endpoint.port or 0, where)
end

---@param text? string
---@return distrun.Endpoint?
function endpoints.parse(text)
  local secret, port, where = (text or ""):match "^(%x*),(%d+),(%S+)"
  if not secret then
    return nil
  elseif port == "0" then
    return { secret = secret, local_name = where }
  end
  local endpoint = { secret = secret, port = tonumber(port), addresses = {} }
  for address in where:gmatch "[^,]+" do
    table.insert(endpoint.addresses, address)
  end
  return endpoint
end

---@param endpoint distrun.Endpoint
---@return string
function endpoints.describe(endpoint)
  if endpoint.local_name then
    return "on this host"
  end
  return ("at port %d of %s"):format(endpoint.port, table.concat(endpoint.addresses, " or "))
end

---@param endpoint distrun.Endpoint
---@param command string one whose ranks run code that the owner sends them
---@return string? err
function endpoints.check_for_code(endpoint, command)
  if endpoint.is_unauthenticated then
    return command
      .. " sends code to the other nodes, so set DISTRUN_SECRET to the same long random text on all"
  end
  return nil
end

return endpoints
