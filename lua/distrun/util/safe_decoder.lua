-- Decodes untrusted bytes in the format of LuaJIT's string.buffer, as far as util/codec.lua uses that
-- format. LuaJIT's own decoder is not made for bytes that an attacker may have chosen.
local ffi = require "ffi"

---@class distrun.SafeDecoder
---@field bytes string
---@field position integer the index of the next byte
local Reader = {}
Reader.__index = Reader

local DEPTH_LIMIT = 4

-- Each value starts with a tag. These are string.buffer's tags.
local LAST_CONSTANT_TAG = 2
local CONSTANTS = { [1] = false, [2] = true } -- and 0 is nil
local NUMBER_TYPES = { [6] = "int32_t", [7] = "double", [0x10] = "int64_t", [0x11] = "uint64_t" }
-- A table may have an array part, which starts at the index given here, and a hash part.
local TABLE_LAYOUTS = {
  [8] = {},
  [9] = { has_hash = true },
  [10] = { first_index = 0 },
  [11] = { first_index = 0, has_hash = true },
  [12] = { first_index = 1 },
  [13] = { first_index = 1, has_hash = true },
}
local FIRST_STRING_TAG = 0x20 -- a string's tag is this plus its length

---@param count integer
---@return string
function Reader:take(count)
  if count > #self.bytes - self.position + 1 then
    error("the data is cut short", 0)
  end
  self.position = self.position + count
  return self.bytes:sub(self.position - count, self.position - 1)
end

---@param ctype string
---@return any
function Reader:number(ctype)
  local cell = ffi.new(ctype .. "[1]") --[[@as any]]
  local bytes = self:take(ffi.sizeof(ctype) --[[@as integer]])
  -- LuaJIT stores its pointers inside NaNs, so a chosen NaN could forge one. Every NaN therefore
  -- becomes the usual NaN. A double with all exponent bits set is a NaN, unless it is an infinity.
  if ctype == "double" and bytes:find "[\240-\255][\127\255]$" and not bytes:find "^%z+\240.$" then
    return 0 / 0
  end
  ffi.copy(cell, bytes, #bytes)
  return cell[0]
end

---Reads an unsigned integer that takes 1, 2 or 5 bytes.
---@return integer
function Reader:varint()
  local first = self:take(1):byte()
  if first < 0xe0 then
    return first
  elseif first == 0xff then
    return self:number "uint32_t"
  end
  return (first - 0xe0) * 256 + self:take(1):byte() + 0xe0
end

---Reads the next value, as string.buffer's method of the same name does.
---@param depth? integer how many tables enclose the value
---@return any
function Reader:decode(depth)
  local tag = self:varint()
  if tag >= FIRST_STRING_TAG then
    return self:take(tag - FIRST_STRING_TAG)
  elseif tag <= LAST_CONSTANT_TAG then
    return CONSTANTS[tag]
  elseif NUMBER_TYPES[tag] then
    return self:number(NUMBER_TYPES[tag])
  end
  local layout = TABLE_LAYOUTS[tag]
  local inner = (depth or 0) + 1
  if not layout or inner > DEPTH_LIMIT then
    error("the data is malformed", 0)
  end
  local t = {}
  local array_end = layout.first_index and self:varint() or 0
  local entries = layout.has_hash and self:varint() or 0
  for i = layout.first_index or 0, array_end - 1 do
    t[i] = self:decode(inner)
  end
  for _ = 1, entries do
    local key = self:decode(inner)
    t[key] = self:decode(inner)
  end
  return t
end

---@param bytes string
---@return distrun.SafeDecoder
return function(bytes)
  return setmetatable({ bytes = bytes, position = 1 }, Reader)
end
