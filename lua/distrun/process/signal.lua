-- Decides what a signal does in this process. The first of these that exists applies:
--   1. an interceptor, which distrun sets for a while, for example to pass Ctrl-C on to a spawned job;
--   2. the script's handler, from `dist.on_signal`;
--   3. the default action from `signal.set_default`, or else the system's default.
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local validate = require "distrun.util.validate"

local collective_ban = lazy "distrun.process.collective_ban"

local signal = {}

local CATCHABLE = { "TERM", "INT", "HUP", "QUIT", "USR1", "USR2", "ALRM", "XCPU", "WINCH", "CONT" }

-- Each of these is indexed by the signal's number.
local handlers = {} ---@type table<integer, fun(name: string)>
local defaults = {} ---@type table<integer, distrun.SignalAction>
local interceptors = {} ---@type table<integer, fun(number: integer)>
local is_urgent = {} ---@type table<integer, boolean> its interceptor also runs between statements
local running_handlers = 0

---Whether the caller is inside a handler of the script.
---@return boolean
function signal.is_handling()
  return running_handlers > 0
end

---@param number integer
---@return string like "TERM"
function signal.name(number)
  for name, each in next, native.signals do
    if each == number then
      return name
    end
  end
  return tostring(number)
end

---Tells the C host what to do when the signal arrives. An interceptor runs only during a wait, but
---the script's handler also runs between statements.
---@param number integer
local function apply(number)
  if interceptors[number] then
    native.set_signal(number, is_urgent[number] and "always" or "waits")
  elseif handlers[number] then
    native.set_signal(number, "always")
  else
    native.set_signal(number, defaults[number] or "default")
  end
end

---Sets what signals do while they have no handler.
---@param action distrun.SignalAction
---@param ... string names like "INT"
function signal.set_default(action, ...)
  for _, name in ipairs { ... } do
    defaults[native.signals[name]] = action
    apply(native.signals[name])
  end
end

---Runs `handler` in place of the signal's default, between statements or during a wait. A nil
---handler restores the default.
---@param name string like "TERM" or "SIGTERM"
---@param handler? fun(name: string)
function signal.on(name, handler)
  if type(name) == "string" then
    name = name:upper():gsub("^SIG", "")
  end
  validate.name("on_signal", "catchable signal", name, CATCHABLE)
  if handler ~= nil then
    validate.type("on_signal", "the handler", handler, "function")
  end
  handlers[native.signals[name]] = handler
  apply(native.signals[name])
end

---Whether the script's code may run during a wait, because it has a handler for some signal.
---@return boolean
function signal.has_handlers()
  return next(handlers) ~= nil
end

---@param number integer
---@return boolean
function signal.has_handler(number)
  return handlers[number] ~= nil
end

---Replaces the script's handler by one of distrun's, until `restore` is called.
---@param name string
---@param handler fun(name: string)
---@return fun() restore
function signal.replace(name, handler)
  local before = handlers[native.signals[name]]
  signal.on(name, handler)
  return function()
    signal.on(name, before)
  end
end

---Sends signals to these interceptors, and not to the script's handlers, until `restore` is called.
---@param by_name table<string, fun(number: integer)>
---@param between_statements? boolean they run then too, and not only during waits
---@return fun() restore
function signal.intercept(by_name, between_statements)
  local before = {}
  for name, interceptor in next, by_name do
    local number = native.signals[name]
    before[name] = interceptors[number]
    interceptors[number], is_urgent[number] = interceptor, between_statements == true
    apply(number)
  end
  return function()
    for name in next, by_name do
      interceptors[native.signals[name]], is_urgent[native.signals[name]] = before[name], false
      apply(native.signals[name])
    end
  end
end

---Runs the script's handler for the signal, if there is one.
---@param number integer
---@return boolean handled
function signal.deliver(number)
  local handler = handlers[number]
  if not handler then
    return false
  end
  collective_ban.push { label = "a signal handler" }
  running_handlers = running_handlers + 1
  local ok, err = pcall(handler, signal.name(number))
  running_handlers = running_handlers - 1
  collective_ban.pop()
  if not ok then
    error(err, 0)
  end
  return true
end

---Handles the signals that have arrived. bind/interrupt.c calls this function.
function signal.dispatch()
  for number in native.take_signal do
    if interceptors[number] then
      interceptors[number](number)
    elseif not signal.deliver(number) then -- the handler was removed after the signal arrived
      native.raise_signal(number)
    end
  end
end

return signal
