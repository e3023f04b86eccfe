-- Recognising Python scripts, and the commands that run them.
local lazy = require "distrun.util.lazy"

local uv = lazy "luv"

local python = {}

---Whether a file is Python, by its name or else by its #! line, or is a folder that Python can run.
---@param path string
---@return boolean
function python.is_script(path)
  if path:find "%.py[cz]?$" or path:find "%.lua$" then
    return not path:find "%.lua$"
  end
  -- Reading from a pipe would take the start of a Lua script away.
  local kind = (uv.fs_stat(path) or {}).type
  if kind == "directory" then
    return uv.fs_stat(path .. "/__main__.py") ~= nil
  end
  local file = kind == "file" and io.open(path, "rb")
  local start = file and file:read(256)
  if file then
    file:close()
  end
  return (start or ""):find "^#![^\n]*python" ~= nil
end

---@param words string[]
---@param ... string what comes between the interpreter and those words
---@return string[]
local function make_command(words, ...)
  local command = { os.getenv "PYTHON_EXEC" or "python3", "-u", ... }
  return table.move(words, 1, #words, #command + 1, command)
end

---@param words string[] a script and its arguments
---@return string[]? command
---@return string? err
function python.script_command(words)
  local file, err = io.open(words[1])
  if not file then
    return nil, "cannot read the script " .. err
  end
  file:close()
  return make_command(words)
end

---@param words string[] a module and its arguments
---@return string[]
function python.module_command(words)
  return make_command(words, "-m")
end

return python
