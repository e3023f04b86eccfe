-- Driving the real binary. Every run has a deadline, and fails if it leaves a process behind.
local assert = require "luassert"
local dist = require "distrun"
local uv = require "luv"

local helper = {}

helper.binary = uv.exepath()
helper.build = helper.binary:match "^(.*)/"
helper.root = uv.cwd()

local DEADLINE = tonumber(os.getenv "DISTRUN_TEST_DEADLINE") or 120
local SIGKILL_MASK = 0x100
local runs = 0

function helper.read(path)
  local file = io.open(path, "rb")
  local text = file and file:read "*a"
  return file and file:close() and text
end

function helper.write(path, text)
  local file = assert(io.open(path, "wb"))
  assert(file:write(text))
  assert(file:close())
  return path
end

-- Calls `body` with a fresh folder, which is removed afterwards.
function helper.in_folder(body)
  local folder = assert(uv.fs_mkdtemp((os.getenv "TMPDIR" or "/tmp") .. "/distrun-test-XXXXXX"))
  local ok, problem = pcall(body, folder)
  dist.run { "rm", "-rf", folder }
  if not ok then
    error(problem, 0)
  end
end

-- Runs the event loop until `condition` holds. It is also tried every few milliseconds, for
-- conditions that no event announces.
function helper.wait_until(condition, what, seconds)
  local deadline, timer = dist.now() + (seconds or DEADLINE), uv.new_timer()
  timer:start(5, 5, function() end)
  while not condition() and dist.now() < deadline do
    uv.run "once"
  end
  timer:close()
  uv.run "nowait"
  return condition() or error("gave up waiting for " .. what, 2)
end

local Process = {}
Process.__index = Process

-- A process that was sent SIGKILL stays in /proc until it gets a CPU, and only its parent can wait for
-- that. It runs none of its own code again, so it does not count as living.
local function is_being_killed(pid)
  local signals = (helper.read("/proc/" .. pid .. "/status") or ""):match "ShdPnd:%s*%x-(%x%x%x)\n"
  return signals ~= nil and bit.band(tonumber(signals, 16), SIGKILL_MASK) ~= 0
end

