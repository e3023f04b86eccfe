-- The process that is, for the ranks of another launcher, what distrun itself is for its own: on rank
-- 0's node the job's owner, and on each other an agent. It runs their command line once more.
local Cluster = require "distrun.cluster"
local deadlines = require "distrun.net.deadline"
local defaults = require "distrun.util.defaults"
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local ranks = require "distrun.util.ranks"
local runtime = require "distrun.process.runtime"
local secure_link = require "distrun.net.secure_link"

local agent = lazy "distrun.cluster.agent"
local file = lazy "distrun.util.file"
local signal = lazy "distrun.process.signal"
local static_rendezvous = lazy "distrun.cluster.static_rendezvous"
local uv = lazy "luv"
local validate = lazy "distrun.util.validate"

---The processes that the launcher has started.
---@class distrun.Guests
---@field launcher string
---@field are_ranks boolean otherwise they only wait for ranks that we start
---@field are_on_their_own? boolean they have joined by hand
---@field id string the job's
---@field input distrun.Link from the one that has started us
---@field starter integer its pid
---@field grace number
---@field links table<integer, distrun.Link> by rank, in the owner
---@field homes string[] each one's node, in the owner
---@field pids integer[]
---@field own_pids integer[] those of this node, once the job has started
local Guests = {}
Guests.__index = Guests

-- Ranks that the failure has reached leave by themselves within this time.
local LEAVING_SECONDS, LOOK_SECONDS = 0.3, 0.1

---@param plan distrun.Plan
function Guests:note_start(plan)
  for i, rank in ipairs(plan.layout.pids and plan.own_ranks or {}) do
    self.own_pids[i] = plan.layout.pids[rank.rank + 1]
  end
end

---@param link distrun.Link
---@return boolean
local function has_closed(link)
  return select(2, secure_link.receive(link, 0)) == "closed"
end

