-- Gives a host that has no distrun this one. The copy lies in a cache there, in a folder that is named by the
-- checksum of its files, so that it is made once for each build.
local native = require "distrun.native"
local quote = require "distrun.util.shell_quote"

local self_copy = {}

---@class distrun.OwnFiles
---@field folder string shell text for the copy's folder on the other host
---@field binary string our file's name
---@field bytes integer of all the files
---@field tar_arguments string[] they name the files for a local tar

local own ---@type distrun.OwnFiles?

---@return distrun.OwnFiles
function self_copy.describe()
  if not own then
    local binary = assert(native.real_path "/proc/self/exe")
    local folder, name = binary:match "^(.*)/(.*)$"
    local gloo = native.real_path(folder .. "/distrun_gloo.so")
      or native.real_path(folder .. "/../lib/distrun/distrun_gloo.so")
    local arguments, checksums, bytes = {}, {}, 0
    for _, path in ipairs { binary, gloo } do
      local directory, base = path:match "^(.*/)(.*)$"
      table.move({ "-C", directory, "./" .. base }, 1, 3, #arguments + 1, arguments)
      local input = io.open(path, "rb") -- A binary may be executable but not readable. Then tar says so.
      local content = input and input:read "*a" or ""
      table.insert(checksums, base .. native.digest(content))
      bytes = bytes + #content
      if input then
        input:close()
      end
    end
    own = {
      folder = '"${XDG_CACHE_HOME:-$HOME/.cache}/distrun/' .. native.digest(
        table.concat(checksums)
      ) .. '"',
      binary = name,
      bytes = bytes,
      tar_arguments = arguments,
    }
  end
  return own
end

---A copy that has lost a file, or part of one, counts as missing.
---@return string script for the other host's shell, which runs the copy with the argument $1 if it is whole
function self_copy.starter()
  local files = self_copy.describe()
  local script =
    'folder=%s; copy=$folder/%s; test -x "$copy" && test $(cat "$folder"/* | wc -c) = %d && exec "$copy" "$1"'
  return script:format(files.folder, quote(files.binary), files.bytes)
end

---Hosts that share a home may all copy at once. So each file is renamed into place once it is whole.
---@return string script for the other host's shell, which reads the tar file
function self_copy.receiver()
  local files = self_copy.describe()
  return table.concat({
    "folder=" .. files.folder,
    [[new=; trap 'rm -rf "$new"' EXIT; trap exit HUP PIPE TERM]],
    [[mkdir -p "$folder" && new=$(mktemp -d "$folder.XXXXXX") && tar -xomf - -C "$new" && ]]
      .. ([[mv -f "$new"/* "$folder" && test -x "$folder"/%s && exit]]):format(quote(files.binary)),
    [[echo "distrun: $(uname -n) has no distrun, and a copy in $folder has failed. It needs tar, and]]
      .. [[ a folder with room that allows programs. Or install distrun there." >&2; exit 1]],
  }, "; ")
end

return self_copy
