-- A client of PyTorch's TCPStore, from torch 2.2 on. Its integers are in the host's byte order.
local native = require "distrun.native"

local tcpstore = {}

local VALIDATE, SET, GET, WAIT = "\0\206\247\133\60", "\1", "\3", "\6"
local SECONDS, VALUE_LIMIT = 1, 65535

---@param number integer below 65536
---@return string
local function u64(number)
  return string.char(number % 256, math.floor(number / 256), 0, 0, 0, 0, 0, 0)
end

---Reads the replies to a wait and a get.
---@param bytes string
---@return string? value once it is whole
---@return string? problem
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
---@return string? problem
function tcpstore.exchange(host, port, key, value)
  local link, problem = native.connect({ host }, port, native.now() + SECONDS)
  local bytes, found = "", nil
  if link then
    key = u64(#key) .. key
    local set = value and SET .. key .. u64(math.min(#value, VALUE_LIMIT)) .. value or ""
    link:write(VALIDATE .. set .. WAIT .. u64(1) .. key)
    local deadline = native.now() + SECONDS
    while not found and not problem do
      local more, obstacle = link:read(deadline)
      if more and bytes == "" then -- a get does not wait, and fails on a key that is missing
        link:write(GET .. key)
      end
      bytes = bytes .. (more or "")
      found, problem = tcpstore.parse(bytes)
      problem = problem
        or obstacle == "closed" and "it has closed the connection"
        or obstacle and "nothing is there yet"
    end
    link:close()
  end
  return found, problem and ("torchrun's store at port %d of %s: %s"):format(port, host, problem)
end

return tcpstore
