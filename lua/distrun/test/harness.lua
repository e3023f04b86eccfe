-- Running busted in this process, with each combination of a matrix as a test of its own.
local lazy = require "distrun.util.lazy"
local scenario = require "distrun.test.scenario"
local script = require "distrun.rank.script"
local skip = require "distrun.process.skip"

local failure = lazy "distrun.util.failure"
local native = lazy "distrun.native"
local validate = lazy "distrun.util.validate"

local harness = {}

local OURS = "[distrun]"

---busted's core, while it runs.
---@type table?
harness.busted = nil

---Subscribes ahead of busted's own subscribers. An action that gives false keeps the event from them.
---@param channel string[]
---@param action function
function harness.on(channel, action)
  assert(harness.busted).subscribe(channel, function(...)
    return nil, action(...) ~= false
  end, { priority = 1 })
end

---Ends the running test.
---@param status distrun.TestStatus
---@param message? string
function harness.conclude(status, message)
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
  local test = busted.context.get().trace
  busted.pending(
    ("%s: %s"):format(
      location ~= "" and location or test.short_src .. ":" .. test.currentline,
      reason
    )
  )
end

---@param name string
---@param test function
---@param ... any
---@return boolean passes_on
local function expand(name, test, ...)
  local scenarios = scenario.defined[test]
  for _, each in ipairs(scenarios or {}) do
    local full_name = each.label == "" and name or name .. " " .. each.label
    assert(harness.busted).publish({ "register", "it" }, full_name, function()
      scenario.run(each)
    end, ...)
  end
  return not scenarios
end

---Points a result at the spec and not at us. The TAP handler also needs a line for a file that does
---not load.
---@param element table
---@param trace? table
local function mend_trace(element, _, _, trace)
  if trace and (trace.short_src or OURS):find(OURS, 1, true) then
    local own = element.trace or { short_src = element.name or "distrun test", currentline = 0 }
    trace.short_src, trace.currentline = own.short_src, own.currentline
  end
  if trace and trace.traceback then
    trace.traceback =
      trace.traceback:gsub("\n\t%[distrun%][^\n]*", ""):gsub("stack traceback:%s*$", "")
  end
end

---@param busted table
local function adopt(busted)
  harness.busted, skip.in_busted = busted, skip_test
  local ffi, has_files = require "ffi", false
  local typeof = ffi.typeof
  harness.on({ "register", "file" }, function() -- by now busted has set itself up
    if not has_files then
      has_files = true
      harness.on({ "register", "it" }, expand) -- ahead of the filters, which must see the full names
      ffi.typeof = typeof -- busted's caches by the first argument, and so mixes up "$*" types
    end
  end)
  harness.on({ "file", "start" }, function(file)
    script.enter_file(file.name)
  end)
  for _, channel in ipairs { { "error" }, { "error", "it" }, { "failure", "it" }, { "pending" } } do
    harness.on(channel, mend_trace)
  end
end

---@return string? problem
function harness.find_busted()
  local found, problem = pcall(require, "busted.runner")
  local advice = "distrun test needs busted; install lua-busted, or use distrun's archive: "
  return not found and advice .. tostring(problem):match "[^\n]*" or nil
end

---@param arguments string[] busted's
---@param prepare? fun(busted: table) called before busted reads them
---@return integer status
function harness.run(arguments, prepare)
  -- busted unloads what each spec file has loaded, but these modules hold the process's state.
  for name in pairs(package.preload) do
    if name:find "^distrun" and not name:find "^distrun%.cli" or name == "luv" then
      require(name)
    end
  end
  rawset(_G, "dist", require "distrun")
  rawset(_G, "arg", { [0] = "distrun test", "--ignore-lua", unpack(arguments) })
  local new_core, has_begun = require "busted.core", false
  package.loaded["busted.core"] = function()
    local busted = new_core()
    adopt(busted)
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
  -- busted raises nil for a failed test or wrong usage, if its caller comes from a file. Under this
  -- name it passes for a part of busted, which tracebacks leave out.
  local call_runner =
    assert(load('require "busted.runner" { standalone = false }', "@/lua/busted/distrun test"))
  local ok, problem = xpcall(call_runner, function(value)
    return value and failure.text(value)
  end)
  if problem then
    io.stderr:write("distrun: ", problem, "\n")
  end
  return ok and 0 or has_begun and 1 or 2
end

---Runs the specs here, and each `with_comms` test on fresh ranks.
---@param ... string busted's arguments
function harness.main(...)
  local exit = os.exit
  local status = harness.run({ ... }, function()
    local has_tests = false
    rawset(os, "exit", function(...) -- it would end the suite as if all had passed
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
      io.stderr:write(has_tests and "" or "distrun: warning: there was no test to run\n")
    end)
  end)
  io.stdout:flush()
  exit(status)
end

return harness
