-- Reading a small file, making room for one, and writing it all or nothing.
local native = require "distrun.native"
local uv = require "luv"

local file = {}

---@param path string
---@param problem? string libuv's, like "ENOENT: no such file or directory: x"
---@return string
local function explain(path, problem)
  return ("cannot write %s: %s"):format(path, tostring(problem):match "^%u+: ([^:]*)" or problem)
end

---Where the bytes go first. A device or a pipe cannot be replaced, so it is written as it is.
---@param path string
---@return string target what a link leads to
---@return string? temporary
local function choose_places(path)
  local found = uv.fs_stat(path)
  if found and found.type ~= "file" or path:find "^/dev/std" then
    return path, nil
  end
  local target = native.real_path(path) or path
  return target, (target:match "^.*/" or "") .. ".distrun-" .. native.random_id() .. ".tmp"
end

local TEXT_LIMIT = 64 * 2 ^ 20

---Without a byte order mark. Of UTF-16, as PowerShell saves it, the ASCII is kept.
---@param path string
---@return string? text
---@return string? problem
function file.read_text(path)
  local opened, problem = io.open(path, "rb")
  local text
  if opened then
    text, problem = opened:read(TEXT_LIMIT + 1)
    opened:close()
    problem = problem or #(text or "") > TEXT_LIMIT and "it is over 64 MiB" or nil
    problem = problem and path .. ": " .. problem
  end
  if problem then
    return nil, "cannot read " .. problem
  elseif text and (text:find "^\255\254" or text:find "^\254\255") then
    return (text:sub(3):gsub("%z", ""))
  end
  return ((text or ""):gsub("^\239\187\191", ""))
end

---@param path string
---@return string? problem
function file.make_folders_for(path)
  for slash in path:gmatch "[^/]()/" do
    local made, problem, name = uv.fs_mkdir(path:sub(1, slash - 1), tonumber("777", 8))
    if not made and name ~= "EEXIST" then
      return problem
    end
  end
  return nil
end

---Whether `write` is likely to work, without touching what is there.
---@param path string
---@return string? problem
function file.check(path)
  local target, temporary = choose_places(path)
  if (uv.fs_stat(target) or {}).type == "directory" then
    return ("cannot write %s: it is a folder"):format(path)
  end
  local allowed, problem = true, nil ---@type boolean?, string?
  if temporary then
    local folder = temporary:match "^.*/" or "."
    allowed, problem = uv.fs_access(folder, "W"), select(2, uv.fs_stat(folder))
  end
  return not allowed and explain(path, problem or "permission denied") or nil
end

---@param descriptor integer
---@param text string
---@return string? problem
local function write_all(descriptor, text)
  while #text > 0 do
    local written, problem = uv.fs_write(descriptor, text)
    if not written then
      return problem
    end
    text = text:sub(written + 1)
  end
  return nil
end

---@param descriptor integer
---@param content string|fun(): string?
---@return string? problem
local function fill(descriptor, content)
  if type(content) == "string" then
    return write_all(descriptor, content)
  end
  for piece in content do
    local problem = write_all(descriptor, piece)
    if problem then
      return problem
    end
  end
  return nil
end

-- These cannot be opened again if they are sockets, as under systemd.
file.STREAMS = { ["/dev/stdout"] = io.stdout, ["/dev/stderr"] = io.stderr }

---@param path string
---@param content string|fun(): string?
---@return string? problem
local function write_to_stream(path, content)
  local stream, problem = file.STREAMS[path], nil
  if type(content) == "string" then
    problem = select(2, stream:write(content))
  else
    for piece in content do
      problem = problem or select(2, stream:write(piece))
    end
  end
  problem = problem or select(2, stream:flush())
  return problem and explain(path, problem)
end

---So that a new name survives a power cut, where the file system can promise that.
---@param folder string
local function make_lasting(folder)
  local descriptor = uv.fs_open(folder, "r", 0)
  if descriptor then
    uv.fs_fsync(descriptor)
    uv.fs_close(descriptor)
  end
end

---Replaces a file through a temporary one beside it, so that a kill or a full disk leaves the old one.
---@param path string
---@param content string|fun(): string? the text, or an iterator over its pieces
---@param is_private? boolean only its owner may read it
---@return string? problem
function file.write(path, content, is_private)
  if file.STREAMS[path] then
    return write_to_stream(path, content)
  end
  local target, temporary = choose_places(path)
  local old = temporary and uv.fs_stat(target)
  local folder, mode = target:match "^.*/" or ".", tonumber(is_private and "600" or "666", 8)
  local unnamed = temporary and native.open_unnamed(folder, mode) -- which not even a kill leaves
  local descriptor, problem = unnamed, nil ---@type integer?, string?
  if not unnamed then
    descriptor, problem = uv.fs_open(temporary or target, temporary and "wx" or "a", mode)
  end
  if not descriptor then
    return explain(path, problem)
  elseif old and not is_private then
    uv.fs_fchmod(descriptor, old.mode % 4096)
  end
  local ran, failed = pcall(fill, descriptor, content)
  problem = failed or temporary and select(2, uv.fs_fsync(descriptor))
  problem = problem or unnamed and native.name_file(unnamed, assert(temporary))
  local _, unclosed = uv.fs_close(descriptor)
  problem = problem or unclosed or temporary and select(2, uv.fs_rename(temporary, target))
  if problem and temporary then
    uv.fs_unlink(temporary)
  elseif temporary then
    make_lasting(folder)
  end
  if not ran then
    error(failed, 0)
  end
  return problem and explain(path, problem)
end

return file
