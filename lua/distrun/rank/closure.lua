-- Serializes a function for another process, with its upvalues and the script's globals that it uses.
-- A module, or a function or userdata that a module exports, is sent only by name, and the other
-- process loads that module itself.
--
-- This file extends util/codec.lua by three kinds of value. Each starts with a header:
--   { "call" }, followed by the function and its arguments;
--   { "module", module name, member name or nil };
--   { "function", upvalue count, global names, is_sandboxed }, followed by the bytecode, the upvalues
--     and the values of the globals.
local builtins = require "distrun.rank.builtins"
local codec = require "distrun.util.codec"
local jit_util = require "jit.util"
local lists = require "distrun.util.lists"
local script = require "distrun.rank.script"

local closure = {}

-- The types of module that are sent by name.
local BY_NAME = { table = true, ["function"] = true, userdata = true }

-- The opcode that reads a global. LuaJIT does not export it, so it is taken from an example.
local READ_GLOBAL = jit_util.funcbc(assert(loadstring "return example"), 1) % 256

---Collects the globals that a function, or a function inside it, reads.
---@param prototype any
---@param names table<string, true> gets the names of the globals
---@param constants table<string, true> gets every string constant
local function scan(prototype, names, constants)
  local info = jit_util.funcinfo(prototype)
  for position = 1, info.bytecodes - 1 do
    local instruction = jit_util.funcbc(prototype, position) % 2 ^ 32
    if instruction % 256 == READ_GLOBAL then
      local operand = math.floor(instruction / 65536) -- the index of the name among the constants
      names[jit_util.funck(prototype, -operand - 1)] = true
    end
  end
  for index = 1, info.gcconsts do
    local constant = jit_util.funck(prototype, -index)
    if type(constant) == "string" then
      constants[constant] = true
    elseif type(constant) == "proto" then
      scan(constant, names, constants)
    end
  end
end

---@param body function
---@return boolean
local function has_globals_table_as_upvalue(body)
  for index = 1, debug.getinfo(body, "u").nups do
    local _, value = debug.getupvalue(body, index)
    if rawequal(value, _G) then
      return true
    end
  end
  return false
end

