-- A collective runs at the pace of its slowest member, so its time names nobody. Links are therefore
-- measured in rounds of disjoint pairs, and what looks slow is tried again until it is clear whether a
-- rank is to blame, or one link, or only noise.
local dist = require "distrun"
local lists = require "distrun.util.lists"
local measure_pair = require "distrun.check.pair"

local find = lists.index_of

---@class distrun.CheckedLink
---@field [1] integer the lower rank
---@field [2] integer
---@field class "near"|"far" on one host or not; each has its own typical time
---@field seconds number the best; endless if it has never worked
---@field tries integer
---@field failure? string

---@class distrun.LinkTest
---@field exam distrun.Examination
---@field links table<string, distrun.CheckedLink>
---@field typical table<string, number> by class
---@field wrong {receiver: integer, sender: integer}[]
---@field retries table<integer, integer> by rank: how often it was slow with a good partner
local Test = {}
Test.__index = Test

local TRIES, MOST_EXTRA_ROUNDS = 3, 12
local CALLS, CALLS_IN_A_RETRY = 12, 60

---@param a integer
---@param b integer
---@return distrun.CheckedLink
function Test:link(a, b)
  a, b = math.min(a, b), math.max(a, b)
  local key, ranks = ("%06d %06d"):format(a, b), self.exam.ranks
  local class = ranks[a + 1].node == ranks[b + 1].node and "near" or "far"
  self.links[key] = self.links[key] or { a, b, class = class, seconds = math.huge, tries = 0 }
  return self.links[key]
end

---@param title string
---@param partners table<integer, integer> both ways
---@param calls integer
function Test:run_round(title, partners, calls)
  local answers = self.exam:step("link", title, function()
    return partners[dist.rank()] and measure_pair(partners[dist.rank()], self.exam.options, calls)
  end)
  for a, b in pairs(partners) do
    if answers[a] and answers[a].is_wrong then
      table.insert(self.wrong, { receiver = a, sender = b })
    end
    if a < b and answers[a] and answers[b] then
      local link = self:link(a, b)
      local seconds = math.max(answers[a].seconds or math.huge, answers[b].seconds or math.huge)
      link.seconds, link.tries = math.min(link.seconds, seconds), link.tries + 1
      link.failure = answers[a].failure or answers[b].failure
    end
  end
end

