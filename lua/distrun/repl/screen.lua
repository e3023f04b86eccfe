-- The console's input and output. It reads lines, keeps their history, and makes sure that the console's
-- own text starts on a fresh line.
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local signal = require "distrun.process.signal"

local file = lazy "distrun.util.file"
local uv = lazy "luv"

local HISTORY_LINES = 1000

---@class distrun.Screen
---@field is_terminal boolean
---@field private out file* the stream for the console's own text
---@field private open_line? file* the stream on which a rank's output has ended in mid-line
local Screen = {}
Screen.__index = Screen

local has_loaded_history = false

---@return string? path nil if no history is kept, as with an empty DISTRUN_HISTORY
local function history_path()
  local chosen = os.getenv "DISTRUN_HISTORY"
  local state = os.getenv "XDG_STATE_HOME"
  local home = os.getenv "HOME"
  if chosen then
    return chosen:match ".+"
  elseif state and state ~= "" then
    return state .. "/distrun/history"
  elseif home then
    return home .. "/.local/state/distrun/history"
  end
  return nil
end

---Hands the latest lines of the history to the line editor. It also shortens a file that has grown to
---twice the limit. History is only a convenience, so trouble with its file is never an error.
local function load_history()
  local path = history_path()
  local input = path and io.open(path, "rb")
  if not path or not input then
    return
  end
  local text = input:read "*a" or ""
  input:close()
  local lines = {}
  for line in text:gmatch "[^\r\n]+" do
    lines[#lines + 1] = line
  end
  local first = math.max(#lines - HISTORY_LINES + 1, 1)
  for i = first, #lines do
    native.add_history(lines[i])
  end
  if #lines >= 2 * HISTORY_LINES then
    file.write(path, table.concat(lines, "\n", first) .. "\n")
  end
end

---Appends one line to the history at once, so that consoles that run side by side lose no lines.
---@param line string
local function add_to_history(line)
  native.add_history(line)
  local path = history_path()
  if not path then
    return
  end
  local err = file.make_folders_for(path)
  if err then
    return
  end
  local descriptor = uv.fs_open(path, "a", tonumber("600", 8))
  if descriptor then
    uv.fs_write(descriptor, line .. "\n")
    uv.fs_close(descriptor)
  end
end

---@param is_breakpoint boolean
---@return distrun.Screen
function Screen.new(is_breakpoint)
  local is_terminal = native.is_terminal(0) and (native.is_terminal(1) or native.is_terminal(2))
  local out = io.stdout
  if is_breakpoint and not native.is_terminal(1) then
    out = io.stderr -- a breakpoint's text must stay out of the job's redirected output
  end
  return setmetatable({ is_terminal = is_terminal, out = out }, Screen)
end

---Finishes a line that a rank has left unfinished.
function Screen:end_line()
  if self.open_line then
    self.open_line:write "\n"
    self.open_line:flush()
    self.open_line = nil
  end
end

---Shows a rank's output.
---@param stream integer 1 for standard output, or 2 for standard error
---@param text string
function Screen:relay(stream, text)
  local out = stream == 1 and io.stdout or io.stderr
  out:write(text)
  out:flush()
  if text:find "\n$" then
    self.open_line = nil
  else
    self.open_line = out
  end
end

---Shows the console's own text.
---@param text string
function Screen:write(text)
  self:end_line()
  self.out:write(text)
  self.out:flush()
end

---Shows an error or a warning.
---@param text string
function Screen:write_error(text)
  self:end_line()
  io.stderr:write(text)
end

---Reads one line. While it waits, the ranks' output and other events are still handled.
---@param prompt string
---@param ranks distrun.ConsoleRanks
---@param complete fun(line: string): string gives the text that Tab inserts
---@return string|false|nil line false after a signal such as Ctrl-C, and nil at the end of the input
---@return integer? signal a signal that should end the process
function Screen:read(prompt, ranks, complete)
  if self.is_terminal and not has_loaded_history then
    has_loaded_history = true
    load_history()
  end
  local received ---@type integer?
  local function receive(number)
    received = number
  end
  -- Handles the ranks' events, and returns whether to go on reading.
  local function poll()
    ranks:poll_events()
    self:end_line()
    return not received
  end
  local restore = signal.intercept { INT = receive, TERM = receive, HUP = receive, QUIT = receive }
  local settings = {
    prompt = self.is_terminal and prompt or nil,
    link = ranks.link,
    poll_events = poll,
    complete = complete,
  }
  local ok, line = pcall(function()
    return poll() and native.read_line(settings)
  end)
  restore()
  if not ok then
    error(line, 0)
  end
  if line then
    if self.is_terminal and line:find "%S" then
      add_to_history(line)
    end
    -- Piped input from Windows may have carriage returns and a byte order mark.
    line = line:gsub("\r$", ""):gsub("^\239\187\191", "")
  end
  if received == native.signals.INT and self.is_terminal then
    return line, nil -- at a terminal, Ctrl-C only discards the line
  end
  return line, received
end

return Screen
