-- The manual launch mode: scripts that run by themselves form a world by calling dist.init.
local Member = require "distrun.rendezvous.member"
local bootstrap = require "distrun.rendezvous.bootstrap"
local identity = require "distrun.process.identity"
local launch_mode = require "distrun.plan.launch_mode"
local settings = require "distrun.process.settings"
local supervisor_link = require "distrun.process.supervisor_link"

local manual = {}

---Makes this process a rank of the world, or raises a failure.
---@param method string the init_method
---@param rank integer
---@param world_size integer
---@param timeout number
---@return fun() leave makes the process what it was before, without waiting for the other ranks
function manual.join(method, rank, world_size, timeout)
  local launcher = { name = "env", rank = rank, world_size = world_size }
  local options = {
    timeout = timeout,
    iface = settings.options.iface,
    notice = settings.options.notice,
    keep_going = true, -- Each script decides for itself what a failure means.
    device = "cpu", -- Each script chooses its own, so the daemons need not look for any.
  }
  local member = Member.new {
    mode = launch_mode.MODES.manual,
    launcher = launcher,
    options = options,
    bootstrap = bootstrap.of_method(method, launcher, options),
    workload = { program = { arguments = { "distrun", "-e" }, title = "-e" } },
  }
  local restore_identity, link_before = identity.save(), supervisor_link.get()
  local function leave()
    member:detach()
    restore_identity()
    supervisor_link.set(link_before)
  end
  local ok, err = pcall(member.join_or_raise, member)
  if not ok then
    leave()
    error(err, 0)
  end
  identity.update { launcher = launcher.name }
  return leave
end

return manual
