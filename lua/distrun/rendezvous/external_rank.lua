-- A process that another launcher, or the user, has started as a rank. Rank 0 starts a helper
-- (helper.lua), which owns the job; every rank calls it. Once all have, the first rank of each other
-- node starts a helper too, and each rank attaches itself to its node's supervisor.
local bootstrap = require "distrun.rendezvous.bootstrap"
local deadlines = require "distrun.net.deadline"
local identity = require "distrun.process.identity"
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local ranks = require "distrun.rank.serve"
local runtime = require "distrun.process.runtime"
local script = require "distrun.rank.script"
local secure_link = require "distrun.net.secure_link"
local settings = require "distrun.process.settings"
local supervisor_link = require "distrun.process.supervisor_link"

local detect = lazy "distrun.rendezvous.detect"
local environment = lazy "distrun.util.environment"
local file = lazy "distrun.util.file"
local planner = lazy "distrun.plan"
local rank_lists = lazy "distrun.util.ranks"
local run_command = lazy "distrun.cli.run"
local status_client = lazy "distrun.job.status_client"
local uv = lazy "luv"

---@class distrun.Guest
---@field launcher distrun.Launcher
---@field options distrun.JobOptions
---@field venue distrun.Venue
---@field arguments string[] the helper's command line
---@field is_rank boolean otherwise it only stands for a rank that the helper starts
---@field is_on_its_own? boolean it has joined by hand, and nobody reports or ends anything for it
---@field invitation? distrun.Invitation
---@field link? distrun.Link to the owner
---@field seat? table what the owner has answered
---@field helper? {input: distrun.Link, pid: integer}
---@field verdict? {status: integer, text: string?, is_unsaid: boolean?}
---@field is_attached? boolean
---@field before? table the runtime's fields from before it joined by hand
local Guest = {}
Guest.__index = Guest

-- Where nobody vouches that the others will come, a script goes on after this long, and waits for
-- them only once it needs them.
local EAGER_SECONDS, VERDICT_MARGIN = 1, 5

---Ranks share memory if they can see each other's processes and sockets.
---@return string
local function identify_node()
  local boot = file.read_text "/proc/sys/kernel/random/boot_id"
  return ("%s %s %s %s %d"):format(
    native.hostname(),
    boot,
    uv.fs_readlink "/proc/self/ns/pid",
    (uv.fs_readlink "/proc/self/ns/net"),
    select(2, native.process_ids())
  )
end

---@param brief table
---@param listener? distrun.Link
function Guest:start_helper(brief, listener)
  brief.launcher, brief.are_ranks, brief.are_on_their_own =
    self.launcher, self.is_rank, self.is_on_its_own
  brief.invitation, brief.listener = self.invitation, listener and listener:export()
  local arguments = { "distrun", "--helper", unpack(self.arguments) }
  local input, pid = native.start_process(
    arguments,
    {},
    self.is_rank and 0 or native.signals.TERM,
    { listener }
  )
  if not input then
    deadlines.fail("error", "cannot start a helper: %s", pid)
  end
  self.helper = {
    input = assert(input),
    pid = pid --[[@as integer]],
  }
  secure_link.send(self.helper.input, brief)
end

---@param deadline? number
---@return boolean
function Guest:call_owner(deadline)
  local launcher = self.launcher
  if launcher.rank == 0 and not self.helper then
    local listener
    listener, self.invitation = self.venue.listen()
    self:start_helper({}, listener)
    listener:close()
  end
  local own = launcher.rank == 0 and self.invitation
  local greeting = {
    rank = launcher.rank,
    world_size = launcher.world_size,
    pid = native.process_ids(),
    node = identify_node(),
  }
  local link, invitation = deadlines.call(own and function()
    return own
  end or self.venue.find, greeting, self.options, "rank 0", deadline)
  self.link, self.invitation = link, invitation or self.invitation
  return link ~= nil
end

---Takes what the owner has to say.
---@param deadline? number
function Guest:listen(deadline)
  local message, obstacle = secure_link.receive(assert(self.link), deadline)
  if message and message.kind == "seat" then
    self.seat = message
    if message.leads then
      self:start_helper { name = tostring(message.node), id = message.id }
    elseif self.launcher.rank == 0 and self.venue.on_formed then
      self.venue.on_formed()
    end
  elseif obstacle ~= "timeout" then
    self.verdict = message
      or { status = 1, text = "distrun: the helper of rank 0 has gone\n", is_unsaid = true }
  end
