-- What the ranks of a check know in common, and the steps by which they learn it.
local dist = require "distrun"
local lists = require "distrun.util.lists"
local tolerant_gather = require "distrun.check.tolerant_gather"

---@class distrun.Examination
---@field options distrun.CheckOptions
---@field name string of this check in the store
---@field steps integer
---@field present integer[] the ranks that still take part
---@field ranks distrun.CheckedRank[]
---@field findings distrun.Finding[]
---@field links {ranks: integer[], gbps: number}[]
---@field is_left_out? boolean this rank is not among those
local Examination = {}
Examination.__index = Examination

-- A busy host adds about a time slice, so less than this much over the typical one is never too slow.
local MARGIN_SECONDS = { cpu = 3e-3, accelerator = 1e-4 }

local examinations = 0

---@param options distrun.CheckOptions
---@return distrun.Examination
function Examination.begin(options)
  examinations = examinations + 1
  local self = { options = options, name = "check " .. examinations, steps = 0 }
  self.present, self.ranks, self.findings, self.links = {}, {}, {}, {}
  for rank = 0, dist.world_size() - 1 do
    self.present[rank + 1], self.ranks[rank + 1] = rank, { rank = rank }
  end
  setmetatable(self, Examination)
  for _, ask in ipairs {
    function()
      return {
        host = options.host or dist.hostname(),
        node = dist.node_rank(),
        device = dist.device(),
      }
    end,
    function() -- which starts the device
      local info = dist.zeros(1):sum() and dist.device_info()
      return { id = info.uuid or info.pci }
    end,
  } do
    for rank, answer in pairs(self:step("join", "joining", ask)) do
      for key, value in pairs(answer) do
        self.ranks[rank + 1][key] = value
      end
    end
  end
  return self
end

---@param ranks integer[]
---@param test string
---@param format string
---@param ... any
---@return distrun.Finding
function Examination:find(ranks, test, format, ...)
  local hosts, first = {}, self.ranks[ranks[1] + 1]
  for _, rank in ipairs(ranks) do
    local host = self.ranks[rank + 1].host
    hosts[#hosts + 1] = not lists.index_of(hosts, host) and host or nil
  end
  local finding =
    { ranks = ranks, host = table.concat(hosts, ","), test = test, message = format:format(...) }
  finding.device = not ranks[2]
      and first.device
      and first.device .. (first.id and " " .. first.id or "")
    or nil
  table.insert(self.findings, finding)
  return finding
end

---@param ranks integer[]
---@param test string
---@param what string
---@param bytes number
---@param seconds number
---@param typical number seconds
function Examination:find_slow(ranks, test, what, bytes, seconds, typical)
  local measured, usual = bytes / seconds / 1e9, bytes / typical / 1e9
  local finding =
    self:find(ranks, test, "%s %.3g GB/s, against a typical %.3g", what, measured, usual)
  finding.measured, finding.typical = measured, usual
end

---Leaves a rank out of all that follows.
---@param rank integer
function Examination:dismiss(rank)
  local index = lists.index_of(self.present, rank)
  if index then
    table.remove(self.present, index)
  end
end

---Tells this rank's error from a peer's. A collective's failure is an answer, and names its culprits.
---@param name string
---@param body fun(): table?
---@return table answer
local function attempt(name, body)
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
    tolerant_gather.report_missing(name, rank)
  end
  return { failure = tostring(result), culprits = culprits, is_wrong = result.is_wrong }
end

---Runs `body` on every rank that takes part, and shares their answers. A rank that raises an error or
---gives no answer is a finding, and takes no further part.
---@param test string
---@param title string
---@param body fun(): table?
---@return table<integer, table> answers by rank
function Examination:step(test, title, body)
  if self.is_left_out then
    return {}
  elseif self.options.on_step and dist.rank() == self.present[1] then
    self.options.on_step(title, test, self.findings)
  end
  self.steps = self.steps + 1
  local name, members = ("%s step %d"):format(self.name, self.steps), {}
  table.move(self.present, 1, #self.present, 1, members)
  local takes_part = lists.index_of(members, dist.rank())
  local answer = takes_part and attempt(name, body) or {}
  local answers = tolerant_gather.take(name, members, answer, 2.5 * self.options.timeout)
  for _, rank in ipairs(members) do
    if not answers[rank] or answers[rank].error then
      local problem = answers[rank] and "failed: " .. answers[rank].error
      self:find({ rank }, test, "%s", problem or "has died, or hangs").is_lost = not problem or nil
      self:dismiss(rank)
      self.is_left_out = self.is_left_out or rank == dist.rank() and not problem
      answers[rank] = nil
    end
  end
  return answers
end

---Even with half of the ranks bad, a sixth of the links are between good ones.
---@param times number[]
---@return number? seconds a sixth of the way from the fastest to the slowest
function Examination.typical(times)
  table.sort(times)
  return times[math.ceil(#times / 6)]
end

---@param seconds number
---@param typical number
---@return boolean
function Examination:is_slow(seconds, typical)
  local margin = MARGIN_SECONDS[dist.device_type() == "cpu" and "cpu" or "accelerator"]
  return seconds > math.max(typical * self.options.slowdown, typical + margin)
end

---@return distrun.CheckReport?
function Examination:conclude()
  return not self.is_left_out
      and {
        ok = not self.findings[1],
        findings = self.findings,
        ranks = self.ranks,
        links = self.links,
        survivors = self.present,
      }
    or nil
end

return Examination
