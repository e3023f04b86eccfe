-- Holds the sources to the import rule of CONTRIBUTING.md. scripts/lint runs it.
--   distrun scripts/check_imports.lua [ROOT]
local dist = require "distrun"

-- A layer may import itself and the layers after it. Those in one inner list do not import each other.
-- stylua: ignore
local LUA_LAYERS = {
  { "main" }, { "cli" }, { "page" }, { "bench", "check", "test", "repl" }, { "init" }, { "api" }, { "rendezvous" },
  { "cluster" }, { "job" }, { "rank" }, { "report" }, { "plan" }, { "process" }, { "net" }, { "util" },
  { "native", "manual" },
}
-- stylua: ignore
local C_LAYERS = {
  { "host" }, { "bind" }, { "supervisor" }, { "core" }, { "backend" }, { "control" }, { "device" },
  { "compute" }, { "base" },
}
local UPWARD_EXCEPTIONS = { ["distrun.api.breakpoint"] = "repl" }
local GENERATED_MODULES = { ["distrun.native"] = true, ["distrun.manual"] = true }

local root = arg[1] or "."
local has_failed = false

---@param where string
---@param format string
---@param ... any
local function complain(where, format, ...)
  io.stderr:write(where, ": ", format:format(...), "\n")
  has_failed = true
end

---@param folder string
---@return string[] paths from the root, sorted
local function list_files(folder)
  local found = dist.run { "find", root .. "/" .. folder, "-type", "f", "-printf", "%P\n" }
  assert(found.code == 0, found.stderr)
  local paths = {}
  for path in found.stdout:gmatch "[^\n]+" do
    paths[#paths + 1] = folder .. "/" .. path
  end
  table.sort(paths)
  return paths
end

---@param path string
---@param visit fun(line: string, where: string)
local function for_each_line(path, visit)
  local number = 0
  for line in io.lines(root .. "/" .. path) do
    number = number + 1
    visit(line, path .. ":" .. number)
  end
end

---@param layers string[][]
---@param name string
---@return integer?
local function depth_of(layers, name)
  for depth, names in ipairs(layers) do
    for _, each in ipairs(names) do
      if each == name then
        return depth
      end
    end
  end
  return nil
end

---@param layers string[][]
---@param from string
---@param to string
---@param where string
local function check_direction(layers, from, to, where)
  local own, other = depth_of(layers, from), depth_of(layers, to)
  if not own or not other then
    complain(where, "%s is not a layer; scripts/check_imports.lua lists them", own and to or from)
  elseif from ~= to and other <= own then
    complain(where, "%s must not import %s, which is not below it", from, to)
  end
end

---@param module string
---@return string
local function layer_of(module)
  return module:match "^distrun%.([%w_]+)" or "init"
end

local path_of = {} ---@type table<string, string> by module
for _, path in ipairs(list_files "lua/distrun") do
  path_of[path:gsub("^lua/", ""):gsub("%.lua$", ""):gsub("/init$", ""):gsub("/", ".")] = path
end

---@param module string
---@param where string
---@return boolean
local function check_exists(module, where)
  local exists = path_of[module] ~= nil or GENERATED_MODULES[module] == true
  if not exists then
    complain(where, "there is no module %s", module)
  end
  return exists
end

---The type checker does not see that a plain module table lacks a function, so this asks the module.
---@param line string
---@param module_of table<string, string> the file's imports, by their local names
---@param where string
local function check_calls(line, module_of, where)
  for name, field in line:gmatch '%f[%w_.:]([%w_]+)%.([%w_]+) ?[({"]' do
    if module_of[name] and require(module_of[name])[field] == nil then
      complain(where, "%s has no function %s", module_of[name], field)
    end
  end
end

---A module's name in any string counts as an import, since it may be sent to a rank that loads it.
---@param module string
---@return string[] imports those that the file loads itself
local function check_lua_file(module)
  local imports, module_of, is_in_header = {}, {}, true
  for_each_line(path_of[module], function(line, where)
    if line:find "^%s*%-%-" then
      return
    end
    is_in_header = is_in_header and not line:find "function"
    local imported = line:match '%f[%w_]require[ (]"(distrun[%w_.]*)"'
      or line:match '%f[%w_]lazy "(distrun[%w_.]*)"'
    local is_quoted = line:find "'[^']*require"
    if imported and not is_quoted and not is_in_header then
      complain(
        where,
        "import %s in the file's header, with `lazy` if it is seldom needed",
        imported
      )
    end
    local named = imported or line:match "[\"'](distrun%.[%w_.]+)[\"']"
    if named and check_exists(named, where) and UPWARD_EXCEPTIONS[module] ~= layer_of(named) then
      check_direction(LUA_LAYERS, layer_of(module), layer_of(named), where)
      imports[#imports + 1] = imported
      module_of[line:match "^local ([%w_]+) = " or ""] = imported
    end
    if not line:find "^function" then
      check_calls(line, module_of, where)
    end
  end)
  return imports
end

---@param imports_of table<string, string[]>
local function check_for_cycles(imports_of)
  local stack, position, is_done = {}, {}, {}
  local function visit(module)
    if position[module] then
      local cycle = table.concat(stack, " -> ", position[module])
      complain(path_of[module], "import cycle: %s -> %s", cycle, module)
    elseif not is_done[module] then
      table.insert(stack, module)
      position[module] = #stack
      for _, imported in ipairs(imports_of[module] or {}) do
        visit(imported)
      end
      table.remove(stack)
      position[module], is_done[module] = nil, true
    end
  end
  for module in pairs(imports_of) do
    visit(module)
  end
end

---@param path string
local function check_c_file(path)
  local layer = path:match "^src/([^/]+)"
  for_each_line(path, function(line, where)
    local included = line:match '^#include "([^/"]+)/'
    if included then
      check_direction(C_LAYERS, layer, included, where)
    elseif line:find "^#include <l[au][ua]" and layer ~= "bind" and layer ~= "host" then
      complain(where, "only bind and host may include Lua's headers")
    end
    local called = line:match 'bind_push_function%(L, "(distrun[%w_.]*)"'
    if called then
      check_exists(called, where)
    end
  end)
end

local imports_of = {}
for module in pairs(path_of) do
  imports_of[module] = check_lua_file(module)
end
check_for_cycles(imports_of)
for _, path in ipairs(list_files "src") do
  check_c_file(path)
end
os.exit(has_failed and 1 or 0)
