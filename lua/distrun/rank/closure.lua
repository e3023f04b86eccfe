-- Packing a function for another process, with its upvalues and the script's globals that it uses.
-- Modules, and what they export, travel by name.
local builtins = require "distrun.rank.builtins"
local codec = require "distrun.util.codec"
local jit_util = require "jit.util"
local script = require "distrun.rank.script"

local pack = {}

local BY_NAME = { table = true, ["function"] = true, userdata = true }

-- The opcode that reads a global, learned from an example since LuaJIT does not export it.
local READ_GLOBAL = jit_util.funcbc(assert(loadstring "return example"), 1) % 256

---Collects the globals that a function, or a function inside it, reads.
---@param prototype any
---@param names table<string, true>
---@param constants table<string, true> every string in it
local function scan(prototype, names, constants)
  local info = jit_util.funcinfo(prototype)
  for position = 1, info.bytecodes - 1 do
    local instruction = jit_util.funcbc(prototype, position) % 2 ^ 32
    if instruction % 256 == READ_GLOBAL then
      names[jit_util.funck(prototype, -math.floor(instruction / 65536) - 1)] = true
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
---@return string[] names of the globals that the script has set and `body` may read
local function globals_of(body)
  local names, constants, used = {}, {}, {}
  scan(body, names, constants)
  local globals = getfenv(body)
  local indexes_globals = names._G -- as in _G.name
  for index = 1, debug.getinfo(body, "u").nups do
    indexes_globals = indexes_globals or rawequal(select(2, debug.getupvalue(body, index)), _G)
  end
  for name in pairs(indexes_globals and constants or names) do
    local ok, value = pcall(function() -- a strict environment raises for an unset name
      return globals[name]
    end)
    used[#used + 1] = ok and not rawequal(value, builtins.values[name]) and name or nil
  end
  return used
end

---@return table<any, string[]> names for each module, and each function and userdata in one
local function index_modules()
  local names = {}
  for module, exports in pairs(package.loaded) do
    local members = module == "_G" and builtins.values or exports
    for key, value in pairs(type(members) == "table" and members or {}) do
      if type(key) == "string" and (type(value) == "function" or type(value) == "userdata") then
        names[value] = names[value] or { "module", module, key }
      end
    end
    -- A package often gives the table of one of its parts, once it has completed it. The package's
    -- own name comes first, and is the one to require.
    local is_named = names[exports] and not names[exports][3]
    if BY_NAME[type(exports)] and not is_named then
      names[exports] = { "module", module }
    end
  end
  return names
end

---@param encoder distrun.Encoder
---@param body function
---@param cells table<any, integer[]> each upvalue seen so far, as its function's id and its index
---@param provided table<string, true>
local function write_function(encoder, body, cells, provided)
  local is_sandboxed, globals, count = getfenv(body) ~= _G, {}, debug.getinfo(body, "u").nups
  for _, name in ipairs(globals_of(body)) do
    globals[#globals + 1] = not (is_sandboxed and provided[name]) and name or nil
  end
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

---A function whose environment is not _G, as in busted, gets a sandbox on the rank too.
---@param body function
---@param arguments table
---@param provided? table<string, true> the names that the sandbox has already
---@return string? bytes
---@return string? refusal
function pack.try_pack(body, arguments, provided)
  local modules, cells = index_modules(), {}
  local root = { body = body, args = arguments }
  return codec.try_encode(root, nil, function(encoder, value)
    local info = type(value) == "function" and debug.getinfo(value, "S")
    local is_lua = info and info.what ~= "C" and not jit_util.funcinfo(value).ffid
    if value == root then
      encoder:begin(root, { "call" })
      encoder:named("the function", body)
      encoder:named("args", arguments)
    -- A function that the script itself has put into a module would not be there on a rank.
    elseif modules[value] and not (info and info.source == script.current.name) then
      encoder:begin(value, modules[value])
    elseif is_lua then
      write_function(encoder, value, cells, provided or {})
    else
      return false
    end
    return true
  end)
end

---@param decoder distrun.Decoder
---@param header any[]
---@param sandbox table
---@return any
local function read_special(decoder, header, sandbox)
  if header[1] == "call" then
    local call = decoder:begin {}
    call.body = decoder:value()
    call.arguments = decoder:value()
    return call
  elseif header[1] == "module" then
    local value = require(header[2])
    if header[3] then
      value = value[header[3]]
      assert(value, ("the module %s has no %s on this rank"):format(header[2], header[3]))
    end
    return decoder:begin(value)
  end
  local body = decoder:begin(assert(loadstring(decoder:value())))
  local globals = header[4] and sandbox or _G
  setfenv(body, globals)
  for index = 1, header[2] do
    local cell = decoder.input:decode()
    if cell then
      debug.upvaluejoin(body, index, decoder.values[cell[1]], cell[2])
    else
      debug.setupvalue(body, index, decoder:value())
    end
  end
  for _, name in ipairs(header[3]) do
    rawset(globals, name, decoder:value())
  end
  return body
end

---@param bytes string
---@param sandbox? table
---@return function body
---@return table arguments
function pack.unpack(bytes, sandbox)
  sandbox = sandbox or setmetatable({}, { __index = _G })
  local call = codec.decode(bytes, function(decoder, header)
    return read_special(decoder, header, sandbox)
  end)
  return call.body, call.arguments
end

return pack
