-- Starting an agent on other hosts, over ssh or through srun, and that agent's first steps. The agent
-- gets its set-up on standard input, so that no secret and no text of the user's passes through a shell.
local failure = require "distrun.util.failure"
local forwarded = require "distrun.cluster.forwarded_variables"
local launch_mode = require "distrun.plan.launch_mode"
local lazy = require "distrun.util.lazy"
local lists = require "distrun.util.lists"
local native = require "distrun.native"
local protocol = require "distrun.net.protocol"
local quote_for_shell = require "distrun.util.shell_quote"
local self_copy = require "distrun.cluster.self_copy"
local uv = require "luv"

local agent = lazy "distrun.cluster.agent"
local slurm_step = lazy "distrun.cluster.slurm_step"

local remote_start = {}

---A running ssh or srun.
---@class distrun.RemoteCommand
---@field program string
---@field input distrun.Link
---@field pid? integer nil once it has been reaped
---@field status? integer
---@field has_begun_copy? boolean
---@field copy_and_retry? fun(): distrun.RemoteCommand for a host that turns out to have no distrun

-- The owner listens before it starts an agent, so the agent need not try for long.
local JOIN_TIMEOUT = 10
-- The status of an ssh whose host has no distrun.
local NEEDS_COPY = 117

---By default the remote binary has the same path as ours, or else is on the PATH there.
---@param options distrun.JobOptions
---@param otherwise string what the shell does if it is neither
---@return string[]
local function agent_command(options, otherwise)
  local flag = "--agent=" .. native.version
  if options.remote_distrun then
    return { options.remote_distrun, flag }
  end
  local choose =
    'test -x "$0" && exec "$0" "$1"; command -v distrun >/dev/null && exec distrun "$1"; '
  return { "sh", "-c", choose .. otherwise, native.real_path "/proc/self/exe" or "distrun", flag }
end

---@param words string[]
---@return string line for a shell
local function join_for_shell(words)
  return table.concat(lists.map(words, quote_for_shell), " ")
end

---@param program string what errors call it
---@param arguments string[]
---@param setup table the fields of agent_setup, but for the folder
---@return distrun.RemoteCommand
local function start(program, arguments, setup)
  local input, pid = native.start_program(arguments, native.signals.KILL)
  if not input then
    failure.raise("error", "cannot run %s: %s", program, pid)
  end
  setup.folder = uv.cwd()
  assert(input):send("agent_setup", setup)
  return { program = program, input = input, pid = pid }
end

---@param hosts distrun.Host[]
---@param options distrun.JobOptions
---@param endpoint distrun.Endpoint
---@return table<string, distrun.RemoteCommand> remote_commands by the name of the host
function remote_start.ssh(hosts, options, endpoint)
  local remote_commands, variables = {}, forwarded.collect()
  local command =
    join_for_shell(agent_command(options, self_copy.starter() .. "; exit " .. NEEDS_COPY))
  for _, host in ipairs(hosts) do
    local setup = {
      mode = "ssh",
      endpoint = endpoint,
      iface = options.iface,
      variables = variables,
      name = host.name,
    }
    -- -T overrides a RequestTTY of the user's configuration. A terminal would echo the set-up.
    local ssh = (options.ssh or "ssh -T") .. (host.port and " -p " .. host.port or "")
    local arguments = { "sh", "-c", ('exec %s "$@"'):format(ssh), "distrun", host.name, command }
    local remote_command = start(options.ssh or "ssh", arguments, setup)
    function remote_command.copy_and_retry()
      local receiver = join_for_shell { "sh", "-c", self_copy.receiver() }
      local copy = ('tar -cf - %s | %s "$1" %s && '):format(
        join_for_shell(self_copy.describe().tar_arguments),
        ssh,
        quote_for_shell(receiver)
      )
      return start(
        remote_command.program,
        { "sh", "-c", copy .. arguments[3], unpack(arguments, 4) },
        setup
      )
    end
    remote_commands[host.name] = remote_command
  end
  return remote_commands
