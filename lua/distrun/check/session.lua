-- The state of a running check. A check is a series of steps. In each step every active rank does some
-- work, and all ranks then get the same answers. So all ranks keep equal copies of this state, and make
-- the same decisions.
local dist = require "distrun"
local lists = require "distrun.util.lists"
local tolerant_gather = require "distrun.check.tolerant_gather"

---@class distrun.CheckSession
---@field options distrun.CheckOptions
---@field name string starts the keys of this check in the store
---@field steps integer how many steps have begun
---@field active integer[] the ranks that still take part
---@field ranks distrun.CheckedRank[]
---@field findings distrun.Finding[]
---@field links {ranks: integer[], gbps: number}[]
---@field scale distrun.ScaleResult[]
---@field skipped {test: string, reason: string}[]
---@field is_abandoned? boolean this rank answered too late, and the other ranks went on without it
local Session = {}
Session.__index = Session

-- A busy host may delay any call by about one time slice. So a time that exceeds the typical time by
-- less than this margin never counts as slow.
local MARGIN_SECONDS = { cpu = 3e-3, accelerator = 1e-4 }
-- A rank may answer a step this many timeouts after the first rank. It needs more than one, because
-- it may first have to wait for a hung partner.
local TIMEOUTS_PER_STEP = 2.5

local RETRIES = 3

local sessions_started = 0

---A step of the `join` test. The fields of each rank's answer go into its entry in `ranks`.
---@param describe fun(): table
function Session:collect_rank_facts(describe)
  for rank, answer in pairs(self:step("join", "joining", describe)) do
    for key, value in pairs(answer) do
      self.ranks[rank + 1][key] = value
    end
  end
end

---Starts a check, and runs its `join` test.
---@param options distrun.CheckOptions
---@return distrun.CheckSession
function Session.start(options)
  sessions_started = sessions_started + 1
  local self = setmetatable({
    options = options,
    name = "check " .. sessions_started,
    steps = 0,
    active = {},
    ranks = {},
    findings = {},
    links = {},
    scale = {},
    skipped = {},
  }, Session)
  for rank = 0, dist.world_size() - 1 do
    self.active[rank + 1] = rank
    self.ranks[rank + 1] = { rank = rank }
  end
  -- These are two steps, so that the host of a rank is known even if its device fails to start.
  self:collect_rank_facts(function()
    return {
      host = options.host or dist.hostname(),
      node = dist.node_rank(),
      device = dist.device(),
    }
  end)
  self:collect_rank_facts(function()
    dist.zeros(1):sum() -- starts the device
    local info = dist.device_info()
    return { id = info.uuid or info.pci }
  end)
  return self
end

---@param ranks integer[]
---@param test string
---@param format string
---@param ... any
---@return distrun.Finding
function Session:add_finding(ranks, test, format, ...)
  local hosts = lists.union {
    lists.map(ranks, function(rank)
      return self.ranks[rank + 1].host
    end),
  }
  local finding =
    { ranks = ranks, host = table.concat(hosts, ","), test = test, message = format:format(...) }
  local first = self.ranks[ranks[1] + 1]
  if #ranks == 1 and first.device then
    finding.device = first.device .. (first.id and " " .. first.id or "")
  end
  table.insert(self.findings, finding)
  return finding
end

---Adds a finding about all the ranks of a node.
---@param rank integer one of them
---@param test string
---@param device? string the part of the host that is at fault
---@param format string
---@param ... any
function Session:add_host_finding(rank, test, device, format, ...)
  local on_node = lists.filter(self.ranks, function(each)
    return each.node == self.ranks[rank + 1].node
  end)
  local finding = self:add_finding(lists.pluck(on_node, "rank"), test, format, ...)
  finding.device = device or finding.device
end

---Records that a test could not run, or not in full.
---@param test string
---@param reason string
function Session:skip(test, reason)
  for _, each in ipairs(self.skipped) do
    if each.test == test and each.reason == reason then
      return
    end
  end
  table.insert(self.skipped, { test = test, reason = reason })
end

---Adds a finding that compares a bandwidth with the typical one.
---@param ranks integer[]
---@param test string
---@param what string the start of the message, like "its memory copies"
---@param bytes number
---@param seconds number
---@param typical_seconds number
function Session:add_slow_finding(ranks, test, what, bytes, seconds, typical_seconds)
  local measured = bytes / seconds / 1e9
  local typical = bytes / typical_seconds / 1e9
  local finding =
    self:add_finding(ranks, test, "%s %.3g GB/s, against a typical %.3g", what, measured, typical)
  finding.measured = measured
  finding.typical = typical
end

---@param rank integer
---@return boolean
function Session:is_active(rank)
  return lists.index_of(self.active, rank) ~= nil
end

