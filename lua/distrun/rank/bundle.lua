-- Collects the Lua modules that lie beside a script, so that they can be sent with the script to hosts
-- that may not have its folder.
local script = require "distrun.rank.script"

---The modules that have been collected, and the state of the search in one folder.
---@class distrun.ModuleSearch
---@field modules table<string, {name: string, text: string}> by module name
---@field folder string
---@field tried table<string, true> the module names that have been looked for

local REQUIRE_CALL = "require[%s(,]*[\"']([%w_./-]+)[\"']"

---Adds a module if it lies in the folder, and then the modules that it requires.
---@param search distrun.ModuleSearch
---@param module string
local function add_module(search, module)
  if search.tried[module] then
    return
  end
  search.tried[module] = true
  local path = script.find_module(search.folder, module)
  local source = path and script.read(path, {})
  if source then
    search.modules[module] = { name = source.name, text = source.text }
    for required in source.text:gmatch(REQUIRE_CALL) do
      add_module(search, required)
    end
  end
end

---A module is collected if this process has loaded it, or if a `require` with a literal name asks for
---it in one of the scripts or in another collected module.
---@param sources {text: string, folder: string?}[] the scripts
---@return table<string, {name: string, text: string}> modules by module name
return function(sources)
  local modules = {}
  for _, source in ipairs(sources) do
    local folder = source.folder or script.current.folder
    if folder then
      local search = { modules = modules, folder = folder, tried = {} }
      for required in source.text:gmatch(REQUIRE_CALL) do
        add_module(search, required)
      end
      for loaded in next, package.loaded do
        add_module(search, tostring(loaded))
      end
    end
  end
  return modules
end
