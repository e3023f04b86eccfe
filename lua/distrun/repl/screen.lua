-- The console's input and output: prompts, history and whole lines.
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local signal = require "distrun.process.signal"

local files = lazy "distrun.util.file"

local HISTORY_LINES = 1000

---@class distrun.Screen
---@field is_terminal boolean
---@field private out file* for the console's own words
---@field private open_line? file* where a rank has left a line unfinished
local Screen = {}
Screen.__index = Screen

local has_loaded_history = false

---@return string?
local function history_path()
  local home, state = os.getenv "HOME", os.getenv "XDG_STATE_HOME"
  local folder = state and state ~= "" and state or home and home .. "/.local/state"
  return (os.getenv "DISTRUN_HISTORY" or folder and folder .. "/distrun/history" or ""):match ".+"
end

-- History is a convenience, so nothing that goes wrong with its file is an error.
local function load_history()
  local path, lines = history_path(), {}
  local file = path and io.open(path, "rb")
  for line in (file and file:read "*a" or ""):gmatch "[^\r\n]+" do
    lines[#lines + 1] = line
  end
  local first = math.max(#lines - HISTORY_LINES + 1, 1)
  for i = first, #lines do
    native.remember_line(lines[i])
  end
  if file and file:close() and first > HISTORY_LINES then
    files.write(assert(path), table.concat(lines, "\n", first) .. "\n")
  end
end

---Each line is added by itself, so that sessions side by side lose none.
---@param line string
local function remember(line)
  native.remember_line(line)
  local uv, path = require "luv", history_path()
  local descriptor = path
    and not files.make_folders_for(path)
    and uv.fs_open(path, "a", tonumber("600", 8))
  if descriptor then
    uv.fs_write(descriptor, line .. "\n")
    uv.fs_close(descriptor)
  end
end

---@param is_breakpoint boolean whose words must stay out of the job's redirected output
---@return distrun.Screen
function Screen.new(is_breakpoint)
  local is_terminal = native.is_terminal(0) and (native.is_terminal(1) or native.is_terminal(2))
  local out = is_breakpoint and not native.is_terminal(1) and io.stderr or io.stdout
  return setmetatable({ is_terminal = is_terminal, out = out }, Screen)
end

function Screen:end_line()
  if self.open_line then
    self.open_line:write "\n"
    self.open_line:flush()
    self.open_line = nil
  end
end

---@param stream integer 1 or 2
---@param text string a rank's output
function Screen:relay(stream, text)
  local file = stream == 1 and io.stdout or io.stderr
  file:write(text)
  file:flush()
  self.open_line = not text:find "\n$" and file or nil
end

---@param text string
function Screen:say(text)
  self:end_line()
  self.out:write(text)
  self.out:flush()
end

---@param text string
function Screen:complain(text)
  self:end_line()
  io.stderr:write(text)
end

---@param prompt string
---@param ranks distrun.ConsoleRanks
---@param complete fun(line: string): string what to insert
---@return string|false|nil line false after Ctrl-C, and nil at the end
---@return integer? signal that should end the process
function Screen:read(prompt, ranks, complete)
  if self.is_terminal and not has_loaded_history then
    has_loaded_history = true
    load_history()
  end
  local received
  local function receive(number)
    received = number
  end
  local function attend()
    ranks:attend()
    self:end_line()
    return not received
  end
  local restore = signal.intercept { INT = receive, TERM = receive, HUP = receive, QUIT = receive }
  local settings = {
    prompt = self.is_terminal and prompt or nil,
    link = ranks.link,
    attend = attend,
    complete = complete,
  }
  local ok, line = pcall(function()
    return attend() and native.read_line(settings)
  end)
  restore()
  if not ok then
    error(line, 0)
  elseif line and self.is_terminal and line:find "%S" then
    remember(line)
  end
  local is_ctrl_c = received == native.signals.INT and self.is_terminal
  return line and (line:gsub("\r$", ""):gsub("^\239\187\191", "")),
    not is_ctrl_c and received or nil
end

return Screen
