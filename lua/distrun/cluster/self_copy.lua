-- Gives a host that has no distrun this one. The copy lies in a cache there, in a folder that is named by the
-- checksum of its files, so that it is made once for each build.
local native = require "distrun.native"

local self_copy = {}

---@class distrun.OwnFiles
---@field folder string shell text for the copy's folder on the other host
---@field binary string our file's name
---@field tar_arguments string[] they name the files for a local tar

local own ---@type distrun.OwnFiles?

---@return distrun.OwnFiles
function self_copy.describe()
  if not own then
    local binary = assert(native.real_path "/proc/self/exe")
    local folder, name = binary:match "^(.*)/(.*)$"
    local gloo = native.real_path(folder .. "/distrun_gloo.so")
      or native.real_path(folder .. "/../lib/distrun/distrun_gloo.so")
    local arguments, checksums = {}, {}
    for _, path in ipairs { binary, gloo } do
      local directory, base = path:match "^(.*/)(.*)$"
      table.move({ "-C", directory, "./" .. base }, 1, 3, #arguments + 1, arguments)
      local input = io.open(path, "rb") -- A binary may be executable but not readable. Then tar says so.
      table.insert(checksums, base .. native.digest(input and input:read "*a" or ""))
      if input then
        input:close()
      end
    end
    own = {
      folder = '"${XDG_CACHE_HOME:-$HOME/.cache}/distrun/' .. native.digest(
        table.concat(checksums)
      ) .. '"',
      binary = name,
      tar_arguments = arguments,
    }
  end
  return own
end

---Hosts that share a home may all copy at once. Each renames a complete copy into place, and the first wins.
---@return string script for the other host's shell, which reads the tar file
function self_copy.receiver()
  return (
    [[folder=%s; mkdir -p "${folder%%/*}" && new=$(mktemp -d "$folder.XXXXXX") || exit; ]]
    .. [[tar -xomf - -C "$new" && mv -T "$new" "$folder" 2>/dev/null; rm -rf "$new"; test -d "$folder"]]
  ):format(self_copy.describe().folder)
end

return self_copy
