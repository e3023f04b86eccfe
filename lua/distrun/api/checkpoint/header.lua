-- Encodes and decodes the header of a safetensors file. The file has three parts: the length of the
-- header in 8 little-endian bytes, the header as JSON, and the data of the tensors. For example:
--
--   {"w": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]}}
local json = require "distrun.util.json"
local lists = require "distrun.util.lists"
local native = require "distrun.native"
local validate = require "distrun.util.validate"

local header = {}

---@class distrun.StoredTensor
---@field name string
---@field dtype string
---@field shape integer[]
---@field first integer the offset of the tensor's first byte from the end of the header
---@field bytes integer

header.METADATA = "__metadata__"
header.LIMIT = 100000000 -- the format's own limit on the bytes of a header

local DIMENSION_LIMIT = 8
local LARGEST = 2 ^ 53 -- a Lua number holds every whole number up to this one

---@param entries distrun.StoredTensor[]
---@param metadata? table<string, string>
---@return string bytes the length and the JSON, which is padded so that the data is aligned
function header.encode(entries, metadata)
  local described = json.object()
  if metadata and next(metadata) then
    described[header.METADATA] = metadata
  end
  for _, entry in ipairs(entries) do
    described[entry.name] = {
      dtype = entry.dtype:upper(),
      shape = entry.shape,
      data_offsets = { entry.first, entry.first + entry.bytes },
    }
  end
  local text = json.encode(described)
  text = text .. (" "):rep(-#text % 8)
  local length = {}
  for i = 1, 8 do
    length[i] = math.floor(#text / 256 ^ (i - 1)) % 256
  end
  return string.char(unpack(length)) .. text
end

---@param value any
---@param most integer the longest that the list may be
---@return boolean
local function is_list_of_sizes(value, most)
  if type(value) ~= "table" or getmetatable(value) or (next(value) and not value[1]) then
    return false
  end
  for _, size in ipairs(value) do
    if type(size) ~= "number" or not validate.to_whole(size, 0, LARGEST) then
      return false
    end
  end
  return #value <= most
end

---@param name string
---@param fields any
---@return distrun.StoredTensor? entry
---@return string? err completes a sentence that starts with "tensor NAME"
local function read_entry(name, fields)
  if type(fields) ~= "table" or type(fields.dtype) ~= "string" then
    return nil, "has no dtype"
  end
  local dtype, offsets = fields.dtype:lower(), fields.data_offsets
  if fields.dtype ~= dtype:upper() or not lists.index_of(native.dtypes, dtype) then
    local supported = table.concat(native.dtypes, ", "):upper()
    return nil,
      ("has the unsupported dtype %s; distrun has %s"):format(
        validate.describe(fields.dtype),
        supported
      )
  elseif not is_list_of_sizes(fields.shape, DIMENSION_LIMIT) then
    return nil, ("needs a shape of at most %d whole numbers"):format(DIMENSION_LIMIT)
  elseif not is_list_of_sizes(offsets, 2) or not offsets[2] then
    return nil, "needs two whole numbers as data_offsets"
  end
  local _, element_bytes = native.describe_dtype(dtype)
  local bytes = element_bytes
  local bytes_without_zeros = element_bytes -- a length of 0 must not hide the others' overflow
  for _, length in ipairs(fields.shape) do
    bytes = bytes * length
    bytes_without_zeros = bytes_without_zeros * math.max(length, 1)
  end
  if bytes_without_zeros > LARGEST then
    return nil, "has a shape that is too large for any memory"
  elseif bytes ~= offsets[2] - offsets[1] then
    local err = "takes %.0f bytes by its shape, but %.0f by its data_offsets"
    return nil, err:format(bytes, offsets[2] - offsets[1])
  end
  return { name = name, dtype = dtype, shape = fields.shape, first = offsets[1], bytes = bytes }
end

---Whether a value is a table of strings by name.
---@param metadata any
---@return boolean
function header.is_metadata(metadata)
  if type(metadata) ~= "table" then
    return false
  end
  for key, value in next, metadata do
    if type(key) ~= "string" or type(value) ~= "string" then
      return false
    end
  end
  return true
end

---Sorts the entries by offset, and checks that they cover the data with no gap and no overlap.
---@param entries distrun.StoredTensor[]
---@param data_bytes integer
---@return string? err
local function check_coverage(entries, data_bytes)
  table.sort(entries, function(a, b)
    if a.first ~= b.first then
      return a.first < b.first
    end
    return a.bytes < b.bytes
  end)
  local covered = 0
  for _, entry in ipairs(entries) do
    if entry.first ~= covered then
      local how = entry.first < covered and "overlaps another" or "follows a gap"
      return ("tensor %s %s"):format(validate.describe(entry.name), how)
    end
    covered = covered + entry.bytes
  end
  if covered ~= data_bytes then
    local err = "it is %s: its tensors take %.0f bytes, and it has %.0f for them"
    return err:format(covered > data_bytes and "truncated" or "too long", covered, data_bytes)
  end
  return nil
end

---@param text string the JSON
---@param data_bytes integer how many bytes follow the header
---@return distrun.StoredTensor[]? entries in the order of the file
---@return table<string, string>|string metadata_or_err
function header.decode(text, data_bytes)
  local is_json, described = pcall(json.decode, text)
  if not is_json then
    return nil, "its header is not a JSON object" .. (described:match "json.decode(:.*)" or "")
  elseif not text:find "^%s*{" then
    return nil, "its header is not a JSON object"
  end
  local metadata = described[header.METADATA]
  if metadata == nil or metadata == json.null then
    metadata = {}
  end
  if not header.is_metadata(metadata) then
    return nil, "its metadata is not strings by name"
  end
  described[header.METADATA] = nil
  local entries = {}
  for name, fields in pairs(described) do
    local entry, err = read_entry(name, fields)
    if not entry then
      return nil, ("tensor %s %s"):format(validate.describe(name), err)
    end
    entries[#entries + 1] = entry
  end
  local err = check_coverage(entries, data_bytes)
  if err then
    return nil, err
  end
  return entries, setmetatable(metadata, nil) -- without the mark of a JSON object
end

return header
