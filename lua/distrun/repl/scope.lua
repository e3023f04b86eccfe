-- The variables that entries see: the locals of earlier entries and of a breakpoint, over the globals.

---@class distrun.Scope
---@field environment table
---@field declared table<string, true>
---@field private values table<string, any>
---@field globals table
local Scope = {}
Scope.__index = Scope

local KEEP, PASS = "__keep_locals", "__pass_values"

---@param globals table
---@return distrun.Scope
function Scope.new(globals)
  local declared, values = {}, {}
  local self = setmetatable({ declared = declared, values = values, globals = globals }, Scope)
  self.environment = setmetatable({
    [KEEP] = function()
      self:read_locals(3)
    end,
    [PASS] = function(...)
      return ...
    end,
  }, {
    __index = function(_, name)
      return (declared[name] and values or globals)[name]
    end,
    __newindex = function(_, name, value)
      (declared[name] and values or globals)[name] = value
    end,
  })
  return self
end

---@param name string
---@param value any
function Scope:declare(name, value)
  self.declared[name], self.values[name] = true, value
end

---@param level integer counted from this function
---@return table<string, integer> slots the index of each; the innermost, where names repeat
function Scope:read_locals(level)
  local slots = {}
  for index = 1, math.huge do
    local name, value = debug.getlocal(level, index)
    if not name then
      break
    elseif not name:find "^%(" then
      slots[name] = index
      self:declare(name, value)
    end
  end
  return slots
end

---Runs `body` with the locals and upvalues of a running function in scope, and writes back those
---that it has changed.
---@param level integer that function's, counted from the caller
---@param body fun(): any
---@return any
function Scope:borrow(level, body)
  local owner, upvalues, before = debug.getinfo(level + 1, "f").func, {}, {}
  for index = 1, debug.getinfo(owner, "u").nups do
    local name, value = debug.getupvalue(owner, index)
    upvalues[name] = index
    self:declare(name, value)
  end
  local slots = self:read_locals(level + 2)
  for name in next, self.declared do
    before[name] = self.values[name]
  end
  local result = body()
  for name in next, self.declared do
    if not rawequal(self.values[name], before[name]) and (slots[name] or upvalues[name]) then
      local _ = slots[name] and debug.setlocal(level + 1, slots[name], self.values[name])
        or debug.setupvalue(owner, upvalues[name], self.values[name])
      jit.flush() -- compiled code takes an upvalue that is never assigned for a constant
    end
  end
  return result
end

---An entry is an expression if it can be, and else statements whose locals stay.
---@param text string
---@param name string
---@param environment? table
---@return function? chunk
---@return string? problem
---@return boolean? is_incomplete
function Scope.compile(text, name, environment)
  local expression, unfinished = load("return " .. text, name, "t", environment)
  if expression then -- as a tail call it would be missing from tracebacks
    return load(("return %s(%s\n)"):format(PASS, text), name, "t", environment) or expression
  end
  local statements, problem = load(text, name, "t", environment)
  if statements then -- one that ends with a return can have nothing after it
    return load(text .. "\n" .. KEEP .. "()", name, "t", environment) or statements
  end
  local END = "'<eof>'$"
  return nil, problem, (tostring(problem):find(END) or tostring(unfinished):find(END)) ~= nil
end

return Scope