end

---@return boolean is_attached
function Guest:try_to_attach()
  local link = native.connect_link(status_client.socket_name(self.seat.id, self.seat.node))
  if not link then
    return false
  end
  link:send("attach", { self.launcher.rank })
  local kind, fields
  repeat
    kind, fields = link:receive()
  until kind == "attach" or fields == "closed"
  if not kind then
    link:close()
    return false
  end
  local problem = native.join_node(fields[1], fields[2], fields[3])
  if problem then
    deadlines.fail("error", "%s", problem)
  end
  ranks.settle(link)
  return true
end

---Goes on from wherever an earlier call has stopped.
---@param deadline? number
---@return boolean is_over it is attached, or has a verdict
function Guest:join(deadline)
  if not self.link and not self:call_owner(deadline) then
    return false
  end
  local pause = 0.0002
  local check = deadlines.begin(self.options, function()
    return "the other ranks to join"
  end, VERDICT_MARGIN)
  while not self.verdict and not self.is_attached do
    self:listen(self.seat and native.now() + pause or math.min(check(), deadline or math.huge))
    self.is_attached = self.seat and self.is_rank and self:try_to_attach()
    pause = self.seat and math.min(pause * 1.3, 0.05) or pause
    if self.seat and not self.is_rank then
      break
    elseif not self.seat and not self.verdict and native.now() >= (deadline or math.huge) then
      return false
    end
  end
  return true
end

---Raises why the world has not formed.
function Guest:refuse()
  local text = self.verdict and self.verdict.text or "the job has ended before this rank could join"
  local kind = text:find "^distrun: gave up" and "timeout" or "peer_failed"
  deadlines.fail(kind, "%s", (text:gsub("^distrun: ", ""):gsub("\n$", "")))
end

---@param waits boolean for the helper to end
function Guest:hang_up(waits)
  for _, link in next, { self.link, self.helper and self.helper.input } do
    link:close()
  end
  if self.helper and waits then
    native.wait_for_child(self.helper.pid)
  end
  if self.launcher.rank == 0 and self.venue.on_formed and not self.seat and self.helper then
    self.venue.on_formed()
  end
end

---A launcher ends the whole job once a rank has failed, so no rank leaves before the report is out.
---@param status integer
---@return integer status the job's
function Guest:leave(status)
  runtime.leave = nil
  supervisor_link.defer_join(nil)
  io.stdout:flush()
  if self.link and not self.is_attached then
    pcall(self.join, self, 0)
  end
  if self.is_attached then
    assert(runtime.link):send("leave", { status })
  end
  while self.seat and not self.verdict do
    self:listen()
  end
  local verdict = self.seat and self.verdict
  status = verdict and not verdict.is_unsaid and verdict.status or status
  self:hang_up(true)
  local has_mpi = status == 0 and native.finalize_backends()
  if self.venue.finish and not has_mpi then
    self.venue.finish()
  end
  native.end_pmix()
  return status
end

---Leaves a world that it has joined by hand, without waiting for anybody.
function Guest:depart()
  if self.is_attached then
    assert(runtime.link):send("leave", { 0 })
    assert(runtime.link):close()
    native.leave_node()
  end
  self:hang_up(not self.seat)
  self.before.restore()
  runtime.link = self.before.link
end

local guest = {}

---@param method string
---@param rank integer
---@param world_size integer
---@param timeout number
---@return distrun.Guest
function guest.join_by_hand(method, rank, world_size, timeout)
  local launcher = { name = "env", rank = rank, world_size = world_size }
  local options =
    { timeout = timeout, iface = settings.options.iface, notice = settings.options.notice }
  local self = setmetatable({
    launcher = launcher,
    options = options,
    venue = bootstrap.of_method(method, launcher, options),
    arguments = {
      "--keep-going",
      "--device=cpu",
      ("--timeout=%.3f"):format(math.min(timeout, 1e9)),
      "-e",
      "",
    },
    is_rank = true,
    is_on_its_own = true,
    before = { restore = identity.save(), link = runtime.link },
  }, Guest)
  table.insert(
    self.arguments,
    1,
    options.iface and "--iface=" .. options.iface or "--launcher=none"
  )
  local ok, problem = pcall(function()
    return self:join() and self.is_attached or self:refuse()
  end)
  if not ok then
    self:depart()
    error(problem, 0)
  end
  identity.update { launcher = launcher.name }
  return self