---@param body function
---@return string[] names of the globals that the script has set and `body` may read
local function globals_of(body)
  local names, constants = {}, {}
  scan(body, names, constants)
  -- In `_G.name` the name is only a string constant, so then any constant may name a global.
  if names._G or has_globals_table_as_upvalue(body) then
    names = constants
  end
  local globals = getfenv(body)
  local used = {}
  for name in pairs(names) do
    local ok, value = pcall(function() -- a strict environment raises an error for an unset name
      return globals[name]
    end)
    if ok and not rawequal(value, builtins.values[name]) then
      used[#used + 1] = name
    end
  end
  return used
end

---@return table<any, string[]> headers for each loaded module, and each function and userdata in one
local function index_modules()
  local headers = {}
  for module, exports in pairs(package.loaded) do
    local members = module == "_G" and builtins.values or exports
    if type(members) == "table" then
      for key, value in pairs(members) do
        if type(key) == "string" and (type(value) == "function" or type(value) == "userdata") then
          headers[value] = headers[value] or { "module", module, key }
        end
      end
    end
    -- A package often completes the table of one of its parts and returns it, as "luassert" does with
    -- "luassert.assert". The other process must require the package. Its name sorts first, so the
    -- first module name for a value is kept.
    local has_module_name = headers[exports] and not headers[exports][3]
    if BY_NAME[type(exports)] and not has_module_name then
      headers[exports] = { "module", module }
    end
  end
  return headers
end

---Functions that share an upvalue here also share it in the other process. Its value is written with
---the first of those functions, and the later functions refer to that one.
---@param encoder distrun.Encoder
---@param body function
---@param cells table<any, integer[]> for each upvalue written so far, its function's id and its index
---@param provided table<string, true> the globals that the other process's sandbox has already
local function write_function(encoder, body, cells, provided)
  local is_sandboxed = getfenv(body) ~= _G
  local count = debug.getinfo(body, "u").nups
  local globals = lists.filter(globals_of(body), function(name)
    return not (is_sandboxed and provided[name])
  end)
  encoder:begin(body, { "function", count, globals, is_sandboxed })
  local id = encoder.count
  encoder:value(string.dump(body))
  for index = 1, count do
    local cell = debug.upvalueid(body, index)
    encoder.out:encode(cells[cell])
    if not cells[cell] then
      cells[cell] = { id, index }
      local name, value = debug.getupvalue(body, index)
      encoder:named("the upvalue '" .. name .. "'", value)
    end
  end
  for _, name in ipairs(globals) do
    encoder:named("the global '" .. name .. "'", getfenv(body)[name])
  end
end

---@param value any
---@return boolean
local function is_lua_function(value)
  return type(value) == "function"
    and debug.getinfo(value, "S").what ~= "C"
    and not jit_util.funcinfo(value).ffid
end

---@param value any
---@return boolean
local function is_defined_by_script(value)
  return type(value) == "function" and debug.getinfo(value, "S").source == script.current.name
end

---Serializes a function and its arguments. If the function's environment is not _G, as in busted, the
---function gets a sandbox in the other process too: a table of its own for its globals.
---@param body function
---@param arguments table
---@param provided? table<string, true> the globals that the sandbox has already, which are not sent
---@return string? bytes
---@return string? err
function closure.try_pack(body, arguments, provided)
  local module_headers = index_modules()
  local cells = {}
  local root = { body = body, args = arguments }
  return codec.try_encode(root, nil, function(encoder, value)
    if value == root then
      encoder:begin(root, { "call" })
      encoder:named("the function", body)
      encoder:named("args", arguments)
    -- A function that the script itself has put into a module would be missing from a rank's module.
    elseif module_headers[value] and not is_defined_by_script(value) then
      encoder:begin(value, module_headers[value])
    elseif is_lua_function(value) then
      write_function(encoder, value, cells, provided or {})
    else
      return false
    end
    return true
  end)
end

---@param module string
---@param member? string
---@return any
local function load_by_name(module, member)
  local exports = require(module)
  if not member then
    return exports
  end
  local value = exports[member]
  assert(value, ("the module %s has no %s on this rank"):format(module, member))
  return value
end

---@param decoder distrun.Decoder
---@param header any[]
---@param sandbox table
---@return function
local function read_function(decoder, header, sandbox)
  local _, upvalue_count, global_names, is_sandboxed = unpack(header)
  local body = decoder:begin(assert(loadstring(decoder:value())))
  local globals = is_sandboxed and sandbox or _G
  setfenv(body, globals)
  for index = 1, upvalue_count do
    local cell = decoder.input:decode()
    if cell then
      debug.upvaluejoin(body, index, decoder.values[cell[1]], cell[2])
    else
      debug.setupvalue(body, index, decoder:value())
    end
  end
  for _, name in ipairs(global_names) do
    rawset(globals, name, decoder:value())
  end
  return body
end

---Reads a value of one of this file's three kinds.
---@param decoder distrun.Decoder
---@param header any[]
---@param sandbox table
---@return any
local function read_extension(decoder, header, sandbox)
  if header[1] == "call" then
    local call = decoder:begin {}
    call.body = decoder:value()
    call.arguments = decoder:value()
    return call
  elseif header[1] == "module" then
    return decoder:begin(load_by_name(header[2], header[3]))
  end
  return read_function(decoder, header, sandbox)
end

---@param bytes string
---@param sandbox? table the environment for functions whose environment was not _G
---@return function body
---@return table arguments
function closure.unpack(bytes, sandbox)
  sandbox = sandbox or setmetatable({}, { __index = _G })
  local call = codec.decode(bytes, function(decoder, header)
    return read_extension(decoder, header, sandbox)
  end)
  return call.body, call.arguments
end

return closure
