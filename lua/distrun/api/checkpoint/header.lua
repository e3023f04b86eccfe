-- The header of a safetensors file: its length in 8 bytes, and JSON that says where each tensor lies
-- in the bytes after it.
local json = require "distrun.util.json"
local lists = require "distrun.util.lists"
local native = require "distrun.native"
local validate = require "distrun.util.validate"

local header = {}

---@class distrun.StoredTensor
---@field name string
---@field dtype string
---@field shape integer[]
---@field first integer its first byte after the header
---@field bytes integer

header.METADATA = "__metadata__"
header.LIMIT = 100000000 -- the format's own

local DIMENSION_LIMIT, LARGEST = 8, 2 ^ 53

---@param entries distrun.StoredTensor[]
---@param metadata? table<string, string>
---@return string text with its length, padded so that the data is aligned
function header.encode(entries, metadata)
  local described = json.object { [header.METADATA] = next(metadata or {}) and metadata or nil }
  for _, entry in ipairs(entries) do
    described[entry.name] = {
      dtype = entry.dtype:upper(),
      shape = entry.shape,
      data_offsets = { entry.first, entry.first + entry.bytes },
    }
  end
  local text, length = json.encode(described), {}
  text = text .. (" "):rep(-#text % 8)
  for i = 1, 8 do
    length[i] = math.floor(#text / 256 ^ (i - 1)) % 256
  end
  return string.char(unpack(length)) .. text
end

---@param value any
---@param most integer
---@return boolean
local function is_list_of_sizes(value, most)
  if type(value) ~= "table" or getmetatable(value) or next(value) and not value[1] then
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
---@return string? flaw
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
  local bytes = select(2, native.describe_dtype(dtype))
  local if_not_empty = bytes
  for _, length in ipairs(fields.shape) do
    bytes, if_not_empty = bytes * length, if_not_empty * math.max(length, 1)
  end
  if if_not_empty > LARGEST then
    return nil, "has a shape that is too large for any memory"
  elseif bytes ~= offsets[2] - offsets[1] then
    local flaw = "takes %.0f bytes by its shape, but %.0f by its data_offsets"
    return nil, flaw:format(bytes, offsets[2] - offsets[1])
  end
  return { name = name, dtype = dtype, shape = fields.shape, first = offsets[1], bytes = bytes }
end

---@param metadata any
---@return boolean
function header.is_metadata(metadata)
  for key, value in next, type(metadata) == "table" and metadata or { false } do
    if type(key) ~= "string" or type(value) ~= "string" then
      return false
    end
  end
  return true
end

---The tensors must cover the data exactly.
---@param entries distrun.StoredTensor[]
---@param data_bytes integer
---@return string? flaw
local function check_cover(entries, data_bytes)
  table.sort(entries, function(a, b)
    return a.first < b.first or a.first == b.first and a.bytes < b.bytes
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
    local flaw = "it is %s: its tensors take %.0f bytes, and it has %.0f for them"
    return flaw:format(covered > data_bytes and "truncated" or "too long", covered, data_bytes)
  end
  return nil
end

---@param text string the JSON
---@param data_bytes integer how many follow it
---@return distrun.StoredTensor[]? entries in the order of the file
---@return table<string, string>|string metadata_or_flaw
function header.decode(text, data_bytes)
  local is_json, described = pcall(json.decode, text)
  if not is_json or not text:find "^%s*{" then
    return nil,
      "its header is not a JSON object"
        .. (not is_json and described:match "json.decode(:.*)" or "")
  end
  local entries, metadata = {}, described[header.METADATA]
  metadata = metadata ~= json.null and metadata or metadata ~= false and {}
  if not header.is_metadata(metadata) then
    return nil, "its metadata is not strings by name"
  end
  described[header.METADATA] = nil
  for name, fields in pairs(described) do
    local entry, flaw = read_entry(name, fields)
    if not entry then
      return nil, ("tensor %s %s"):format(validate.describe(name), flaw)
    end
    entries[#entries + 1] = entry
  end
  local flaw = check_cover(entries, data_bytes)
  return not flaw and entries or nil, flaw or setmetatable(metadata --[[@as table]], nil)
end

return header
