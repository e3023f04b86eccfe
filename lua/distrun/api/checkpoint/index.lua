-- The index of a sharded checkpoint, such as model.safetensors.index.json. Its `weight_map` names the file
-- that has each tensor.
local file = require "distrun.util.file"
local json = require "distrun.util.json"
local try_decode_json = require "distrun.util.try_decode_json"
local validate = require "distrun.util.validate"

local index = {}

---@param path string
---@return boolean
function index.is_index(path)
  return path:find "%.index%.json$" ~= nil
end

---@param path string
---@param wanted? table<string, boolean> nil for all
---@return table<string, table<string, boolean>>? shards the wanted names, by the path of their file
---@return table<string, string>|string metadata_or_err
function index.read(path, wanted)
  local text, err = file.read_text(path)
  if not text then
    return nil, tostring(err)
  end
  local content, flaw = try_decode_json(text)
  if flaw then
    return nil, "it " .. flaw
  elseif type(content) ~= "table" or type(content.weight_map) ~= "table" then
    return nil, "it has no weight_map"
  end
  local shards, folder = {}, path:match "^.*/" or ""
  for name in next, wanted or content.weight_map do
    local shard = content.weight_map[name]
    if shard == nil then
      return nil, "it has no tensor " .. validate.describe(name)
    elseif type(name) ~= "string" or type(shard) ~= "string" or not shard:find "^[^/%z]+$" then
      return nil,
        ("the shard of %s must be a file beside the index"):format(validate.describe(name))
    end
    shards[folder .. shard] = shards[folder .. shard] or {}
    shards[folder .. shard][name] = true
  end
  local metadata = {}
  for key, value in next, type(content.metadata) == "table" and content.metadata or {} do
    metadata[tostring(key)] = type(value) == "string" and value or json.encode(value)
  end
  return shards, metadata
end

return index
