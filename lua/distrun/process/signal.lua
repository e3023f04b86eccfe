-- Signal handlers: the script's own, and those of a job that is running on its behalf.
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local validate = require "distrun.util.validate"

local collective_ban = lazy "distrun.process.collective_ban"

local signal = {}

local CATCHABLE = { "TERM", "INT", "HUP", "QUIT", "USR1", "USR2", "ALRM", "XCPU", "WINCH", "CONT" }

local handlers = {} ---@type table<integer, fun(name: string)>
local defaults = {} ---@type table<integer, distrun.SignalAction>
local interceptors = {} ---@type table<integer, fun(number: integer)>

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

---@param number integer
local function apply(number)
  local action = interceptors[number] and "waits" or handlers[number] and "always"
  native.set_signal(number, action or defaults[number] or "default")
end

---@param action distrun.SignalAction
---@param ... string
function signal.set_default(action, ...)
  for _, name in ipairs { ... } do
    defaults[native.signals[name]] = action
    apply(native.signals[name])
  end
end

---Runs `handler` in place of the signal's default, between statements or during a wait. nil
---restores the default.
---@param name string like "TERM" or "SIGTERM"
---@param handler? fun(name: string)
function signal.on(name, handler)
  local bare = type(name) == "string" and name:upper():gsub("^SIG", "") or name
  validate.name("on_signal", "catchable signal", bare, CATCHABLE)
  if handler ~= nil then
    validate.type("on_signal", "the handler", handler, "function")
  end
  handlers[native.signals[bare]] = handler
  apply(native.signals[bare])
end

---Puts a handler of ours in the place of the script's for a while.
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

---Hands signals to a running job in place of the script.
---@param by_name table<string, fun(number: integer)>
---@return fun() restore
function signal.intercept(by_name)
  local before = {}
  for name, interceptor in next, by_name do
    local number = native.signals[name]
    before[name], interceptors[number] = interceptors[number], interceptor
    apply(number)
  end
  return function()
    for name in next, by_name do
      interceptors[native.signals[name]] = before[name]
      apply(native.signals[name])
    end
  end
end

---Runs the script's handler, if it has one.
---@param number integer
---@return boolean handled
function signal.deliver(number)
  local handler = handlers[number]
  if not handler then
    return false
  end
  collective_ban.push { label = "a signal handler" }
  local ok, problem = pcall(handler, signal.name(number))
  collective_ban.pop()
  if not ok then
    error(problem, 0)
  end
  return true
end

---Handles the signals that have arrived. The host calls it.
function signal.dispatch()
  for number in native.take_signal do
    if interceptors[number] then
      interceptors[number](number)
    elseif not signal.deliver(number) then -- its handler has just gone
      native.raise_signal(number)
    end
  end
end

return signal
