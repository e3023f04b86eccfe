-- Starting an agent on other hosts: over ssh, or through srun. It gets its invitation on standard
-- input, so that no secret and nothing of the user's passes through a shell.
local deadlines = require "distrun.net.deadline"
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local secure_link = require "distrun.net.secure_link"

local uv = lazy "luv"

local starter = {}

---@class distrun.Starter
---@field program string
---@field input distrun.Link
---@field pid? integer until it has been waited for
---@field status? integer

-- Settings of the libraries, which must be the same on all nodes.
local FORWARDED = { "^NCCL_", "^GLOO_", "^TORCH_NCCL_", "^HCCL_", "^CCL_", "^PYTHON_EXEC$" }

---@param word string
---@return string
local function quote(word)
  return "'" .. word:gsub("'", [['\'']]) .. "'"
end

---By default the binary is where ours is, or else on the PATH.
---@param options distrun.JobOptions
---@return string[]
local function agent_command(options)
  local flag = "--agent=" .. native.version
  if options.remote_distrun then
    return { options.remote_distrun, flag }
  end
  local choose = 'test -x "$0" && exec "$0" "$1"; exec distrun "$1"'
  return { "sh", "-c", choose, native.real_path "/proc/self/exe" or "distrun", flag }
end

---@param program string
---@param arguments string[]
---@param brief table
---@return distrun.Starter
local function start(program, arguments, brief)
  local input, pid = native.start_process(arguments, {}, native.signals.KILL)
  if not input then
    deadlines.fail("error", "cannot run %s: %s", program, pid)
  end
  brief.folder, brief.variables = uv.cwd(), {}
  for name, value in next, uv.os_environ() do
    for _, pattern in ipairs(FORWARDED) do
      brief.variables[name] = name:find(pattern) and value or brief.variables[name]
    end
  end
  secure_link.send(assert(input), brief)
  return { program = program, input = input, pid = pid }
end

---@param name string
---@param options distrun.JobOptions
---@param invitation distrun.Invitation
---@return distrun.Starter
function starter.ssh(name, options, invitation)
  local words = agent_command(options)
  for i, word in ipairs(words) do
    words[i] = word:find "^~?[%w_./=-]+$" and word or quote(word)
  end
  local command = ('exec %s "$@"'):format(options.ssh or "ssh")
  local arguments = { "sh", "-c", command, "distrun", name, table.concat(words, " ") }
  return start(
    options.ssh or "ssh",
    arguments,
    { invitation = invitation, name = name, iface = options.iface }
  )
end

---@param names string[]
---@param options distrun.JobOptions
---@param invitation distrun.Invitation
---@return distrun.Starter
function starter.srun(names, options, invitation)
  -- stylua: ignore
  local arguments = {
    "srun", "--nodes=" .. #names, "--ntasks=" .. #names, "--ntasks-per-node=1",
    "--nodelist=" .. table.concat(names, ","), "--overlap", "--whole", "--cpu-bind=none",
    "--mpi=none", "--kill-on-bad-exit=0", "--wait=0", "--export=ALL", "--quiet",
    unpack(agent_command(options)),
  }
  return start("srun", arguments, { invitation = invitation, iface = options.iface })
end

---@param started distrun.Starter
---@return integer? status once it has ended
function starter.poll(started)
  if started.pid then
    started.status = native.wait_for_child(started.pid, true)
    started.pid = not started.status and started.pid or nil
  end
  return started.status
end

---Waits for it to end, and kills it at the deadline.
---@param started distrun.Starter
---@param deadline number
function starter.finish(started, deadline)
  started.input:close()
  while not starter.poll(started) and native.now() < deadline do
    native.sleep(0.001)
  end
  if started.pid then
    uv.kill(-started.pid, "sigkill")
    started.status, started.pid = native.wait_for_child(started.pid), nil
  end
end

return starter
