-- Runs busted in this process, and adapts it to distrun. Each scenario of a `with_comms` call becomes a
-- test of its own, a skip becomes busted's `pending`, and results point at the spec and not at distrun.
local attachments = require "distrun.test.attachments"
local exit_status = require "distrun.util.exit_status"
local ffi = require "ffi"
local lazy = require "distrun.util.lazy"
local lists = require "distrun.util.lists"
local scenario = require "distrun.test.scenario"
local script = require "distrun.rank.script"
local skip = require "distrun.process.skip"

local failure = lazy "distrun.util.failure"
local native = lazy "distrun.native"
local validate = lazy "distrun.util.validate"

local harness = {}

local OWN_SOURCE = "[distrun]" -- the start of the chunk name of each of distrun's modules

---busted's core object. It is nil unless busted runs in this process.
---@type table?
harness.busted = nil

---Subscribes to an event ahead of busted's own subscribers. If the action returns false, those
---subscribers do not get the event.
---@param channel string[]
---@param action function
function harness.on(channel, action)
  assert(harness.busted).subscribe(channel, function(...)
    return nil, action(...) ~= false
  end, { priority = 1 })
end

---Ends the running test with a result. Without busted, any result but success raises an error.
---@param status distrun.TestStatus
---@param message? string
function harness.end_test(status, message)
  local busted = harness.busted
  if busted and status == "pending" then
    busted.pending(message)
  elseif busted and status == "failure" then
    busted.fail(message, 0)
  elseif status ~= "success" then
    error(message, 0)
  end
end

---@param reason string
local function skip_test(reason)
  local busted = assert(harness.busted)
  if busted.context.get().descriptor ~= "it" then
    validate.fail("a skip belongs in the body of a test (%s)", reason)
  end
  local location = native.locate()
  if location == "" then
    local test = busted.context.get().trace
    location = test.short_src .. ":" .. test.currentline
  end
  busted.pending(("%s: %s"):format(location, reason))
end

---Handles busted's event for a new test. A `with_comms` test is replaced by one test for each scenario.
---@param name string
---@param test function
---@param ... any
---@return boolean keeps_test whether busted should register the test as it is
local function register_scenarios(name, test, ...)
  local parts = scenario.tests[test]
  if not parts then
    return true
  end
  for _, part in ipairs(parts) do
    local full_name = part.label == "" and name or name .. " " .. part.label
    assert(harness.busted).publish({ "register", "it" }, full_name, part.run, ...)
  end
  return false
end

---Makes a result point at the spec, and not at distrun's own code. It also gives a line number to a file
---that does not load, because busted's TAP handler needs one.
---@param element table
---@param trace? table
local function fix_trace(element, _, _, trace)
  if trace and (trace.short_src or OWN_SOURCE):find(OWN_SOURCE, 1, true) then
    local own = element.trace or { short_src = element.name or "distrun test", currentline = 0 }
    trace.short_src, trace.currentline = own.short_src, own.currentline
  end
  if trace and trace.traceback then
    trace.traceback =
      trace.traceback:gsub("\n\t%[distrun%][^\n]*", ""):gsub("stack traceback:%s*$", "")
  end
end

---@param busted table
local function install_hooks(busted)
  harness.busted = busted
  skip.in_busted = skip_test
  local original_typeof = ffi.typeof
  local is_set_up = false
  -- By the time that busted registers its first file, it has finished setting itself up.
  harness.on({ "register", "file" }, function()
    if not is_set_up then
      is_set_up = true
      -- This hook must run before busted's filters, so that they see each scenario's full name.
      harness.on({ "register", "it" }, register_scenarios)
      -- busted's own ffi.typeof caches by the first argument alone, and so mixes up types like "$*".
      ffi.typeof = original_typeof
    end
  end)
  harness.on({ "file", "start" }, function(file)
    script.enter_file(file.name)
  end)
  for _, channel in ipairs { { "error" }, { "error", "it" }, { "failure", "it" }, { "pending" } } do
    harness.on(channel, fix_trace)
  end
end

---@return string? err if busted is not installed
function harness.find_busted()
  local ok, err = pcall(require, "busted.runner")
  if ok then
    return nil
  end
  local advice = "distrun test needs busted; install lua-busted, or use distrun's archive: "
  return advice .. tostring(err):match "[^\n]*"
end

---After each spec file, busted unloads the modules that the file has loaded. distrun's modules hold the
---state of the process, and must never be loaded twice. So all of them are loaded before busted starts.
local function load_all_modules()
  require "luv"
  for _, name in ipairs(native.module_names()) do
    if name:find "^distrun" and not name:find "^distrun%.cli" then
      require(name)
    end
  end
end

---@param arguments string[] busted's command line
---@param prepare? fun(busted: table) called before busted reads its command line
---@return integer status
function harness.run(arguments, prepare)
  local missing = harness.find_busted() -- This may be another host.
  if missing then
    error(missing, 0)
  end
  load_all_modules()
  rawset(_G, "dist", package.loaded.distrun)
  rawset(_G, "arg", { [0] = "distrun test", "--ignore-lua", unpack(arguments) })
  local new_core = require "busted.core"
  local has_begun = false -- busted has accepted its command line
  package.loaded["busted.core"] = function()
    local busted = new_core()
    install_hooks(busted)
    for _, channel in ipairs { { "register", "file" }, { "error" } } do
      harness.on(channel, function()
        has_begun = true
      end)
    end
    if prepare then
      prepare(busted)
    end
    return busted
  end
  -- For a failed test or a wrong command line, busted raises nil, provided that its caller comes from
  -- a file. So the caller gets a file's name. That name is in busted's folder, which keeps the caller
  -- out of tracebacks.
  local call_runner =
    assert(load('require "busted.runner" { standalone = false }', "@/lua/busted/distrun test"))
  local ok, err = xpcall(call_runner, function(value)
    return value and failure.text(value)
  end)
  if err then
    io.stderr:write("distrun: ", err, "\n")
  end
  if ok then
    return 0
  end
  return has_begun and 1 or exit_status.USAGE
end

---@param arguments string[] busted's
---@return boolean
function harness.only_lists(arguments)
  return (lists.index_of(arguments, "--list") or lists.index_of(arguments, "-l")) ~= nil
end

---Runs the specs in this process, and each `with_comms` test on fresh ranks. It never returns.
---@param ... string busted's command line
function harness.main(...)
  local exit = os.exit
  if not harness.only_lists { ... } then -- The list itself is printed.
    attachments.install(harness.on)
  end
  local status = harness.run({ ... }, function()
    local has_tests = false
    -- An os.exit in a spec would end the suite as if all its tests had passed.
    rawset(os, "exit", function(...)
      if assert(harness.busted).context.get().descriptor ~= "suite" then
        error("os.exit was called in a spec", 2)
      end
      exit(...)
    end)
    assert(harness.busted).subscribe({ "register", "it" }, function()
      has_tests = true
      return nil, true
    end)
    harness.on({ "exit" }, function()
      if not has_tests then
        io.stderr:write "distrun: warning: there was no test to run\n"
      end
    end)
  end)
  io.stdout:flush()
  exit(status)
end

return harness
