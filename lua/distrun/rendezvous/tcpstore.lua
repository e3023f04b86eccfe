-- A client of PyTorch's TCPStore, from torch 2.2 on. Its integers are in the host's byte order.
local native = require "distrun.native"

local tcpstore = {}

local VALIDATE, SET, GET, WAIT = "\0\206\247\133\60", "\1", "\3", "\6"
local TIMEOUT, VALUE_LIMIT = 1, 65535

---@param number integer below 65536
---@return string
local function u64(number)
  return string.char(number % 256, math.floor(number / 256), 0, 0, 0, 0, 0, 0)
end

---Reads the replies to a wait and a get.
---@param bytes string
---@return string? value once it is whole
---@return string? err
function tcpstore.parse(bytes)
  local length = #bytes >= 9 and bytes:byte(2) + 256 * bytes:byte(3)
  if length and not bytes:find "^%z..%z%z%z%z%z%z" then
    return nil, "its reply is malformed"
  end
  return length and #bytes >= 9 + length and bytes:sub(10, 9 + length) or nil
end

---One try at setting a key, if `value` is given, and reading it.
---@param host string
---@param port integer
---@param key string
---@param value? string
---@return string? value
---@return string? err
function tcpstore.exchange(host, port, key, value)
  local link, err = native.connect({ host }, port, native.now() + TIMEOUT)
  local bytes, found = "", nil
  if link then
    key = u64(#key) .. key
    local set = value and SET .. key .. u64(math.min(#value, VALUE_LIMIT)) .. value or ""
    link:write(VALIDATE .. set .. WAIT .. u64(1) .. key)
    local deadline = native.now() + TIMEOUT
    while not found and not err do
      local more, reason = link:read(deadline)
      if more and bytes == "" then -- A get fails on a missing key, so it follows the wait.
        link:write(GET .. key)
      end
      bytes = bytes .. (more or "")
      found, err = tcpstore.parse(bytes)
      if reason and not err then
        err = reason == "closed" and "it has closed the connection" or "nothing is there yet"
      end
    end
    link:close()
  end
  return found, err and ("torchrun's store at port %d of %s: %s"):format(port, host, err)
end

return tcpstore
