-- Reads small text files, and writes files atomically: a reader sees the old content or the new.
local native = require "distrun.native"
local uv = require "luv"

local file = {}

---The text of a file, or an iterator over the pieces of that text.
---@alias distrun.FileContent string|fun(): string?

local TEXT_LIMIT = 64 * 2 ^ 20

-- These paths are written through the streams that are already open. Opening them again fails if
-- they are sockets, as they are under systemd.
file.STREAMS = { ["/dev/stdout"] = io.stdout, ["/dev/stderr"] = io.stderr }

---@param path string
---@param err? string may be in libuv's form, like "ENOENT: no such file or directory: x"
---@return string
local function format_write_error(path, err)
  local reason = tostring(err):match "^%u+: ([^:]*)" or err
  return ("cannot write %s: %s"):format(path, reason)
end

---@param path string
---@return string
local function folder_of(path)
  return path:match "^.*/" or "."
end

---Chooses the file to replace, and the temporary file beside it that is written first. A device or a
---pipe cannot be replaced, so it gets no temporary file and is written directly.
---@param path string
---@return string target the path with its symbolic links resolved
---@return string? temporary
local function choose_paths(path)
  local stat = uv.fs_stat(path)
  if (stat and stat.type ~= "file") or path:find "^/dev/std" then
    return path, nil
  end
  local target = native.real_path(path) or path
  return target, (target:match "^.*/" or "") .. ".distrun-" .. native.random_id() .. ".tmp"
end

---Reads a text file, and drops its byte order mark. A UTF-16 file, as PowerShell saves it, is
---converted by dropping its zero bytes, which is right for ASCII text.
---@param path string
---@return string? text
---@return string? err
function file.read_text(path)
  local input, open_err = io.open(path, "rb")
  if not input then
    return nil, "cannot read " .. open_err
  end
  local text, err = input:read(TEXT_LIMIT + 1)
  input:close()
  text = text or "" -- an empty file gives nil
  if err then
    return nil, ("cannot read %s: %s"):format(path, err)
  elseif #text > TEXT_LIMIT then
    return nil, ("cannot read %s: it is over 64 MiB"):format(path)
  elseif text:find "^\255\254" or text:find "^\254\255" then
    return (text:sub(3):gsub("%z", ""))
  end
  return (text:gsub("^\239\187\191", ""))
end

---Creates the missing folders above a file.
---@param path string
---@return string? err
function file.make_folders_for(path)
  for slash in path:gmatch "[^/]()/" do
    local ok, err, code = uv.fs_mkdir(path:sub(1, slash - 1), tonumber("777", 8))
    if not ok and code ~= "EEXIST" then
      return err
    end
  end
  return nil
end

---Finds a program as a shell would.
---@param name string
---@return string? path
function file.find_program(name)
  local folders = name:find "/" and "" or (os.getenv "PATH" or "/usr/bin:/bin")
  for folder in (folders .. ":"):gmatch "(.-):" do
    local path = folder == "" and name or folder .. "/" .. name
    if uv.fs_access(path, "X") and (uv.fs_stat(path) or {}).type == "file" then
      return path
    end
  end
  return nil
end

---Checks that `file.write` is likely to succeed, without touching an existing file.
---@param path string
---@return string? err
function file.check_writable(path)
  local target, temporary = choose_paths(path)
  local stat = uv.fs_stat(target)
  if stat and stat.type == "directory" then
    return ("cannot write %s: it is a folder"):format(path)
  elseif temporary and not uv.fs_access(folder_of(temporary), "W") then
    local _, err = uv.fs_stat(folder_of(temporary))
    return format_write_error(path, err or "permission denied")
  end
  return nil
end

---@param descriptor integer
---@param text string
---@return string? err
local function write_all(descriptor, text)
  while #text > 0 do
    local written, err = uv.fs_write(descriptor, text)
    if not written then
      return err
    end
    text = text:sub(written + 1)
  end
  return nil
end

---Hands each piece of the content to `write`, and stops at the first error.
---@param content distrun.FileContent
---@param write fun(piece: string): err: string?
---@return string? err
local function write_pieces(content, write)
  if type(content) == "string" then
    return write(content)
  end
  for piece in content do
    local err = write(piece)
    if err then
      return err
    end
  end
  return nil
end

---@param stream file*
---@param content distrun.FileContent
---@return string? err
local function write_to_stream(stream, content)
  local err = write_pieces(content, function(piece)
    return (select(2, stream:write(piece)))
  end)
  return err or select(2, stream:flush())
end

---Writes the content to an open file. The content's iterator may raise an error, which is caught so
---that the caller can clean up before it raises the error again.
---@param descriptor integer
---@param content distrun.FileContent
---@return boolean returned false if the iterator raised an error
---@return any err the error of the iterator or of a write
local function try_write(descriptor, content)
  return pcall(write_pieces, content, function(piece)
    return write_all(descriptor, piece)
  end)
end

---Writes to a device or a pipe.
---@param path string
---@param content distrun.FileContent
---@param mode integer
---@return string? err
local function write_directly(path, content, mode)
  local descriptor, open_err = uv.fs_open(path, "a", mode)
  if not descriptor then
    return open_err
  end
  local returned, err = try_write(descriptor, content)
  local _, close_err = uv.fs_close(descriptor)
  if not returned then
    error(err, 0)
  end
  return err or close_err
end

---Makes a rename in the folder survive a power cut, where the file system can promise that.
---@param folder string
local function sync_folder(folder)
  local descriptor = uv.fs_open(folder, "r", 0)
  if descriptor then
    uv.fs_fsync(descriptor)
    uv.fs_close(descriptor)
  end
end

---Writes a temporary file, and renames it over the target.
---@param target string
---@param temporary string
---@param content distrun.FileContent
---@param mode integer the permissions of a new file
---@param keeps_mode boolean an existing target passes its permissions on, in place of `mode`
---@return string? err
local function replace(target, temporary, content, mode, keeps_mode)
  local old = uv.fs_stat(target)
  -- Where the file system allows it, the file has no name until it is complete. Then not even a
  -- kill leaves a partial file behind.
  local unnamed = native.open_unnamed(folder_of(target), mode)
  local descriptor, open_err = unnamed, nil ---@type integer?, string?
  if not unnamed then
    descriptor, open_err = uv.fs_open(temporary, "wx", mode)
  end
  if not descriptor then
    return open_err
  end
  if old and keeps_mode then
    uv.fs_fchmod(descriptor, old.mode % 4096)
  end

  local returned, err = try_write(descriptor, content)
  if not err then
    err = select(2, uv.fs_fsync(descriptor))
  end
  if not err and unnamed then
    err = native.name_file(unnamed, temporary)
  end
  local _, close_err = uv.fs_close(descriptor)
  err = err or close_err
  if not err then
    err = select(2, uv.fs_rename(temporary, target))
  end

  if err then
    uv.fs_unlink(temporary)
  else
    sync_folder(folder_of(target))
  end
  if not returned then
    error(err, 0)
  end
  return err
end

---Replaces a file through a temporary file beside it, so a kill or a full disk leaves the old file.
---@param path string
---@param content distrun.FileContent
---@param is_private? boolean only the user who owns the file may read it
---@return string? err
function file.write(path, content, is_private)
  local err
  if file.STREAMS[path] then
    err = write_to_stream(file.STREAMS[path], content)
  else
    local target, temporary = choose_paths(path)
    local mode = tonumber(is_private and "600" or "666", 8)
    if temporary then
      err = replace(target, temporary, content, mode, not is_private)
    else
      err = write_directly(target, content, mode)
    end
  end
  return err and format_write_error(path, err)
end

return file