---@param seconds number
---@return integer[] pids of the ranks that are still there after that long
function Guests:wait_for_ranks(seconds)
  local deadline = native.now() + seconds
  while true do
    local left = {}
    for _, pid in ipairs(self.own_pids) do
      local stat = file.read_text(("/proc/%d/stat"):format(pid))
      local is_leaving = not stat
        or stat:find "%) [ZX] [^)]*$"
        or pid == self.starter and has_closed(self.input)
      left[#left + 1] = not is_leaving and pid or nil
    end
    self.own_pids = left
    if not left[1] or native.now() >= deadline then
      return left
    end
    native.sleep(0.005)
  end
end

---Lets the ranks go, and ends those that are still busy in a job that has failed.
---@param status integer
---@param text? string
---@param is_unsaid? boolean it is for the ranks to say
function Guests:dismiss(status, text, is_unsaid)
  io.stdout:flush()
  for _, link in next, self.links do
    secure_link.send(
      link,
      { kind = "verdict", status = status, text = text, is_unsaid = is_unsaid }
    )
    link:close()
  end
  if status ~= 0 and not self.are_on_their_own then
    for _, pid in ipairs(self:wait_for_ranks(LEAVING_SECONDS)) do
      native.dismiss_rank(pid, status)
    end
    for _, pid in ipairs(self:wait_for_ranks(self.grace)) do
      uv.kill(pid, "sigkill")
    end
  end
end

---@param door distrun.Door
---@param size integer
---@param options distrun.JobOptions
---@return table[] greetings by rank + 1
function Guests:gather(door, size, options)
  local greetings, count, next_look = {}, 0, 0
  local check = deadlines.begin(options, function()
    local missing = {}
    for rank = 0, size - 1 do
      missing[#missing + 1] = not self.links[rank] and rank or nil
    end
    return ranks.label(missing) .. " to join"
  end)
  local function admit(link, greeting)
    local rank = validate.to_whole(greeting.rank, 0, ranks.WORLD_LIMIT)
    if not rank or type(greeting.pid) ~= "number" then
      return link:close()
    end
    local refusal = greeting.version ~= native.version
        and ("runs distrun %s, and rank 0 runs %s"):format(greeting.version, native.version)
      or (greeting.world_size ~= size or rank >= size) and ("has a world of %s ranks, and rank 0 one of %d"):format(
        greeting.world_size,
        size
      )
      or self.links[rank] and "has come twice"
    self.links[refusal and -1 or rank], greetings[rank + 1], count = link, greeting, count + 1
    if refusal then
      deadlines.fail("error", "rank %d, on %s, %s", rank, greeting.host, refusal)
    end
  end
  while count < size do
    door:attend(math.min(check(), native.now() + LOOK_SECONDS), { self.input }, admit)
    local gone = has_closed(self.input) and 0
    for rank, link in next, native.now() > next_look and self.links or {} do
      gone, next_look = gone or has_closed(link) and rank, native.now() + LOOK_SECONDS
    end
    if gone then
      deadlines.fail("peer_exited", "rank %d has ended before all ranks had joined", gone)
    end
  end
  return greetings
end

---Tells each rank its node.
---@param greetings table[]
---@return table<string, distrun.Node> nodes the others
function Guests:seat(greetings)
  local numbers, nodes, count = {}, {}, 0
  for i, greeting in ipairs(greetings) do
    local identity = tostring(greeting.node)
    local is_first = not numbers[identity]
    numbers[identity], count = numbers[identity] or count, count + (is_first and 1 or 0)
    local name = tostring(numbers[identity])
    self.homes[i], self.pids[i] = name, greeting.pid
    nodes[name] = name ~= "0" and (nodes[name] or { host = tostring(greeting.host) }) or nil
    secure_link.send(
      self.links[i - 1],
      { kind = "seat", id = self.id, node = numbers[identity], leads = is_first and i > 1 }
    )
  end
  return nodes
end

---@param line distrun.CommandLine
---@param run_command fun(line: distrun.CommandLine): integer?, string?
---@return integer? status
---@return string? refusal
return function(line, run_command)
  local input, options = native.open_link(0, true), line.options
  local brief = secure_link.receive(input)
  if not brief then
    return nil, "--helper is for distrun's own use"
  end
  signal.set_default("ignore", "USR1", "USR2")
  local guests = setmetatable({
    launcher = brief.launcher.name,
    are_ranks = brief.are_ranks,
    are_on_their_own = brief.are_on_their_own,
    id = brief.id or native.random_id(),
    input = input,
    starter = uv.os_getppid(),
    grace = options.grace or defaults.GRACE,
    links = {},
    homes = {},
    pids = {},
    own_pids = {},
  }, Guests)
  options.nproc, options.max_restarts =
    brief.launcher.world_size, not brief.are_ranks and options.max_restarts or nil
  options.log_dir = not brief.are_ranks and options.log_dir or nil
  if not brief.listener then
    local has_own_console = (guests.launcher == "env" or guests.launcher == "torchrun")
      and not brief.are_on_their_own
    local fields =
      { invitation = brief.invitation, guests = guests, is_quiet = not has_own_console }
    return agent.serve_peer(line, fields, { name = brief.name })
  end
  local door = secure_link.open_door(native.open_link(brief.listener), brief.invitation)
  local formed, greetings = pcall(guests.gather, guests, door, brief.launcher.world_size, options)
  if not formed then
    guests:dismiss(1, ("distrun: %s\n"):format(tostring(greetings)), true)
    return 1
  end
  local nodes = guests:seat(greetings)
  Cluster.new {
    kind = "launched",
    options = options,
    nodes = nodes,
    own = "0",
    door = door,
    invitation = brief.invitation,
    guests = guests,
  }
  local refusal = next(nodes) and static_rendezvous.refuse_code(line.command, brief.invitation)
  if refusal then
    runtime.cluster:gather(guests.homes)
    return nil, refusal
  end
  return run_command(line)
end
