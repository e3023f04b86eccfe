-- Saves and loads tensors as safetensors files. The data passes in small pieces, so a file of any size
-- takes no more memory than its tensors do.
local constructors = require "distrun.util.tensor_metatable"
local file = require "distrun.util.file"
local header = require "distrun.api.checkpoint.header"
local index = require "distrun.api.checkpoint.index"
local native = require "distrun.native"
local signal = require "distrun.process.signal"
local uv = require "luv"
local validate = require "distrun.util.validate"

local checkpoint = {}

local PIECE_BYTES = 2 ^ 20
-- Files that users mistake for safetensors files, by their first bytes.
local LOOKALIKES = {
  ["PK\3\4"] = "a zip archive, as torch.save writes",
  ["version "] = "a Git LFS pointer; run git lfs pull",
  ["\147NUMPY"] = "a NumPy array",
}

---Frees a view. If pending work is reading the tensor, the view is left to the garbage collector.
---@param view distrun.Tensor
local function try_free(view)
  pcall(view.free, view)
end

---@param tensor distrun.Tensor
---@return fun(): distrun.Tensor? pieces flat views of the tensor, in order
local function pieces_of(tensor)
  local _, element_bytes = native.describe_dtype(tensor.dtype)
  local count, done = tensor:numel(), 0
  return function()
    if done >= count then
      return nil
    end
    local length = math.min(PIECE_BYTES / element_bytes, count - done)
    local flat = tensor:view(count)
    local piece = flat:narrow(done + 1, length)
    try_free(flat)
    done = done + length
    return piece
  end
end

---@param what string
---@param text string
local function check_text(what, text)
  if native.repair_utf8(text) ~= text then
    validate.fail("save: %s %s is not UTF-8", what, validate.describe(native.repair_utf8(text)))
  end
end

---@param name any
---@param tensor any
local function check_entry(name, tensor)
  local shown = validate.describe(name)
  if type(name) ~= "string" or name == header.METADATA or name:find "%z" then
    validate.fail("save: %s cannot name a tensor; give them like {weights = t}", shown)
  end
  local is_tensor, alive = native.is_tensor(tensor)
  if is_tensor and not alive then
    validate.fail("save: %s is a tensor that has been freed", shown)
  elseif type(tensor) == "table" and rawget(tensor, "placements") then
    validate.fail("save: %s is distributed; save its :full() or its :to_local()", shown)
  elseif not is_tensor then
    validate.fail("save: %s is %s, and not a tensor", shown, validate.describe(tensor))
  end
  check_text("the name", name)
end

