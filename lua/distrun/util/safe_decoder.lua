-- Reads what string.buffer has written, as far as the codec uses it. LuaJIT's own reader is not made
-- for bytes that a stranger may have chosen.
local ffi = require "ffi"

---@class distrun.WaryReader
---@field bytes string
---@field at integer
local Reader = {}
Reader.__index = Reader

local DEPTH_LIMIT, FIRST_STRING_TAG = 4, 0x20
local CONSTANTS = { [1] = false, [2] = true }
local NUMBERS = { [6] = "int32_t", [7] = "double", [0x10] = "int64_t", [0x11] = "uint64_t" }

---@param count integer
---@return string
function Reader:take(count)
  if count > #self.bytes - self.at + 1 then
    error("the data is cut short", 0)
  end
  self.at = self.at + count
  return self.bytes:sub(self.at - count, self.at - 1)
end

---@param kind string
---@return any
function Reader:number(kind)
  local cell = ffi.new(kind .. "[1]") --[[@as any]]
  local bytes = self:take(ffi.sizeof(kind) --[[@as integer]])
  -- LuaJIT keeps its pointers in NaNs, so only the usual one may pass.
  if kind == "double" and bytes:find "[\240-\255][\127\255]$" and not bytes:find "^%z+\240.$" then
    return 0 / 0
  end
  ffi.copy(cell, bytes, #bytes)
  return cell[0]
end

---@return integer
function Reader:count()
  local first = self:take(1):byte()
  if first == 0xff then
    return self:number "uint32_t"
  end
  return first < 0xe0 and first or (first - 0xe0) * 256 + self:take(1):byte() + 0xe0
end

---@param depth? integer
---@return any
function Reader:decode(depth)
  local tag, inner = self:count(), (depth or 0) + 1
  if tag >= FIRST_STRING_TAG then
    return self:take(tag - FIRST_STRING_TAG)
  elseif tag <= 2 then
    return CONSTANTS[tag]
  elseif NUMBERS[tag] then
    return self:number(NUMBERS[tag])
  elseif tag < 8 or tag > 13 or inner > DEPTH_LIMIT then
    error("the data is malformed", 0)
  end
  local t = {}
  local length = tag >= 10 and self:count() or 0
  local entries = tag % 2 == 1 and self:count() or 0
  for i = tag >= 12 and 1 or 0, length - 1 do
    t[i] = self:decode(inner)
  end
  for _ = 1, entries do
    local key = self:decode(inner)
    t[key] = self:decode(inner)
  end
  return t
end

---@param bytes string
---@return distrun.WaryReader
return function(bytes)
  return setmetatable({ bytes = bytes, at = 1 }, Reader)
end
