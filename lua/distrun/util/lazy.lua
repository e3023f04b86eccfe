-- Imports that load their module at first use. A file can so name all its imports in its header,
-- and a process still loads only the modules that it needs.
--
--   local json = lazy "distrun.util.json"
--
-- The result can be indexed and called like the module, but it is another table. Use `require` where
-- the module itself is needed, for example to iterate over it or to call a method on it.

---@type table<table, string>
local module_names = {}

local unloaded = {}

function unloaded.__index(proxy, key)
  local module = require(module_names[proxy])
  setmetatable(proxy, { __index = module, __newindex = module })
  return module[key]
end

function unloaded.__newindex(proxy, key, value)
  require(module_names[proxy])[key] = value
end

function unloaded.__call(proxy, ...)
  return require(module_names[proxy])(...)
end

---@param name string
---@return any module
return function(name)
  local loaded = package.loaded[name]
  -- While a module is still loading, LuaJIT keeps a marker of another type in its place.
  if type(loaded) == "table" or type(loaded) == "function" then
    return loaded
  end
  local proxy = setmetatable({}, unloaded)
  module_names[proxy] = name
  return proxy
end
