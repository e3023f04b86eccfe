-- Reading a script, and running the user's code in this process.
local identity = require "distrun.process.identity"
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local read_only = require "distrun.util.read_only"
local seed = require "distrun.process.seed"
local settings = require "distrun.process.settings"

local backend = lazy "distrun.process.backend"
local codec = lazy "distrun.util.codec"
local device = lazy "distrun.process.device"
local failure = lazy "distrun.util.failure"
local signal = lazy "distrun.process.signal"

local script = {}

---@class distrun.Script
---@field name string its chunk name
---@field text string
---@field arguments string[] with the script's name at 0
---@field folder? string where its modules are
---@field preloads? table<string, string> globals that are set to modules before it runs

---The script that this process runs, or whose closures it runs.
---@class distrun.CurrentScript
---@field name? string its chunk name
---@field folder? string where `require` looks first
---@field text? string
---@field modules? table<string, {name: string, text: string}> those that came with it from another host
local current = {}
script.current = read_only(current)

---Makes a file that somebody else loads, such as a spec file, the current script.
---@param path string
function script.enter_file(path)
  current.name, current.folder = "@" .. path, (native.real_path(path) or ""):match "^(.*)/"
end

---Where `require` looks, so that another process can be made to find the same modules.
---@class distrun.SearchPaths
---@field folder? string
---@field modules? table<string, {name: string, text: string}>
---@field path string
---@field cpath string

---@return distrun.SearchPaths
function script.search_paths()
  return {
    folder = current.folder,
    modules = current.modules,
    path = package.path,
    cpath = package.cpath,
  }
end

---@param paths distrun.SearchPaths
function script.use_search_paths(paths)
  current.folder, current.modules = paths.folder, paths.modules
  package.path, package.cpath = paths.path, paths.cpath
end

---@param path string
---@param arguments string[]
---@return distrun.Script? script
---@return string? err
function script.read(path, arguments)
  local file, err = io.open(path, "rb")
  local text
  if file then
    text, err = file:read "*a"
    file:close()
    err = err and path .. ": " .. err
  end
  if not text then
    return nil, "cannot read the script " .. err
  elseif text:find "^\255\254" or text:find "^\254\255" then
    return nil, ("the script %s is saved as UTF-16; save it as UTF-8"):format(path)
  elseif text:find "^\127ELF" then
    return nil,
      ("%s is a program and not a Lua script; run it with: distrun exec %s"):format(path, path)
  elseif text:find "^\27" then
    return nil,
      ("the script %s starts with an escape character, as a pasted colour code or bytecode does"):format(
        path
      )
  end
  arguments[0] = path
  local folder = (native.real_path(path) or ""):match "^(.*)/"
  return { name = "@" .. path, text = text, arguments = arguments, folder = folder }
end

---@param source distrun.Script
---@return function? chunk
---@return string? syntax_error
function script.compile(source)
  return load(source.text, source.name, "t")
end

---@param folder string
---@param module string
---@return string? path
function script.find_module(folder, module)
  local stem = folder .. "/" .. module:gsub("%.", "/")
  return native.real_path(stem .. ".lua") and stem .. ".lua"
    or native.real_path(stem .. "/init.lua") and stem .. "/init.lua"
end

---This does not use package.path, since that cannot hold a folder with `;` or `?` in its name.
---@param folder string
---@param module string
---@return function|string
local function search_folder(folder, module)
  local path = script.find_module(folder, module)
  if not path then
    return ("\n\tno file '%s/%s.lua'"):format(folder, (module:gsub("%.", "/")))
  end
  local chunk, err = loadfile(path)
  return chunk or error(err, 0)
end

---@param module string
---@return function|string|nil
local function search_beside_script(module)
  if current.modules and current.modules[module] then
    local chunk, err = script.compile(current.modules[module] --[[@as distrun.Script]])
    return chunk or error(err, 0)
  end
  return current.folder and search_folder(current.folder, module)
end

---The archive of scripts/package carries busted and its dependencies. It is searched last, so that
---the user's own copies win.
---@param module string
---@return function|string|nil
local function search_archive(module)
  local top = (native.real_path "/proc/self/exe" or ""):match "^(.*)/bin/[^/]*$"
  if not top then
    return nil
  end
  local library = ("%s/lib/distrun/%s.so"):format(top, module:gsub("%.", "/"))
  if native.real_path(library) then
    return assert(package.loadlib(library, "luaopen_" .. module:gsub("%.", "_")))
  end
  return search_folder(top .. "/share/distrun/lua", module)
end

---Lets `require` look beside the script, and in the archive.
function script.add_searchers()
  if package.loaders[2] ~= search_beside_script then
    table.insert(package.loaders, 2, search_beside_script)
    table.insert(package.loaders, search_archive)
  end
end

---Readies this process for the user's code. Its rank must be known.
function script.prepare()
  script.add_searchers()
  seed.set(identity.rank)
end

---Gives this process the command line's options. A device or a backend that they name is checked
---now. Otherwise the process looks for devices only when it first needs one.
---@param options distrun.JobOptions
---@return string? err
function script.take_options(options)
  settings.set_options(options)
  for name, value in next, options.env or {} do
    native.set_variable(name, value)
  end
  signal.set_default("ignore", "USR1", "USR2")
  if not options.device and not options.backend then
    return nil
  end
  local kind, err = backend.choose_device(options)
  if kind then
    device.prefer(kind)
  end
  return err
end

---@param options distrun.JobOptions
---@return string? err
function script.prepare_singleton(options)
  signal.set_default("exit", "INT", "TERM", "HUP")
  return script.take_options(options)
end

---Turns any error into plain data.
---@param value any
---@return distrun.Failure
function script.describe_error(value)
  local captured = { kind = "error", ranks = { identity.rank }, message = failure.text(value) }
  if failure.is(value) then
    for key, field in next, value do
      captured[key] = field
    end
  elseif type(value) ~= "string" and codec.try_encode(value) then
    captured.value = value
  end
  captured.traceback = captured.traceback or failure.traceback(value)
  return captured
end

---@param body function
---@param ... any
---@return boolean ok
---@return any result the first one, or else the distrun.Failure
function script.protect(body, ...)
  local ok, result = xpcall(body, script.describe_error, ...)
  if not ok and type(result) ~= "table" then -- Without memory or stack, the handler does not run.
    result = { kind = "error", ranks = { identity.rank }, message = tostring(result) }
  end
  return ok, result
end

---Waits for the async work that the script has left, since its peers may need it. Work that no peer
---ever matches is only worth a warning.
function script.finish_work()
  local works = {}
  for work, issued in next, native.pending_work do
    works[issued] = work
  end
  for _, work in pairs(works) do
    local ok, err = pcall(work.wait, work)
    local is_unmatched = failure.is(err) and err.kind ~= "mismatch" and err.kind ~= "backend"
    if not ok and is_unmatched then
      local warning = "distrun: warning: %s: async work was never waited for: %s\n"
      io.stderr:write(warning:format(err.location, err.message))
    elseif not ok then
      error(err, 0)
    end
  end
  native.await_in_flight()
end

---@param source distrun.Script
function script.run(source)
  current.name, current.folder, current.text = source.name, source.folder, source.text
  rawset(_G, "arg", source.arguments)
  for name, module in next, source.preloads or {} do
    rawset(_G, name, require(module))
  end
  local chunk, err = script.compile(source)
  if not chunk then
    error(err, 0)
  end
  chunk(unpack(source.arguments))
end

return script
