-- Lets distrun know when a coroutine is suspended and resumed, since Lua has no hook for that. Our
-- function takes the place of `coroutine.yield` before any script can keep a reference to the original.
local yield_hook = {}

---@class distrun.YieldHook
---@field on_suspend fun()
---@field on_resume fun()

local real_yield = coroutine.yield

---@type table<thread, distrun.YieldHook>
local hooks = setmetatable({}, { __mode = "k" })

---@param hook distrun.YieldHook
---@param ok boolean false if the coroutine could not yield, as inside a C function
---@param ... any
---@return any ...
local function resume(hook, ok, ...)
  hook.on_resume()
  if not ok then
    error((...), 0)
  end
  return ...
end

---@param ... any
---@return any ...
function yield_hook.yield(...)
  local hook = hooks[coroutine.running() or false]
  if not hook then
    return real_yield(...)
  end
  hook.on_suspend()
  return resume(hook, pcall(real_yield, ...))
end

---Calls `body`, which must raise no error, with a hook around each yield of the running coroutine.
---Hooks nest: the innermost one is suspended first, and resumed last.
---@param hook distrun.YieldHook
---@param body function
---@param ... any
---@return any result the first one
function yield_hook.call(hook, body, ...)
  local thread = coroutine.running()
  if not thread then
    return (body(...))
  end
  local outer = hooks[thread]
  hooks[thread] = hook
  if outer then
    hooks[thread] = {
      on_suspend = function()
        hook.on_suspend()
        outer.on_suspend()
      end,
      on_resume = function()
        outer.on_resume()
        hook.on_resume()
      end,
    }
  end
  local result = body(...)
  hooks[thread] = outer
  return result
end

return yield_hook
