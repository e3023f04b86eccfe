-- This host's network addresses, and listening at them.
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"

local uv = lazy "luv"
local validate = lazy "distrun.util.validate"

local net_address = {}

-- At most this many outside addresses, and as many of loopback, are given to other hosts.
local ADVERTISED_LIMIT = 12

---@param address string
---@return boolean
function net_address.is_loopback(address)
  return address:find "^127%.%d+%.%d+%.%d+$" ~= nil or address == "::1" or address == "localhost"
end

---Each interface's addresses, IPv4 first. Link-local ones are left out, since they need a scope.
---@return table<string, string[]>
local function list_interfaces()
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

---@param name string an interface
---@return string? address
---@return string? err
function net_address.address_of(name)
  local all, known = list_interfaces(), {}
  if all[name] then
    return all[name][1]
  end
  for each, addresses in pairs(all) do
    known[#known + 1] = ("%s (%s)"):format(each, addresses[1])
  end
  local err = "%s has no interface '%s' that is up with an address; it has %s"
  return nil, err:format(native.hostname(), name, known[1] and table.concat(known, ", ") or "none")
end

---@return table<string, string> interfaces the name of the interface that has each address
function net_address.interfaces()
  local interfaces = {}
  for name, addresses in pairs(list_interfaces()) do
    for _, address in ipairs(addresses) do
      interfaces[address] = interfaces[address] or name
    end
  end
  return interfaces
end

---Every address at which other hosts might reach this one, with those of loopback last.
---@return string[]
function net_address.list_own()
  local outside, loopback = {}, {}
  for _, addresses in pairs(list_interfaces()) do
    for _, address in ipairs(addresses) do
      local list = net_address.is_loopback(address) and loopback or outside
      if #list < ADVERTISED_LIMIT then
        list[#list + 1] = address
      end
    end
  end
  return table.move(loopback, 1, #loopback, #outside + 1, outside)
end

---@param text string like "host", "host:29400" or "[::1]:29400"
---@return string? host nil if the text is malformed
---@return integer? port
function net_address.split_endpoint(text)
  local host, rest = text:match "^%[([%x:.]+)%](.*)$"
  if not host then
    host, rest = text:match "^([%w_.-]+)(.*)$"
  end
  if not host or rest == "" then
    return host
  end
  local port = validate.to_whole(rest:match "^:(%d+)$", 0, 65535)
  return port and host, port
end

---Whether a name plainly means this host, without asking a resolver.
---@param name string
---@return boolean
function net_address.is_own_name(name)
  local own = native.hostname()
  return name == own or name == own:match "^[^.]*" or name == "localhost" or name == "127.0.0.1"
end

---Whether a name or an address is one of this host's.
---@param host string
---@return boolean
function net_address.is_own(host)
  if host == native.hostname() then
    return true
  end
  local socket = native.listen(host, 0)
  if socket then
    socket:close()
  end
  return socket ~= nil
end

---@param address? string by default all of this host's
---@param port integer 0 for a free one
---@return distrun.Link? socket
---@return string? err
function net_address.listen(address, port)
  local socket, reason = native.listen(address or "::", port)
  if not socket and not address then -- The host may have no IPv6.
    socket, reason = native.listen("0.0.0.0", port)
  end
  if not socket then
    return nil, ("cannot use port %d: %s"):format(port, reason)
  end
  return socket
end

---@param wanted? integer by default any free port
---@return integer? port
---@return string? err
function net_address.find_port(wanted)
  local port, reason = native.probe_port(wanted or 0)
  if not port then
    return nil, ("cannot use port %d: %s"):format(wanted or 0, reason)
  end
  return port
end

return net_address