-- The living processes that descend from this run, known by a variable that they inherit.
function Process:descendants()
  local found, entries = {}, uv.fs_scandir "/proc"
  for name in uv.fs_scandir_next, entries do
    local is_living = name:find "^%d+$" and not is_being_killed(name)
    local variables = is_living and helper.read("/proc/" .. name .. "/environ")
    found[#found + 1] = variables and variables:find(self.mark .. "\0", 1, true) and tonumber(name)
      or nil
  end
  return found
end

function Process:wait_for(condition, what, seconds)
  if not pcall(helper.wait_until, condition, what, seconds) then
    local commands = {}
    for i, pid in ipairs(self:descendants()) do
      commands[i] = (helper.read("/proc/" .. pid .. "/cmdline") or ""):gsub("%z", " "):sub(1, 200)
      uv.kill(pid, "sigkill")
    end
    local text = "gave up waiting for %s\nprocesses: %s\nstdout: %s\nstderr: %s"
    error(text:format(what, table.concat(commands, "; "), self.stdout, self.stderr), 3)
  end
end

-- Waits until standard output, or the named stream, has `count` matches of `pattern`.
function Process:expect(pattern, count, stream)
  self:wait_for(function()
    return helper.count(self[stream or "stdout"], pattern) >= (count or 1)
  end, pattern)
  return self
end

function Process:signal(name)
  assert(uv.kill(self.pid, name))
  return self
end

-- Descendants get `patience` seconds to follow, where distrun was killed or is not their parent.
function Process:finish(patience)
  self:wait_for(function()
    return self.code
  end, "the exit")
  self:wait_for(function()
    return #self:descendants() == 0
  end, "the processes that were left behind", patience or 0)
  self:wait_for(function()
    return self.open_pipes == 0
  end, "the end of the output")
  return self
end

-- Options: program (distrun), env, cwd, input.
function helper.start(arguments, options)
  options = options or {}
  runs = runs + 1
  local self = setmetatable({ stdout = "", stderr = "", open_pipes = 2 }, Process)
  self.mark = ("DISTRUN_TEST_RUN=%d.%d"):format(uv.os_getpid(), runs)
  local variables = { self.mark }
  for name, value in pairs(uv.os_environ()) do
    variables[#variables + 1] = (options.env or {})[name] == nil and name .. "=" .. value or nil
  end
  for name, value in pairs(options.env or {}) do
    variables[#variables + 1] = value and name .. "=" .. value or nil
  end
  local pipes, handle = { uv.new_pipe(), uv.new_pipe(), uv.new_pipe() }, nil
  local spec = { args = arguments, env = variables, cwd = options.cwd, stdio = pipes }
  handle, self.pid = uv.spawn(options.program or helper.binary, spec, function(code, signal)
    self.code, self.ended = signal > 0 and 128 + signal or code, dist.now()
    handle:close()
  end)
  assert(handle, self.pid)
  pipes[1]:write(options.input or "", function()
    pipes[1]:close()
  end)
  for index, name in pairs { [2] = "stdout", [3] = "stderr" } do
    pipes[index]:read_start(function(_, data)
      self[name] = self[name] .. (data or "")
      if not data then
        self.open_pipes = self.open_pipes - 1
        pipes[index]:close()
      end
    end)
  end
  return self
end

-- Options: those of helper.start, and the patience of finish.
function helper.run(arguments, options)
  return helper.start(arguments, options):finish(options and options.patience)
end

-- Starts `code` on `count` ranks, or alone for nil. Further arguments are options of distrun.
function helper.start_code(count, code, ...)
  local arguments = count and { "-n", tostring(count), ... } or { ... }
  table.insert(arguments, "-e")
  table.insert(arguments, code)
  return helper.start(arguments)
end

function helper.run_code(...)
  return helper.start_code(...):finish()
end

-- Runs `text` as the file job.lua, with these options. The run also gets what it wrote to report.json.
function helper.run_script(text, options, env)
  local run
  helper.in_folder(function(folder)
    helper.write(folder .. "/job.lua", 'local dist = require "distrun" ' .. text)
    local arguments = { unpack(options) }
    arguments[#arguments + 1] = "job.lua"
    run = helper.run(arguments, { cwd = folder, env = env })
    local report = helper.read(folder .. "/report.json")
    run.report = report and dist.json.decode(report)
  end)
  return run
end

-- Runs a shell command in which $0 is distrun.
function helper.shell(command, options)
  return helper.run(
    { "-c", command, helper.binary },
    setmetatable({ program = "bash" }, { __index = options })
  )
end

-- Skips the test unless unshare can make a user namespace and those of `flags`, by default one for
-- mounts, and the shell command `prepare` then succeeds in them.
function helper.need_namespaces(flags, prepare)
  local command = ('unshare --map-root-user %s sh -c "$PREPARE"'):format(flags or "--mount")
  if helper.shell(command, { env = { PREPARE = prepare or "true" } }).code ~= 0 then
    require("distrun.test").skip "namespaces cannot be made here"
  end
end

-- Runs a function on fresh ranks, and gives their results.
function helper.on_ranks(count, body, options)
  options = options or {}
  options.nprocs, options.timeout = count, options.timeout or DEADLINE
  options.env = options.env or {} -- so that a single rank is a process too
  return dist.spawn(body, options)
end

-- Declares a test whose body runs on `count` fresh ranks, or on each count of a list.
function helper.it_on(count, name, body, options)
  options = options or {}
  options.world_size, options.timeout = count, DEADLINE
  return require("busted").it(name, require("distrun.test").with_comms(options, body))
end

-- The value of a literal like 1LL, which StyLua cannot parse.
function helper.integer(literal)
  return loadstring("return " .. literal)()
end

function helper.words(text)
  local list = {}
  for word in text:gmatch "%S+" do
    list[#list + 1] = word
  end
  return list
end

-- One list of the items of several.
function helper.join(...)
  local all = {}
  for _, list in ipairs { ... } do
    for _, item in ipairs(list) do
      all[#all + 1] = tostring(item)
    end
  end
  return all
end

function helper.count(text, pattern)
  return select(2, text:gsub(pattern, ""))
end

function helper.sorted_lines(text)
  local lines = {}
  for line in text:gmatch "[^\n]+" do
    lines[#lines + 1] = line
  end
  table.sort(lines)
  return lines
end

-- Asserts a run's status, and that its standard error has each of these texts.
function helper.expect(run, code, ...)
  assert.equal(code, run.code, run.stderr)
  for _, text in ipairs { ... } do
    assert.matches(text, run.stderr, 1, true)
  end
  return run
end

return helper
