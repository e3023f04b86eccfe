-- The files that a job may leave outside its own folder.
local uv = require "luv"

local leftovers = {}

-- The folders to look in, and a pattern for the names that count in each.
local PLACES = { ["/dev/shm"] = "", ["/tmp"] = "^distrun%-pmix%-" }

local function list()
  local paths = {}
  for folder, pattern in pairs(PLACES) do
    for name in uv.fs_scandir_next, (assert(uv.fs_scandir(folder))) do
      if name:find(pattern) then
        paths[folder .. "/" .. name] = true
      end
    end
  end
  return paths
end

-- Gives a function that lists the files that have appeared since this call. Files that go away do not
-- count: OpenMP removes the file of a killed process when another process gets the same id.
function leftovers.watch()
  local before = list()
  return function()
    local added = {}
    for path in pairs(list()) do
      if not before[path] then
        added[#added + 1] = path
      end
    end
    table.sort(added)
    return added
  end
end

return leftovers