---A round-robin tournament, or rounds from all through it.
function Test:run_tournament()
  local seats = table.move(self.exam.present, 1, #self.exam.present, 1, {})
  local turning = #seats - 1 + #seats % 2
  local rounds = seats[2] and math.min(turning, self.exam.options.rounds) or 0
  for round = 1, rounds do
    local partners, shift = {}, math.floor((round - 1) * turning / rounds)
    for i = 0, turning - 1 do
      local j = (shift - i) % turning
      local a, b = seats[i + 1], seats[(j == i and turning or j) + 1]
      if find(self.exam.present, a) and find(self.exam.present, b) then
        partners[a], partners[b] = b, a
      end
    end
    self:run_round(("links, round %d of %d"):format(round, rounds), partners, CALLS)
  end
end

---Wrong data is never noise. It is the sender's fault if more ranks have got it from there.
function Test:blame_wrong_data()
  local sent, got, blamed = {}, {}, {}
  for _, each in ipairs(self.wrong) do
    sent[each.sender], got[each.receiver] =
      (sent[each.sender] or 0) + 1, (got[each.receiver] or 0) + 1
  end
  for _, each in ipairs(self.wrong) do
    local is_senders = sent[each.sender] > got[each.receiver]
    local rank = is_senders and each.sender or each.receiver
    blamed[rank] = is_senders and ("%d of its partners got wrong data from it"):format(sent[rank])
      or ("got wrong data from %d of its partners"):format(got[rank])
  end
  for rank, message in pairs(blamed) do
    self.exam:find({ rank }, "link", "%s", message)
    self.exam:dismiss(rank)
  end
  self.wrong = {}
end

---@return distrun.CheckedLink[] links that have been tried, among the ranks that take part
function Test:list()
  local list, is_present = {}, {}
  for _, rank in ipairs(self.exam.present) do
    is_present[rank] = true
  end
  for _, link in pairs(self.links) do
    list[#list + 1] = link.tries > 0 and is_present[link[1]] and is_present[link[2]] and link or nil
  end
  return list
end

---@param link distrun.CheckedLink
---@return boolean
function Test:is_slow(link)
  return link.seconds == math.huge
    or self.exam:is_slow(link.seconds, self.typical[link.class] or math.huge)
end

---@return table<integer, string> suspects the class in which all of a rank's links are slow
---@return table<integer, number> shares of each rank's links that are slow, in its worse class
function Test:find_suspects()
  local suspects, shares = {}, {}
  for _, class in ipairs { "near", "far" } do
    local times, all, slow = {}, {}, {}
    for _, link in ipairs(self:list()) do
      times[#times + 1] = link.class == class and link.seconds or nil
    end
    self.typical[class] = self.exam.typical(times)
    for _, link in ipairs(self:list()) do
      for _, rank in ipairs(link.class == class and link or {}) do
        all[rank], slow[rank] =
          (all[rank] or 0) + 1, (slow[rank] or 0) + (self:is_slow(link) and 1 or 0)
      end
    end
    for rank, count in pairs(all) do
      shares[rank] = math.max(shares[rank] or 0, slow[rank] / count)
      if slow[rank] == count and count > 1 then
        suspects[rank] = class
      end
    end
  end
  return suspects, shares
end

---Pairs each suspect with the best partner that is free, and any other slow link with itself.
---@return table<integer, integer> partners
---@return table<integer, string> suspects
function Test:plan_retries()
  local partners, suspects, shares = {}, self:find_suspects()
  for rank, class in pairs(suspects) do
    local best, least = nil, math.huge
    for _, other in ipairs((self.retries[rank] or 0) < TRIES and self.exam.present or {}) do
      local link = not suspects[other] and not partners[other] and self:link(rank, other)
      local doubt = link and link.class == class and link.tries + (shares[other] or 0) or math.huge
      best, least = doubt < least and other or best, math.min(doubt, least)
    end
    if best then
      partners[rank], partners[best] = best, rank
    end
  end
  for _, link in ipairs(self:list()) do
    local a, b = link[1], link[2]
    if
      link.tries <= TRIES
      and self:is_slow(link)
      and not (suspects[a] or suspects[b] or partners[a] or partners[b])
    then
      partners[a], partners[b] = b, a
    end
  end
  return partners, suspects
end

function Test:retry()
  for _ = 1, MOST_EXTRA_ROUNDS do
    local partners, suspects = self:plan_retries()
    if not next(partners) then
      return
    end
    self:run_round("links, trying suspects again", partners, CALLS_IN_A_RETRY)
    for rank in pairs(suspects) do
      self.retries[rank] = (self.retries[rank] or 0) + (partners[rank] and 1 or 0)
    end
  end
end

---@param ranks integer[]
---@param what string
---@param link distrun.CheckedLink
function Test:report(ranks, what, link)
  if link.seconds == math.huge then
    self.exam:find(ranks, "link", "%s nothing: %s", what, link.failure)
  else
    self.exam:find_slow(
      ranks,
      "link",
      what,
      self.exam.options.message --[[@as integer]],
      link.seconds,
      self.typical[link.class]
    )
  end
end

---A suspect that no good partner was left for is named too.
function Test:blame_slowness()
  local suspects, best = self:find_suspects(), {}
  for _, link in ipairs(self:list()) do
    for _, rank in ipairs(link) do
      local counts = suspects[rank] == link.class and self:is_slow(link)
      best[rank] = counts and (not best[rank] or link.seconds < best[rank].seconds) and link
        or best[rank]
    end
    if
      link.tries > TRIES
      and self:is_slow(link)
      and not (suspects[link[1]] or suspects[link[2]])
    then
      self:report({ link[1], link[2] }, "the link between them carries", link)
      self.exam:dismiss(link[1])
      self.exam:dismiss(link[2])
    end
  end
  for rank, link in pairs(best) do
    self:report(
      { rank },
      link.class == "far" and "its links to other hosts carry" or "its links carry",
      link
    )
    self.exam:dismiss(rank)
  end
end

---@param exam distrun.Examination
return function(exam)
  local test =
    setmetatable({ exam = exam, links = {}, typical = {}, wrong = {}, retries = {} }, Test)
  test:run_tournament()
  test:blame_wrong_data()
  test:retry()
  test:blame_wrong_data()
  test:blame_slowness()
  for _, link in pairs(test.links) do
    local gbps = exam.options.message / link.seconds / 1e9
    exam.links[#exam.links + 1] = link.tries > 0 and { ranks = { link[1], link[2] }, gbps = gbps }
      or nil
  end
end