---Gives each tensor its offset. The widest dtypes come first, which keeps every tensor aligned.
---@param tensors table<string, distrun.Tensor>
---@return distrun.StoredTensor[]
local function lay_out(tensors)
  local entries, widths = {}, {}
  for name, tensor in pairs(tensors) do
    check_entry(name, tensor)
    entries[#entries + 1] =
      { name = name, dtype = tensor.dtype, shape = tensor.shape, bytes = tensor:nbytes() }
    widths[name] = select(2, native.describe_dtype(tensor.dtype))
  end
  table.sort(entries, function(a, b)
    if widths[a.name] ~= widths[b.name] then
      return widths[a.name] > widths[b.name]
    end
    return a.name < b.name
  end)
  local offset = 0
  for _, entry in ipairs(entries) do
    entry.first = offset
    offset = offset + entry.bytes
  end
  return entries
end

---@param call string
---@param path any
local function check_path(call, path)
  if type(path) ~= "string" or not path:find "^%Z+$" then
    validate.fail("%s: expected a path, not %s", call, validate.describe(path))
  end
end

---@param path string
---@param tensors table<string, distrun.Tensor>
---@param metadata? table<string, string>
function checkpoint.save(path, tensors, metadata)
  check_path("save", path)
  validate.type("save", "the tensors by name", tensors, "table")
  if getmetatable(tensors) and rawget(tensors, "placements") then
    validate.fail "save: give the tensors like {weights = d:full()}"
  elseif metadata ~= nil and not header.is_metadata(metadata) then
    validate.fail "save: the metadata must be strings by name; use tostring or json.encode"
  end
  for key, value in next, metadata or {} do
    check_text("the metadata", key .. " = " .. value)
    if key:find "%z" then
      validate.fail "save: a name in the metadata has a NUL byte"
    end
  end
  local entries = lay_out(tensors)
  local encoded_header = header.encode(entries, metadata)
  if #encoded_header > header.LIMIT then
    validate.fail "save: the names and the metadata are over the format's limit of 100 MB"
  end
  if not native.await_checks(signal.is_handling()) then
    validate.fail "save: nothing was written, since the earlier calls cannot be compared any more"
  end
  local err = file.write(
    path,
    coroutine.wrap(function()
      coroutine.yield(encoded_header)
      for _, entry in ipairs(entries) do
        for piece in pieces_of(tensors[entry.name]) do
          local bytes = piece:bytes()
          try_free(piece)
          coroutine.yield(bytes)
        end
      end
    end)
  )
  if err then
    validate.fail("save: %s", err)
  end
end

---@param path string
---@param format string
---@param ... any
local function fail_to_load(path, format, ...)
  validate.fail("load: cannot load %s: %s", path, format:format(...))
end

---@param input file*
---@param path string
---@param count integer
---@return string
local function read_exactly(input, path, count)
  local bytes, err = input:read(count)
  if not bytes or #bytes < count then
    fail_to_load(path, "%s", err or "it is truncated")
  end
  return bytes
end

---@param start string the first 8 bytes of a file
---@return string hint says what the file seems to be; empty if that is unknown
local function guess_format(start)
  for magic, description in next, LOOKALIKES do
    if start:sub(1, #magic) == magic then
      return ", but " .. description
    end
  end
  return ""
end

---@param input file*
---@param path string
---@return distrun.StoredTensor[] entries
---@return table<string, string> metadata
local function read_header(input, path)
  local size, err = input:seek "end"
  if not size or size == 0 then
    fail_to_load(path, "%s", err or "it is empty")
  end
  input:seek "set"
  local start = read_exactly(input, path, 8)
  local length = 0
  for i = 8, 1, -1 do
    length = length * 256 + start:byte(i)
  end
  if length > header.LIMIT then
    fail_to_load(path, "it is not a safetensors file%s", guess_format(start))
  elseif length > size - 8 then
    fail_to_load(
      path,
      "it is truncated: its header takes %d bytes, and it has %d",
      length,
      size - 8
    )
  end
  local parts = {}
  for done = 0, length - 1, PIECE_BYTES do
    parts[#parts + 1] = read_exactly(input, path, math.min(PIECE_BYTES, length - done))
    -- JSON has no such bytes, so the length is wrong and this is data. Decoding will report it.
    if parts[#parts]:find "[%z\1-\8]" then
      break
    end
  end
  local entries, metadata = header.decode(table.concat(parts), size - 8 - length)
  if not entries then
    fail_to_load(path, "%s", metadata)
  end
  return assert(entries), metadata --[[@as table]]
end

---@param input file*
---@param path string
---@param device? string
---@param wanted? table<string, boolean> nil for all
---@return table<string, distrun.Tensor> tensors
---@return table<string, string> metadata
local function read_tensors(input, path, device, wanted)
  local entries, metadata = read_header(input, path)
  local tensors, start = {}, input:seek()
  for _, entry in ipairs(entries) do
    if not wanted or wanted[entry.name] then
      input:seek("set", start + entry.first)
      tensors[entry.name] =
        constructors.empty(entry.shape, { dtype = entry.dtype, device = device })
      local on_host = { dtype = entry.dtype, device = "cpu" }
      for piece in pieces_of(tensors[entry.name]) do
        local read = constructors.from_bytes(read_exactly(input, path, piece:nbytes()), on_host)
        piece:copy(read):free()
        read:free()
      end
    end
  end
  for name in pairs(wanted or {}) do
    if not tensors[name] then
      fail_to_load(path, "it has no tensor %s", validate.describe(name))
    end
  end
  return tensors, metadata
end

---@param path string
---@param device? string
---@param wanted? table<string, boolean>
---@return table<string, distrun.Tensor> tensors
---@return table<string, string> metadata
local function load_file(path, device, wanted)
  if (uv.fs_stat(path) or {}).type == "fifo" then -- Opening it would wait for a writer.
    fail_to_load(path, "it is a pipe, and not a file")
  end
  local input, err = io.open(path, "rb")
  if not input then
    validate.fail("load: cannot load %s", err)
  end
  ---@cast input file*
  local ok, tensors, metadata = pcall(read_tensors, input, path, device, wanted)
  input:close()
  if not ok then
    error(tensors, 0)
  end
  return tensors, metadata
end

---@param names any
---@return table<string, boolean>? wanted
local function read_names(names)
  if names == nil then
    return nil
  end
  validate.type("load", "names", names, "table")
  local wanted = {}
  for key, name in next, names do
    if type(key) ~= "number" or type(name) ~= "string" then
      validate.fail 'load: names must be a list of strings, like {"weight", "bias"}'
    end
    wanted[name] = true
  end
  return wanted
end

---@param path string
---@param options? {device: string?, names: string[]?}
---@return table<string, distrun.Tensor> tensors
---@return table<string, string> metadata
function checkpoint.load(path, options)
  check_path("load", path)
  options = validate.options("load", options, { "device", "names" })
  local wanted = read_names(options.names)
  if not index.is_index(path) then
    return load_file(path, options.device, wanted)
  end
  local shards, metadata = index.read(path, wanted)
  if not shards then
    fail_to_load(path, "%s", metadata)
  end
  local tensors = {}
  ---@cast shards table<string, any>
  for shard, names in pairs(shards) do
    for name, tensor in next, (load_file(shard, options.device, names)) do
      tensors[name] = tensor
    end
  end
  return tensors, metadata --[[@as table]]
end

return checkpoint
