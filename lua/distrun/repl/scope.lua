-- The variables that entries see: the locals of earlier entries and of a breakpoint, over the globals.
-- A local lives on as an upvalue, which later entries are joined to, so closures keep sharing it.

---@class distrun.Scope
---@field cells table<string, function> for each local, a function that has it as its one upvalue
---@field globals table
local Scope = {}
Scope.__index = Scope

local KEEP, PASS = "__keep", "__pass"
local RETURNS_TRIED = 200

---@param globals table
---@return distrun.Scope
function Scope.new(globals)
  return setmetatable({ cells = {}, globals = globals }, Scope)
end

---@param name string
---@param value any
function Scope:declare(name, value)
  self.cells[name] = function(new) -- compiled code would take one that is never assigned for a constant
    value = new
    return value
  end
end

---@param name string
---@return any
function Scope:get(name)
  if self.cells[name] then
    return (select(2, debug.getupvalue(self.cells[name], 1)))
  end
  return self.globals[name]
end

---Runs `body` with the locals and upvalues of a running function in scope, and writes back those
---that it has changed. They stay the same variables from one borrowing to the next.
---@param level integer that function's, counted from the caller
---@param body fun(): any
---@return any
function Scope:borrow(level, body)
  local owner, variables = debug.getinfo(level + 1, "f").func, {}
  for index = 1, debug.getinfo(owner, "u").nups do
    local name, value = debug.getupvalue(owner, index)
    variables[name] = { upvalue = index, value = value }
  end
  for index = 1, math.huge do
    local name, value = debug.getlocal(level + 1, index)
    if not name then
      break
    end
    variables[name] = not name:find "^%(" and { slot = index, value = value } or nil
  end
  for name, variable in next, variables do
    if not self.cells[name] then
      self:declare(name)
    end
    self.cells[name](variable.value)
  end
  local result = body()
  for name, variable in next, variables do
    if not rawequal(self:get(name), variable.value) then
      local _ = variable.slot and debug.setlocal(level + 1, variable.slot, self:get(name))
        or debug.setupvalue(owner, variable.upvalue, self:get(name))
      jit.flush() -- for such constants
    end
  end
  return result
end

---Whether an entry compiles, as an expression or else as statements.
---@param text string
---@param name string
---@return boolean ok
---@return string? problem
---@return boolean? is_incomplete
function Scope.check(text, name)
  local expression, unfinished = load("return " .. text, name, "t")
  local statements, problem = load(text, name, "t")
  if expression or statements then
    return true
  end
  local END = "'<eof>'$"
  return false, problem, (tostring(problem):find(END) or tostring(unfinished):find(END)) ~= nil
end

---@param text string
---@return string[] words each that could be a variable's name, once
local function find_names(text)
  local names, seen = {}, {}
  for word in text:gmatch "%f[%w_][%a_][%w_]*" do
    names[#names + 1] = not seen[word] and load("local " .. word .. " = 1") and word or nil
    seen[word] = true
  end
  return names
end

---Statements, with calls that hand over their locals: at their end, or before their last `return`.
---@param text string
---@return string
local function add_keeping(text)
  local calls, returns = {}, {}
  for i, name in ipairs(find_names(text)) do
    calls[i] = (" %s(function(%s) %s = %s end) "):format(KEEP, PASS, name, PASS)
  end
  if load(text .. "\n" .. KEEP .. "()") then
    return text .. "\n" .. table.concat(calls)
  end
  for position in text:gmatch "()%f[%w_]return%f[^%w_]" do
    table.insert(returns, 1, position)
  end
  for i = 1, math.min(#returns, RETURNS_TRIED) do
    local before, rest = text:sub(1, returns[i] - 1), text:sub(returns[i])
    if load(before .. "\n" .. KEEP .. "()") and load(rest) then
      return before .. table.concat(calls) .. rest
    end
  end
  return text
end

---@param text string an entry that compiles
---@param name string
---@return function
function Scope:compile(text, name)
  local known = { "_" .. KEEP }
  for _, word in ipairs(find_names(text)) do
    known[#known + 1] = self.cells[word] and word or nil
  end
  local passed = ("return %s(%s\n)"):format(PASS, text) -- as a tail call it would miss from tracebacks
  local body = load("return " .. text) and (load(passed) and passed or "return " .. text)
    or add_keeping(text)
  local wrapper = "local %s, %s = ... local %s return function(...) %s\nend"
  local maker, problem =
    load(wrapper:format(KEEP, PASS, table.concat(known, ", "), body), name, "t", self.globals)
  local function keep(cell)
    local variable = debug.getupvalue(cell, 1) -- it has none if the name is a global's
    if variable then
      self.cells[variable] = cell
    end
  end
  local chunk = assert(maker, problem)(keep, function(...)
    return ...
  end)
  for index = 1, debug.getinfo(chunk, "u").nups do
    local cell = self.cells[debug.getupvalue(chunk, index)]
    if cell then
      debug.upvaluejoin(chunk, index, cell, 1)
    end
  end
  return chunk
end

return Scope