end

---Makes this process what the launcher says, before the world has formed.
---@param launcher distrun.Launcher
---@param options distrun.JobOptions
local function assume_place(launcher, options)
  identity.update {
    launcher = launcher.name,
    is_external = true,
    rank = launcher.rank,
    world_size = launcher.world_size,
    local_rank = launcher.local_rank or 0,
    local_world_size = launcher.local_world_size or 1,
    node_rank = launcher.node_rank or 0,
    node_count = launcher.node_count or 1,
    attempt = environment.number "TORCHELASTIC_RESTART_COUNT" or 0,
  }
  local mark = detect.mark()
  native.set_variable("DISTRUN_INSIDE_JOB", mark)
  for name, value in next, options.share_devices and planner.SHARING or {} do
    native.set_variable(name, tostring(value))
    native.set_variable("NCCL_HOSTID", native.digest(mark) .. "-" .. launcher.rank)
  end
  if options.iface then
    native.set_variable("NCCL_SOCKET_IFNAME", "=" .. options.iface)
  end
end

---@param request distrun.Request
---@return integer status
function Guest:run_script(request)
  local function join()
    self:join()
    if not self.is_attached then
      self:refuse()
    end
    supervisor_link.defer_join(nil)
    ranks.equip()
  end
  supervisor_link.defer_join(join)
  script.prepare()
  return ranks.answer(request, self.is_attached and join or nil)
end

---Takes part in another launcher's job.
---@param line distrun.CommandLine
---@param arguments string[]
---@param launcher distrun.Launcher
---@return integer? status
---@return string? refusal
function guest.main(line, arguments, launcher)
  local options, command, request = line.options, line.command, nil
  local limit = rank_lists.WORLD_LIMIT
  if launcher.rank >= launcher.world_size or launcher.world_size > limit then
    local refusal =
      "the variables of the launcher (%s) make this rank %d of %d, which no world of up to %d has"
    return nil, refusal:format(launcher.name, launcher.rank, launcher.world_size, limit)
  elseif command == "repl" then
    return nil,
      "repl needs a terminal, which ranks of another launcher lack; start it with -n, --hosts or --launcher none"
  elseif not command or command == "exec" then
    local program
    program, request = run_command.describe(line)
    local problem = not program and request or request and select(2, script.compile(request.script))
    if problem then
      io.stderr:write("distrun: ", problem, "\n")
      return program and 1 or 2
    end
  end
  -- A test needs fresh ranks after a failure, a check must outlive a dead one, and a program its own variables.
  local is_rank = request ~= nil
    or command == "bench"
    or (command == "test" or command == "check") and options.backend == "mpi"
  local self = setmetatable({
    launcher = launcher,
    options = options,
    venue = bootstrap.of_launcher(launcher, options),
    arguments = arguments,
    is_rank = is_rank,
  }, Guest)
  local refusal = is_rank and script.take_options(options)
  if refusal then
    return nil, refusal
  end
  local is_eager = not request or self.venue.is_sure
  local joined, failure =
    pcall(self.join, self, not is_eager and native.now() + EAGER_SECONDS or nil)
  function runtime.leave(status)
    return self:leave(status)
  end
  if not joined then
    self:leave(1)
    error(failure, 0)
  elseif self.verdict and (is_eager or not self.verdict.is_unsaid) or not is_rank then
    local verdict = self.verdict or {}
    io.stderr:write(verdict.is_unsaid and verdict.text or "")
    return self:leave(verdict.status or 1)
  end
  local place = self.is_attached
    and {
      local_rank = identity.local_rank,
      local_world_size = identity.local_world_size,
      node_rank = identity.node_rank,
      node_count = identity.node_count,
    }
  assume_place(setmetatable(place or {}, { __index = launcher }), options)
  return request and self:run_script(request --[[@as distrun.Request]]) or ranks.serve()
end

return guest