end

---@param hosts distrun.Host[]
---@param options distrun.JobOptions
---@param endpoint distrun.Endpoint
---@return table<string, distrun.RemoteCommand> remote_commands by the name of the host
function remote_start.srun(hosts, options, endpoint)
  local remote_commands = {}
  local agent_words = agent_command(
    options,
    'echo "distrun: $(uname -n) has neither $0 nor a distrun on its PATH" >&2; exit 127'
  )
  for _, step in ipairs(slurm_step.plan(hosts)) do
    table.move(agent_words, 1, #agent_words, #step.command + 1, step.command)
    local setup =
      { mode = "srun", endpoint = endpoint, iface = options.iface, variables = step.hidden }
    local remote_command = start("srun", step.command, setup)
    for _, name in ipairs(step.names) do
      remote_commands[name] = remote_command
    end
  end
  return remote_commands
end

---@param remote_command distrun.RemoteCommand
---@return integer? status once it has ended
function remote_start.poll(remote_command)
  if remote_command.pid then
    remote_command.status = native.wait_for_child(remote_command.pid, true)
  end
  if remote_command.status == NEEDS_COPY and remote_command.copy_and_retry then
    local retry = remote_command.copy_and_retry()
    remote_command.input:close()
    remote_command.input, remote_command.pid = retry.input, retry.pid
    remote_command.status, remote_command.copy_and_retry = nil, nil
    remote_command.has_begun_copy = true
  elseif remote_command.status then
    remote_command.pid = nil
  end
  return remote_command.status
end

---Waits for it to end, and kills it at the deadline.
---@param remote_command distrun.RemoteCommand
---@param deadline number
function remote_start.finish(remote_command, deadline)
  remote_command.input:close()
  remote_command.copy_and_retry = nil
  while not remote_start.poll(remote_command) and native.now() < deadline do
    native.sleep(0.001)
  end
  if remote_command.pid then
    uv.kill(-remote_command.pid, "sigkill")
    remote_command.status = native.wait_for_child(remote_command.pid)
    remote_command.pid = nil
  end
end

---The owner's address as ssh or Slurm has seen it is the most likely to work, so it is tried first.
---@param setup distrun.Message
local function prefer_observed_address(setup)
  local addresses = setup.endpoint.addresses
  local observed = setup.name and (os.getenv "SSH_CONNECTION" or ""):match "^%S+"
    or os.getenv "SLURM_LAUNCH_NODE_IPADDR"
  if observed and #addresses > 1 then
    local index = lists.index_of(addresses, observed)
    if index then
      table.remove(addresses, index)
    end
    table.insert(addresses, 1, observed)
  end
end

---What `distrun --agent=VERSION` does on the other host.
---@param version string the owner's
---@return integer? status
---@return string? err
function remote_start.run_agent(version)
  if version ~= native.version then
    local err = "%s has distrun %s, but the job needs %s; --remote-distrun names another binary"
    return nil, err:format(native.hostname(), native.version, version)
  elseif native.is_terminal(0) then
    return nil, "--agent is for distrun's own use, and needs an ssh that gives it no terminal"
  end
  local input = native.open_link(0, true)
  local setup = protocol.expect(input, "agent_setup")
  if not setup then
    return nil, "--agent is for distrun's own use, and needs the same build of it on both hosts"
  end
  local has_callers_folder = uv.chdir(setup.folder or "/") ~= nil
  native.set_variable("PWD", has_callers_folder and setup.folder or uv.cwd() or false)
  forwarded.apply(setup.variables)
  prefer_observed_address(setup)
  return agent.run {
    mode = launch_mode.MODES[setup.mode],
    endpoint = setup.endpoint,
    name = setup.name or os.getenv "SLURMD_NODENAME",
    options = { iface = setup.iface, timeout = JOIN_TIMEOUT },
    input = input,
    has_callers_folder = has_callers_folder,
  }
end

return remote_start
