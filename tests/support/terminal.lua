-- Driving the binary on a real pseudo-terminal, with tmux to say what its screen shows.
local dist = require "distrun"
local helper = require "support.helper"

local Terminal = {}
Terminal.__index = Terminal

function Terminal:tmux(...)
  return dist.run { "tmux", "-u", "-S", self.folder .. "/socket", ... }
end

-- Without trailing space, and with the lines that the terminal has wrapped joined.
function Terminal:screen()
  return (self:tmux("capture-pane", "-pJS-").stdout:gsub(" +\n", "\n"):gsub("%s+$", ""))
end

-- Waits until the screen ends with this text; or with `pattern`, until it matches.
function Terminal:shows(text, pattern)
  local function is_shown()
    return pattern and self:screen():find(text) or self:screen():sub(-#text) == text
  end
  if not pcall(helper.wait_until, is_shown, text, 30) then
    error(("the screen never showed:\n%s\n--- but:\n%s"):format(text, self:screen()), 2)
  end
  return self
end

function Terminal:type(text)
  self:tmux("send-keys", "-l", "--", text)
  return self
end

-- Keys as tmux names them.
function Terminal:press(...)
  self:tmux("send-keys", ...)
  return self
end

function Terminal:enter(text)
  return self:type(text .. "\r")
end

function Terminal:paste(text)
  self:tmux("set-buffer", text)
  self:tmux "paste-buffer"
  return self
end

function Terminal:pid()
  return tonumber(helper.read(self.folder .. "/pid"))
end

-- Waits for the end, and for the terminal to have the modes with which it began.
function Terminal:ends_with(status)
  return self:shows(("status %d, modes restored"):format(status))
end

local SHELL = [[
  trap : INT
  set -m
  modes=$(stty -g)
  tell() { [ "$(stty -g)" = "$modes" ] && echo "status $1, modes restored" || echo "modes changed"; }
  bash -c 'echo $$ >pid; exec "$@"' - "$@"
  status=$?
  [ $status -eq 147 ] && tell stopped && read -r && { fg >/dev/null; status=$?; }
  tell $status
  read -r]]

-- Calls `body` with a terminal of 70 columns on which distrun runs. Options: env, files.
return function(arguments, body, options)
  options = options or {}
  helper.in_folder(function(folder)
    local self, env = setmetatable({ folder = folder }, Terminal), options.env or {}
    for name, text in pairs(options.files or {}) do
      helper.write(folder .. "/" .. name, text)
    end
    env.DISTRUN_HISTORY, env.TMUX, env.HOME =
      env.DISTRUN_HISTORY or folder .. "/history", false, folder
    local server = helper.start(
      { "-u", "-D", "-f/dev/null", "-S", folder .. "/socket" },
      { program = "tmux", env = env }
    )
    server:wait_for(function()
      return self:tmux(
        "-N",
        "new-session",
        "-d",
        "-x70",
        "-y40",
        "-c",
        folder,
        "bash",
        "-c",
        SHELL,
        "-",
        helper.binary,
        unpack(arguments)
      ).code == 0
    end, "tmux")
    local ok, problem = pcall(body, self)
    self:tmux "kill-server"
    server:finish(15)
    assert(ok, problem)
  end)
end
