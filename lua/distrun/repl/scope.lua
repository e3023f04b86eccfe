-- Compiles the REPL's entries, so that their locals outlive them. An entry is the code that the user
-- types at one prompt. It sees the locals of earlier entries and of a breakpoint, and then the globals.
--
-- Each such local lives on in a cell: a function that has the local as its only upvalue. A later entry
-- has an upvalue of the same name, which is joined to the cell's. So after these three entries, `f()`
-- gives 2, as it would in a file:
--
--   local x = 1
--   function f() return x end
--   x = 2

---@class distrun.Scope
---@field cells table<string, function> the cell of each local, by name
---@field globals table
local Scope = {}
Scope.__index = Scope

-- The names of two helpers that compiled entries can call. The first stores a cell in the scope, and the
-- second returns its arguments.
local KEEP, PASS = "__keep", "__pass"
-- At most this many `return`s are tried in the search for an entry's final one.
local RETURNS_TRIED = 200

---@param globals table
---@return distrun.Scope
function Scope.new(globals)
  return setmetatable({ cells = {}, globals = globals }, Scope)
end

---Adds a local to the scope.
---@param name string
---@param value any
function Scope:declare(name, value)
  -- The cell must assign its upvalue. The JIT compiler takes one that is never assigned for a constant.
  self.cells[name] = function(new)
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

---Runs `body` with the locals and upvalues of a running function in scope. Their values are copied into
---cells, and those that `body` has changed are copied back. Every call uses the same cells, so a closure
---from an earlier entry still sees these variables.
---@param level integer the stack level of the running function, counted from the caller
---@param body fun(): any
---@return any
function Scope:borrow(level, body)
  local owner = debug.getinfo(level + 1, "f").func
  local variables = {}
  for index = 1, debug.getinfo(owner, "u").nups do
    local name, value = debug.getupvalue(owner, index)
    variables[name] = { upvalue = index, value = value }
  end
  for index = 1, math.huge do
    local name, value = debug.getlocal(level + 1, index)
    if not name then
      break
    end
    if not name:find "^%(" then -- Lua's own variables have names like "(for index)"
      variables[name] = { slot = index, value = value }
    end
  end
  for name, variable in next, variables do
    if not self.cells[name] then
      self:declare(name)
    end
    self.cells[name](variable.value)
  end
  local result = body()
  for name, variable in next, variables do
    local value = self:get(name)
    if not rawequal(value, variable.value) then
      if variable.slot then
        debug.setlocal(level + 1, variable.slot, value)
      else
        debug.setupvalue(owner, variable.upvalue, value)
      end
      jit.flush() -- compiled code may have taken the old value for a constant
    end
  end
  return result
end

---@param err? string a syntax error
---@return boolean
local function is_at_end_of_text(err)
  return tostring(err):find "'<eof>'$" ~= nil
end

---Checks that an entry compiles, either as an expression or as statements.
---@param text string
---@param name string the chunk name
---@return boolean ok
---@return string? err
---@return boolean? is_incomplete more lines could make the entry compile
function Scope.check(text, name)
  local expression, expression_err = load("return " .. text, name, "t")
  local statements, err = load(text, name, "t")
  if expression or statements then
    return true
  end
  return false, err, is_at_end_of_text(err) or is_at_end_of_text(expression_err)
end

---@param text string
---@return string[] words each word of the text that could name a variable, without repeats
local function find_names(text)
  local names, seen = {}, {}
  for word in text:gmatch "%f[%w_][%a_][%w_]*" do
    if not seen[word] and load("local " .. word .. " = 1") then -- a keyword does not compile
      names[#names + 1] = word
    end
    seen[word] = true
  end
  return names
end

---Adds calls to an entry's statements that make a cell for each word that could name a local. The calls
---go at the end, or before the final `return`. For example, `local x = 1` becomes:
---
---  local x = 1
---  __keep(function(__pass) x = __pass end)
---@param text string
---@return string
local function add_keep_calls(text)
  local calls = {}
  for i, name in ipairs(find_names(text)) do
    calls[i] = (" %s(function(%s) %s = %s end) "):format(KEEP, PASS, name, PASS)
  end
  if load(text .. "\n" .. KEEP .. "()") then
    return text .. "\n" .. table.concat(calls)
  end
  -- No statement may follow the text, so it ends in a `return`. The word may also occur in strings and
  -- inner functions. The right occurrence is the one that splits the text into two valid parts.
  local returns = {}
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

---Rewrites an entry as the body of a function, which returns the entry's values.
---@param text string
---@return string
local function to_function_body(text)
  if not load("return " .. text) then
    return add_keep_calls(text)
  end
  -- `return f()` would be a tail call, which drops the entry's own line from tracebacks.
  local wrapped = ("return %s(%s\n)"):format(PASS, text)
  if load(wrapped) then
    return wrapped
  end
  return "return " .. text
end

---@param text string an entry that `Scope.check` has accepted
---@param name string the chunk name
---@return function
function Scope:compile(text, name)
  -- The wrapper declares each local of the scope that the entry mentions, which makes it an upvalue of
  -- the entry. The first name is a dummy, because the declaration must not be empty.
  local declared = { "_" .. KEEP }
  for _, word in ipairs(find_names(text)) do
    if self.cells[word] then
      declared[#declared + 1] = word
    end
  end
  local wrapper = "local %s, %s = ... local %s return function(...) %s\nend"
  local source = wrapper:format(KEEP, PASS, table.concat(declared, ", "), to_function_body(text))
  local make_chunk, err = load(source, name, "t", self.globals)
  local function keep(cell)
    local variable = debug.getupvalue(cell, 1) -- a cell for a global's name has no upvalue
    if variable then
      self.cells[variable] = cell
    end
  end
  local chunk = assert(make_chunk, err)(keep, function(...)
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
