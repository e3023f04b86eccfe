-- Saving and loading tensors as safetensors files. They pass in small pieces, so a file of any size
-- takes no more memory than its tensors.
local constructors = require "distrun.util.tensor"
local file = require "distrun.util.file"
local header = require "distrun.api.checkpoint.header"
local native = require "distrun.native"
local validate = require "distrun.util.validate"

local checkpoint = {}

local PIECE_BYTES = 2 ^ 20
-- What people take for such a file, by how it starts.
local LOOKALIKES = {
  ["PK\3\4"] = "a zip archive, as torch.save writes",
  ["version "] = "a Git LFS pointer; run git lfs pull",
  ["\147NUMPY"] = "a NumPy array",
}

---@param tensor distrun.Tensor
---@return fun(): distrun.Tensor? pieces flat views, in order
local function pieces_of(tensor)
  local count, done = tensor:numel(), 0
  local step = PIECE_BYTES / select(2, native.describe_dtype(tensor.dtype))
  return function()
    done = done + step
    if done - step >= count then
      return nil
    end
    local flat = tensor:view(count)
    local piece = flat:narrow(done - step + 1, math.min(step, count - done + step))
    pcall(flat.free, flat) -- pending work may be reading the tensor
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

---The widest dtypes come first, which keeps every tensor aligned.
---@param tensors table<string, distrun.Tensor>
---@return distrun.StoredTensor[]
local function lay_out(tensors)
  local entries, widths, first = {}, {}, 0
  for name, tensor in pairs(tensors) do
    local is_tensor, alive = native.is_tensor(tensor)
    if type(name) ~= "string" or name == header.METADATA or name:find "%z" then
      validate.fail(
        "save: %s cannot name a tensor; give them like {weights = t}",
        validate.describe(name)
      )
    elseif not alive then
      local is_distributed = type(tensor) == "table" and rawget(tensor, "placements")
      validate.fail(
        "save: %s is %s",
        validate.describe(name),
        is_tensor and "a tensor that has been freed"
          or is_distributed and "distributed; save its :full() or its :to_local()"
          or validate.describe(tensor) .. ", and not a tensor"
      )
    end
    check_text("the name", name)
    entries[#entries + 1] =
      { name = name, dtype = tensor.dtype, shape = tensor.shape, bytes = tensor:nbytes() }
    widths[name] = select(2, native.describe_dtype(tensor.dtype))
  end
  table.sort(entries, function(a, b)
    return widths[a.name] > widths[b.name] or widths[a.name] == widths[b.name] and a.name < b.name
  end)
  for _, entry in ipairs(entries) do
    entry.first, first = first, first + entry.bytes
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
  local start = header.encode(entries, metadata)
  if #start > header.LIMIT then
    validate.fail "save: the names and the metadata are over the format's limit of 100 MB"
  end
  local problem = file.write(
    path,
    coroutine.wrap(function()
      coroutine.yield(start)
      for _, entry in ipairs(entries) do
        for piece in pieces_of(tensors[entry.name]) do
          local bytes = piece:bytes()
          pcall(piece.free, piece)
          coroutine.yield(bytes)
        end
      end
    end)
  )
  if problem then
    validate.fail("save: %s", problem)
  end
end

---@param path string
---@param format string
---@param ... any
local function refuse(path, format, ...)
  validate.fail("load: cannot load %s: %s", path, format:format(...))
end

---@param input file*
---@param path string
---@param count integer
---@return string
local function read_exactly(input, path, count)
  local bytes, problem = input:read(count)
  if not bytes or #bytes < count then
    refuse(path, "%s", problem or "it is truncated")
  end
  return bytes
end

---@param input file*
---@param path string
---@return distrun.StoredTensor[] entries
---@return table<string, string> metadata
local function read_header(input, path)
  local size, problem = input:seek "end"
  if not size or size == 0 then
    refuse(path, "%s", problem or "it is empty")
  end
  input:seek "set"
  local start, length, parts = read_exactly(input, path, 8), 0, {}
  for i = 8, 1, -1 do
    length = length * 256 + start:byte(i)
  end
  if length > header.LIMIT then
    for mark, kind in next, LOOKALIKES do
      problem = start:sub(1, #mark) == mark and ", but " .. kind or problem
    end
    refuse(path, "it is not a safetensors file%s", problem or "")
  elseif length > size - 8 then
    refuse(path, "it is truncated: its header takes %d bytes, and it has %d", length, size - 8)
  end
  for done = 0, length - 1, PIECE_BYTES do
    parts[#parts + 1] = read_exactly(input, path, math.min(PIECE_BYTES, length - done))
    if parts[#parts]:find "[%z\1-\8]" then -- a wrong length has run into the data
      break
    end
  end
  local entries, metadata = header.decode(table.concat(parts), size - 8 - length)
  if not entries then
    refuse(path, "%s", metadata)
  end
  return assert(entries), metadata --[[@as table]]
end

---@param input file*
---@param path string
---@param device? string
---@return table<string, distrun.Tensor> tensors
---@return table<string, string> metadata
local function read_all(input, path, device)
  local tensors, entries, metadata = {}, read_header(input, path)
  for _, entry in ipairs(entries) do
    tensors[entry.name] = constructors.empty(entry.shape, { dtype = entry.dtype, device = device })
    local on_host = { dtype = entry.dtype, device = "cpu" }
    for piece in pieces_of(tensors[entry.name]) do
      local read = constructors.from_bytes(read_exactly(input, path, piece:nbytes()), on_host)
      piece:copy(read):free()
      read:free()
    end
  end
  return tensors, metadata
end

---@param path string
---@param options? {device: string?}
---@return table<string, distrun.Tensor> tensors
---@return table<string, string> metadata
function checkpoint.load(path, options)
  check_path("load", path)
  local device = validate.options("load", options, { "device" }).device
  local input, problem = io.open(path, "rb")
  if not input then
    validate.fail("load: cannot load %s", problem)
  end
  ---@cast input file*
  local ok, tensors, metadata = pcall(read_all, input, path, device)
  input:close()
  if not ok then
    error(tensors, 0)
  end
  return tensors, metadata
end

return checkpoint
