-- Lua data as bytes, for other processes of the same job. A simple value is written in string.buffer's
-- format. Any other value starts with a small table, its header, that says what follows.
local buffer = require "string.buffer"
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local validate = require "distrun.util.validate"

local cdata = lazy "distrun.util.cdata"
local safe_decoder = lazy "distrun.util.safe_decoder"
local tensors = lazy "distrun.util.tensor_metatable"

local codec = {}

local BYTES_LIMIT = 256 * 2 ^ 20
local DEPTH_LIMIT = 100
local PATH_STEPS_SHOWN = 8
local SIMPLE = { ["nil"] = true, boolean = true, number = true, string = true }
local PLAIN = "nil, booleans, numbers, strings, tables and tensors"

---@class distrun.Encoder
---@field out string.buffer
---@field ids table<any, integer> the tables and tensors written so far; a repeat is written as its id
---@field count integer
---@field open table<table, true> the tables that we are inside of
---@field path any[] the keys that lead to the current value
---@field root string what the path starts from
---@field extension? fun(encoder: distrun.Encoder, value: any): boolean writes more than plain data
local Encoder = {}
Encoder.__index = Encoder

---@param format string
---@param ... any
function Encoder:refuse(format, ...)
  local where = self.root
  for i, key in ipairs(self.path) do
    local is_name = type(key) == "string" and key:find "^[%a_][%w_]*$"
    local step = is_name and "." .. key or "[" .. validate.describe(key) .. "]"
    if i > PATH_STEPS_SHOWN then
      where = where .. "..."
      break
    end
    where = where .. step
  end
  error({ err = where .. " " .. format:format(...) }, 0)
end

---@param bytes integer
function Encoder:reserve(bytes)
  if #self.out + bytes > BYTES_LIMIT + 1024 then
    self:refuse "takes it over the limit of 256 MiB; move large data as tensors in collectives"
  end
end

---Writes the header of a value that may be met again.
---@param value any
---@param header any[]
function Encoder:begin(value, header)
  self.count = self.count + 1
  self.ids[value] = self.count
  self.out:encode(header)
end

---@param t table
function Encoder:table(t)
  if #self.path >= DEPTH_LIMIT then
    self:refuse("is nested over %d deep", DEPTH_LIMIT)
  end
  self:begin(t, { "table" })
  self.open[t] = true
  for key, value in next, t do
    self.path[#self.path + 1] = key
    self:value(key)
    self:value(value)
    self.path[#self.path] = nil
  end
  self.open[t] = nil
  self.out:encode(nil)
  self:value(self.extension and debug.getmetatable(t))
end

---@param tensor distrun.Tensor
function Encoder:tensor(tensor)
  if not select(2, native.is_tensor(tensor)) then
    self:refuse "is a tensor that has been freed"
  end
  self:reserve(tensor:nbytes())
  self:begin(tensor, { "tensor", tensor.dtype, tensor.shape, tensor.device == "cpu" })
  self.out:encode(tensor:bytes())
end

---@param value any
function Encoder:value(value)
  local kind = type(value)
  if SIMPLE[kind] or kind == "cdata" and cdata.is_signed(value) ~= nil then
    self:reserve(kind == "string" and #value or 8)
    self.out:encode(value)
  elseif self.open[value] and not self.extension then
    self:refuse("contains itself, so it is nested over %d deep", DEPTH_LIMIT)
  elseif self.ids[value] then
    self.out:encode { "again", self.ids[value] }
  elseif native.is_tensor(value) then
    self:tensor(value)
  elseif self.extension and self:extension(value) then
    return
  elseif kind == "table" then
    self:table(value)
  else
    local allowed = self.extension and "plain data, tensors, Lua functions and modules" or PLAIN
    self:refuse("is %s, but only %s can travel", validate.describe(value), allowed)
  end
end

---Writes a value whose error names it from a new root.
---@param root string
---@param value any
function Encoder:named(root, value)
  local outer_root, outer_path = self.root, self.path
  self.root, self.path = root, {}
  self:value(value)
  self.root, self.path = outer_root, outer_path
end

---@param value any
---@param root? string what to call it in an error
---@param extension? fun(encoder: distrun.Encoder, value: any): boolean
---@return string? bytes
---@return string? err
function codec.try_encode(value, root, extension)
  local encoder = setmetatable(
    { out = buffer.new(), ids = {}, count = 0, open = {}, path = {}, extension = extension },
    Encoder
  )
  local ok, raised = pcall(encoder.named, encoder, root or "value", value)
  if ok then
    return encoder.out:tostring()
  elseif type(raised) == "table" and raised.err then
    return nil, raised.err
  end
  error(raised, 0)
end

---Like try_encode, but raises an error that blames the user's call.
---@param call string
---@param value any
---@param root? string
---@param extension? fun(encoder: distrun.Encoder, value: any): boolean
---@return string
function codec.encode(call, value, root, extension)
  local bytes, err = codec.try_encode(value, root, extension)
  if not bytes then
    validate.fail("%s: %s", call, err)
  end
  return bytes --[[@as string]]
end

---@class distrun.Decoder
---@field input string.buffer|distrun.SafeDecoder
---@field values any[] by id
---@field extension? fun(decoder: distrun.Decoder, header: any[]): any
local Decoder = {}
Decoder.__index = Decoder

---Gives the next id to a value, before anything inside it is read.
---@generic T
---@param value T
---@return T
function Decoder:begin(value)
  self.values[#self.values + 1] = value
  return value
end

---@return any
function Decoder:value()
  local header = self.input:decode()
  if type(header) ~= "table" then
    return header
  elseif header[1] == "again" then
    return self.values[header[2]]
  elseif header[1] == "tensor" then
    local options = { dtype = header[2], device = header[4] and "cpu" or nil }
    local flat = tensors.from_bytes(self.input:decode(), options)
    return self:begin(flat:view(header[3]))
  elseif header[1] ~= "table" then
    return self:extension(header)
  end
  local t = self:begin {}
  for key in self.value, self do
    t[key] = self:value()
  end
  return setmetatable(t, self:value())
end

local is_safe = false

---Makes every later decode check its input. Call it before joining a job that no secret protects.
---It applies to the whole process, since a stranger's bytes can then arrive as an object, a value of
---the store or a message.
function codec.use_safe_decoder()
  is_safe = true
end

---@param bytes string
---@param extension? fun(decoder: distrun.Decoder, header: any[]): any
---@return any
function codec.decode(bytes, extension)
  require "ffi" -- string.buffer needs it for 64-bit integers
  local input = is_safe and safe_decoder(bytes) or buffer.new():set(bytes)
  return setmetatable({ input = input, values = {}, extension = extension }, Decoder):value()
end

---Like decode, for bytes that are not a Lua string.
---@param address lightuserdata
---@param length integer
---@return any
function codec.decode_memory(address, length)
  local ffi = require "ffi"
  local bytes = ffi.cast("const char *", address)
  local input = is_safe and safe_decoder(ffi.string(bytes, length))
    or buffer.new():set(bytes, length)
  return setmetatable({ input = input, values = {} }, Decoder):value()
end

return codec