---@return integer[] ranks the active ranks, in a list that later exclusions do not change
function Session:copy_active()
  return table.move(self.active, 1, #self.active, 1, {})
end

---Leaves a rank out of the work of all later steps. If the rank is alive, it still gets the answers.
---@param rank integer
function Session:exclude(rank)
  local index = lists.index_of(self.active, rank)
  if index then
    table.remove(self.active, index)
  end
end

---Runs this rank's work in a step, and turns an error into an answer. An error of this rank's own gives
---{error}. A failure that blames other ranks, or no rank, gives {failure, culprits, is_wrong}.
---@param step_name string
---@param body fun(): table?
---@return table answer
local function run_body(step_name, body)
  local ok, result = pcall(body)
  if ok then
    return result or {}
  end
  ---@cast result any
  local culprits = type(result) == "table" and result.ranks or { dist.rank() }
  if #culprits == 1 and culprits[1] == dist.rank() then
    return { error = tostring(result) }
  end
  for _, rank in ipairs(culprits) do
    tolerant_gather.report_missing(step_name, rank)
  end
  return { failure = tostring(result), culprits = culprits, is_wrong = result.is_wrong }
end

---Runs `body` on every active rank, and gives all ranks the answers. A rank that raises an error, or
---gives no answer, gets a finding and is excluded.
---@param test string
---@param title string
---@param body fun(): table?
---@param extra_seconds? number that the body may take on top of the usual time
---@return table<integer, table> answers by rank
function Session:step(test, title, body, extra_seconds)
  if self.is_abandoned then
    return {}
  end
  if self.options.on_step and dist.rank() == self.active[1] then
    self.options.on_step(title, test, self.findings, extra_seconds)
  end
  self.steps = self.steps + 1
  local name = ("%s step %d"):format(self.name, self.steps)
  local members = self:copy_active()
  local own_answer = {}
  if self:is_active(dist.rank()) then
    own_answer = run_body(name, body)
  end
  local seconds = TIMEOUTS_PER_STEP * self.options.timeout + (extra_seconds or 0)
  local answers = tolerant_gather.all_gather(name, members, own_answer, seconds)
  for _, rank in ipairs(members) do
    if not answers[rank] then
      local finding = self:add_finding({ rank }, test, "has died, or hangs")
      finding.is_lost = true
      self:exclude(rank)
      if rank == dist.rank() then
        self.is_abandoned = true
      end
    elseif answers[rank].error then
      self:add_finding({ rank }, test, "failed: %s", answers[rank].error)
      self:exclude(rank)
      answers[rank] = nil
    end
  end
  return answers
end

---The time that lies a sixth of the way from the fastest to the slowest. Even if half of the ranks are
---bad, a sixth of the links are between good ranks, so this time is a good one.
---@param times number[] this list is sorted in place
---@return number? seconds nil if the list is empty
function Session.typical_time(times)
  table.sort(times)
  return times[math.ceil(#times / 6)]
end

---@param seconds number
---@param typical number
---@return boolean
function Session:is_slow(seconds, typical)
  local margin = MARGIN_SECONDS[dist.device_type() == "cpu" and "cpu" or "accelerator"]
  return seconds > math.max(typical * self.options.slowdown, typical + margin)
end

---Times something on each rank by itself, and again on the ranks that seem slow.
---@param test string
---@param measure fun(): table gives `seconds`, unless it could not run
---@param take_answer fun(rank: integer, answer: table)
---@return table<integer, number> best each rank's best time
---@return integer[] slow the ranks that have stayed slow
---@return number typical
function Session:time_each_rank(test, measure, take_answer)
  local best, ranks, typical = {}, self:copy_active(), nil
  for try = 0, RETRIES do
    local answers = self:step(test, "testing " .. test .. (try > 0 and " again" or ""), function()
      return lists.index_of(ranks, dist.rank()) and measure() or nil
    end)
    local times = {}
    for rank, answer in pairs(answers) do
      best[rank] = answer.seconds and math.min(answer.seconds, best[rank] or math.huge)
        or best[rank]
      times[#times + 1] = answer.seconds
      take_answer(rank, answer)
    end
    typical = typical or Session.typical_time(times) or 0
    ranks = lists.filter(self.active, function(rank)
      return best[rank] and self:is_slow(best[rank], typical)
    end)
    if #ranks == 0 then
      break
    end
  end
  return best, ranks, assert(typical)
end

---@return distrun.CheckReport? report nil if this rank was abandoned, and so has missed some steps
function Session:report()
  if self.is_abandoned then
    return nil
  end
  return {
    ok = #self.findings == 0,
    findings = self.findings,
    ranks = self.ranks,
    links = self.links,
    scale = self.scale,
    skipped = self.skipped,
    message_bytes = self.options.message,
    survivors = self.active,
  }
end

return Session
