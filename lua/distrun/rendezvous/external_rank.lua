-- The life of a distrun that mpirun, srun or torchrun has started: the launch modes external and
-- wrapped.
local Member = require "distrun.rendezvous.member"
local bootstrap = require "distrun.rendezvous.bootstrap"
local detect = require "distrun.rendezvous.detect_launcher"
local environment = require "distrun.util.environment"
local identity = require "distrun.process.identity"
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local script = require "distrun.rank.script"
local serve = require "distrun.rank.serve"
local signal = require "distrun.process.signal"
local supervisor_link = require "distrun.process.supervisor_link"

local rank_environment = lazy "distrun.plan.rank_variables"

local external_rank = {}

-- Where no launcher vouches that the other ranks will come, a script starts after this many seconds
-- without them. It then waits for them only once it needs them.
local EAGER_JOIN_TIMEOUT = 1

---Makes this process the rank that the launcher's variables describe.
---@param member distrun.Member
local function assume_identity(member)
  local launcher = member.launcher
  identity.update {
    launcher = launcher.name,
    is_external = true,
    attempt = environment.number "TORCHELASTIC_RESTART_COUNT" or 0,
  }
  if not member.supervisor then -- A supervisor knows these better.
    identity.update {
      rank = launcher.rank,
      world_size = launcher.world_size,
      local_rank = launcher.local_rank,
      local_world_size = launcher.local_world_size,
      node_rank = launcher.node_rank,
      node_count = launcher.node_count,
    }
  end
end

---Sets those of our variables that a rank needs, since no supervisor has started this one.
---@param member distrun.Member
local function set_variables(member)
  local launch_id, options = detect.launch_id(), member.options
  native.set_variable("DISTRUN_INSIDE_JOB", launch_id)
  if options.share_devices then
    for name, value in next, rank_environment.FOR_SHARED_DEVICES do
      native.set_variable(name, tostring(value))
    end
    native.set_variable("NCCL_HOSTID", native.digest(launch_id) .. "-" .. member.launcher.rank)
  end
  if options.iface then
    native.set_variable("NCCL_SOCKET_IFNAME", "=" .. options.iface)
  end
end

---@param member distrun.Member
---@param request? distrun.Request nil if the owner will send one
---@return integer status
local function run_as_rank(member, request)
  assume_identity(member)
  set_variables(member)
  serve.before_exit(function(status)
    supervisor_link.defer_join(nil)
    return member:leave(status)
  end)
  if not request then
    return serve.run()
  end
  local function finish_join()
    member:join_or_raise()
    supervisor_link.defer_join(nil)
    serve.apply_options()
  end
  supervisor_link.defer_join(finish_join)
  script.prepare()
  return serve.run_request(request, member.supervisor and finish_join)
end

---Takes part in another launcher's job, to its end.
---@param mode distrun.LaunchMode
---@param launcher distrun.Launcher
---@param options distrun.JobOptions
---@param workload distrun.Workload
---@return integer? status
---@return string? err
function external_rank.run(mode, launcher, options, workload)
  local request = workload.request
  workload.request = nil -- Each rank has read the script itself, so the daemons do not need it.
  local member = Member.new {
    mode = mode,
    launcher = launcher,
    options = options,
    bootstrap = bootstrap.of_launcher(launcher, options),
    workload = workload,
  }
  local err = mode.has_external_ranks and script.take_options(options)
  if err then
    return nil, err
  end
  signal.set_default("ignore", "USR1", "USR2") -- A warning may come before there is a rank to take it.
  local must_join = not request or member.bootstrap.is_gang_launched
  local deadline = not must_join and native.now() + EAGER_JOIN_TIMEOUT or nil
  local ok, raised = pcall(member.join, member, deadline)
  if not ok then
    member:leave(1)
    error(raised, 0)
  end
  local result = member.result
  -- A script that need not join may never need the others, so it runs even if they have failed to come.
  if mode.has_external_ranks and (not result or result.is_unreported and not must_join) then
    return run_as_rank(member, request)
  elseif result and result.is_unreported then
    io.stderr:write(result.text or "")
  elseif not result then
    member:serve_as_starter()
  end
  return member:leave(result and result.status or 1)
end

return external_rank
