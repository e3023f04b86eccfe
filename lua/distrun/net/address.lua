-- This host's addresses, and listening at them.
local lazy = require "distrun.util.lazy"
local lists = require "distrun.util.lists"
local native = require "distrun.native"

local uv = lazy "luv"
local validate = lazy "distrun.util.validate"

local network = {}

local ADVERTISED_LIMIT = 12

---@param address string
---@return boolean
function network.is_loopback(address)
  return address:find "^127%.%d+%.%d+%.%d+$" ~= nil or address == "::1" or address == "localhost"
end

---Each interface's addresses, IPv4 first, without those that need a scope.
---@return table<string, string[]>
local function interfaces()
  local all = {}
  for name, list in next, uv.interface_addresses() or {} do
    for _, each in ipairs(list) do
      if not each.ip:find "^fe80:" then
        all[name] = all[name] or {}
        table.insert(all[name], each.family == "inet" and 1 or #all[name] + 1, each.ip)
      end
    end
  end
  return all
end

---@param name string
---@return string? address
---@return string? refusal
function network.address_of(name)
  local all, known = interfaces(), {}
  for each, addresses in pairs(all) do
    known[#known + 1] = ("%s (%s)"):format(each, addresses[1])
  end
  if all[name] then
    return all[name][1]
  end
  local refusal = "%s has no interface '%s' that is up with an address; it has %s"
  return nil,
    refusal:format(native.hostname(), name, known[1] and table.concat(known, ", ") or "none")
end

---@param address string
---@return string? name
function network.interface_of(address)
  for name, addresses in pairs(interfaces()) do
    if lists.index_of(addresses, address) then
      return name
    end
  end
  return nil
end

---Every address at which others might reach us, with loopback last.
---@return string[]
local function own_addresses()
  local outside, inside = {}, {}
  for _, addresses in pairs(interfaces()) do
    for _, address in ipairs(addresses) do
      local list = network.is_loopback(address) and inside or outside
      list[#list + 1] = #list < ADVERTISED_LIMIT and address or nil
    end
  end
  for _, address in ipairs(inside) do
    outside[#outside + 1] = address
  end
  return outside
end

---@param text string like "host", "host:29400" or "[::1]:29400"
---@return string? host
---@return integer? port
function network.split_endpoint(text)
  local host, rest = text:match "^%[([%x:.]+)%](.*)$"
  if not host then
    host, rest = text:match "^([%w_.-]+)(.*)$"
  end
  local port = rest and validate.to_whole(rest:match "^:(%d+)$", 0, 65535)
  return (rest == "" or port) and host or nil, port
end

---@param host string
---@return boolean
function network.is_own(host)
  local link = host ~= native.hostname() and native.listen(host, 0)
  if link then
    link:close()
  end
  return link ~= nil
end

---@param address? string all of them by default
---@param port integer 0 for a free one
---@return distrun.Link? listener
---@return integer|string port_or_refusal
function network.listen(address, port)
  local listener, reason = native.listen(address or "::", port)
  if not listener and not address then
    listener, reason = native.listen("0.0.0.0", port)
  end
  if not listener then
    return nil, ("cannot use port %d: %s"):format(port, reason)
  end
  return listener, tonumber((select(2, listener:ends()))) --[[@as integer]]
end

---Listens for those who have been told `host`. Its name may mean loopback here and not to them.
---@param host string
---@param port integer
---@return distrun.Link? listener
---@return integer|string port_or_refusal
function network.listen_as(host, port)
  return network.listen(network.is_loopback(host) and host or nil, port)
end

---Listens for those who are yet to be told where.
---@param iface? string
---@param port? integer
---@return distrun.Link? listener
---@return distrun.Invitation|string invitation_or_refusal
function network.invite(iface, port)
  local address, refusal = nil, nil
  if iface then
    address, refusal = network.address_of(iface)
  end
  if refusal then
    return nil, refusal
  end
  local listener, bound = network.listen(address, port or 0)
  local secret = native.random_id() .. native.random_id()
  return listener,
    listener and {
      addresses = address and { address } or own_addresses(),
      port = bound,
      secret = secret,
    } or bound --[[@as string]]
end

return network
