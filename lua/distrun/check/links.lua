-- The `link` test of a check. A collective runs at the pace of its slowest member, so its time does not
-- show which member is slow. This test therefore measures links in rounds of disjoint pairs. It repeats
-- what looks slow, until it is clear whether the cause is a rank, one link, or only noise.
--
-- A suspect is a rank whose links of one class are all slow. For example, if the links 0-1, 1-2 and 1-3
-- are slow, then rank 1 is a suspect, and it is tried again with good partners. If only 0-1 is slow,
-- then nobody is a suspect, and that link is tried again.
local dist = require "distrun"
local lists = require "distrun.util.lists"
local measure_pair = require "distrun.check.pair"

---@alias distrun.LinkClass "near"|"far" within one host, or between two; each has its own typical time

---@class distrun.CheckedLink
---@field ranks integer[] the two ranks, the lower one first
---@field class distrun.LinkClass
---@field seconds number the best time; math.huge if the link has never worked
---@field tries integer
---@field failure? string the failure in the latest try

---@class distrun.LinkTest
---@field session distrun.CheckSession
---@field links table<string, distrun.CheckedLink>
---@field typical table<distrun.LinkClass, number> in seconds
---@field wrong {receiver: integer, sender: integer}[] the wrong data that is not yet a finding
---@field retries table<integer, integer> by rank: how often it was tried again as a suspect
local LinkTest = {}
LinkTest.__index = LinkTest

local RETRIES = 3 -- for each suspect, and for each other slow link
local MOST_RETRY_ROUNDS = 12
local CALLS = 12
local CALLS_IN_A_RETRY = 60

---@param counts table<integer, integer>
---@param rank integer
local function increment(counts, rank)
  counts[rank] = (counts[rank] or 0) + 1
end

---The record of the link between two ranks, which is made at first use.
---@param a integer
---@param b integer
---@return distrun.CheckedLink
function LinkTest:link(a, b)
  a, b = math.min(a, b), math.max(a, b)
  local key = ("%06d %06d"):format(a, b) -- padded, so that `pairs` gives the links in rank order
  if not self.links[key] then
    local ranks = self.session.ranks
    local class = ranks[a + 1].node == ranks[b + 1].node and "near" or "far"
    self.links[key] = { ranks = { a, b }, class = class, seconds = math.huge, tries = 0 }
  end
  return self.links[key]
end

---Measures disjoint pairs of ranks at the same time.
---@param title string
---@param partners table<integer, integer> has each pair in both directions
---@param calls integer
function LinkTest:run_round(title, partners, calls)
  local answers = self.session:step("link", title, function()
    local partner = partners[dist.rank()]
    return partner and measure_pair(partner, self.session.options, calls)
  end)
  for a, b in pairs(partners) do
    if answers[a] and answers[a].is_wrong then
      table.insert(self.wrong, { receiver = a, sender = b })
    end
    if a < b and answers[a] and answers[b] then
      local link = self:link(a, b)
      local seconds = math.max(answers[a].seconds or math.huge, answers[b].seconds or math.huge)
      link.seconds = math.min(link.seconds, seconds)
      link.tries = link.tries + 1
      link.failure = answers[a].failure or answers[b].failure
    end
  end
end

---Runs a round-robin tournament, in which each rank meets each other rank once. If that takes more
---rounds than the options allow, evenly spaced rounds of the tournament are run.
---
---The ranks stand in a circle of odd length. In round s, positions i and j are partners if i + j equals
---s modulo that length. One position is then its own partner. With an even number of ranks it meets
---the last rank, which stands outside the circle, and with an odd number it rests.
function LinkTest:run_tournament()
  local session = self.session
  local entrants = session:copy_active()
  if #entrants < 2 then
    return
  end
  local circle = #entrants % 2 == 1 and #entrants or #entrants - 1
  local rounds = math.min(circle, session.options.rounds)
  for round = 1, rounds do
    local sum = math.floor((round - 1) * circle / rounds)
    local partners = {}
    for i = 0, circle - 1 do
      local j = (sum - i) % circle
      if j == i then
        j = circle
      end
      local a, b = entrants[i + 1], entrants[j + 1]
      if b and session:is_active(a) and session:is_active(b) then
        partners[a], partners[b] = b, a
      end
    end
    self:run_round(("links, round %d of %d"):format(round, rounds), partners, CALLS)
  end
end

---Makes findings of wrong data, which is never noise. The sender is blamed if it has sent wrong data
---more often than the receiver has got any. Otherwise the receiver is blamed.
function LinkTest:blame_wrong_data()
  local sent, received = {}, {}
  for _, each in ipairs(self.wrong) do
    increment(sent, each.sender)
    increment(received, each.receiver)
  end
  local messages = {}
  for _, each in ipairs(self.wrong) do
    local sender, receiver = each.sender, each.receiver
    if sent[sender] > received[receiver] then
      messages[sender] = ("%d of its partners got wrong data from it"):format(sent[sender])
    else
      messages[receiver] = ("got wrong data from %d of its partners"):format(received[receiver])
    end
  end
  for rank, message in pairs(messages) do
    self.session:add_finding({ rank }, "link", "%s", message)
    self.session:exclude(rank)
  end
  self.wrong = {}
end

---@return distrun.CheckedLink[] links the links between active ranks that have been tried
function LinkTest:measured_links()
  local is_active = {}
  for _, rank in ipairs(self.session.active) do
    is_active[rank] = true
  end
  local list = {}
  for _, link in pairs(self.links) do
    if link.tries > 0 and is_active[link.ranks[1]] and is_active[link.ranks[2]] then
      list[#list + 1] = link
    end
  end
  return list
end

---@param link distrun.CheckedLink
---@return boolean
function LinkTest:is_slow(link)
  return link.seconds == math.huge
    or self.session:is_slow(link.seconds, self.typical[link.class] or math.huge)
end

---Updates the typical times, and finds the suspects. A suspect needs at least two slow links, because
---one slow link does not show which of its ends is at fault.
---@return table<integer, distrun.LinkClass> suspects for each suspect, the class of its slow links
---@return table<integer, number> slow_shares by rank: the share of slow links in its worse class
function LinkTest:find_suspects()
  local suspects, slow_shares = {}, {}
  for _, class in ipairs { "near", "far" } do
    local links = lists.filter(self:measured_links(), function(link)
      return link.class == class
    end)
    self.typical[class] = self.session.typical_time(lists.pluck(links, "seconds"))
    local all, slow = {}, {}
    for _, link in ipairs(links) do
      for _, rank in ipairs(link.ranks) do
        increment(all, rank)
        if self:is_slow(link) then
          increment(slow, rank)
        end
      end
    end
    for rank, count in pairs(all) do
      slow_shares[rank] = math.max(slow_shares[rank] or 0, (slow[rank] or 0) / count)
      if slow[rank] == count and count > 1 then
        suspects[rank] = class
      end
    end
  end
  return suspects, slow_shares
end

---Chooses a partner for a suspect: the free rank that it has met least often, and among those the one
---with the smallest share of slow links.
---@param rank integer the suspect
---@param suspects table<integer, distrun.LinkClass>
---@param slow_shares table<integer, number>
---@param partners table<integer, integer> the pairs that the round has so far
---@return integer? partner
function LinkTest:choose_partner(rank, suspects, slow_shares, partners)
  local best, least_cost = nil, math.huge
  for _, other in ipairs(self.session.active) do
    if not suspects[other] and not partners[other] then
      local link = self:link(rank, other)
      local cost = link.tries + (slow_shares[other] or 0)
      if link.class == suspects[rank] and cost < least_cost then
        best, least_cost = other, cost
      end
    end
  end
  return best
end

---Plans a round that gives each suspect a good partner, and measures the other slow links again.
---@return table<integer, integer> partners
---@return table<integer, distrun.LinkClass> suspects
function LinkTest:plan_retries()
  local suspects, slow_shares = self:find_suspects()
  local partners = {}
  for rank in pairs(suspects) do
    if (self.retries[rank] or 0) < RETRIES then
      local partner = self:choose_partner(rank, suspects, slow_shares, partners)
      if partner then
        partners[rank], partners[partner] = partner, rank
      end
    end
  end
  for _, link in ipairs(self:measured_links()) do
    local a, b = link.ranks[1], link.ranks[2]
    local are_free = not (suspects[a] or suspects[b] or partners[a] or partners[b])
    if are_free and link.tries <= RETRIES and self:is_slow(link) then
      partners[a], partners[b] = b, a
    end
  end
  return partners, suspects
end

function LinkTest:retry()
  for _ = 1, MOST_RETRY_ROUNDS do
    local partners, suspects = self:plan_retries()
    if not next(partners) then
      return
    end
    self:run_round("links, trying suspects again", partners, CALLS_IN_A_RETRY)
    for rank in pairs(suspects) do
      if partners[rank] then
        increment(self.retries, rank)
      end
    end
  end
end

---Adds a finding about a slow or broken link, and excludes the ranks that it blames.
---@param ranks integer[]
---@param what string the start of the message, like "its links carry"
---@param link distrun.CheckedLink
function LinkTest:blame(ranks, what, link)
  local session = self.session
  if link.seconds == math.huge then
    session:add_finding(ranks, "link", "%s nothing: %s", what, link.failure)
  else
    local bytes = session.options.message --[[@as integer]]
    session:add_slow_finding(ranks, "link", what, bytes, link.seconds, self.typical[link.class])
  end
  for _, rank in ipairs(ranks) do
    session:exclude(rank)
  end
end

---Makes findings of what is still slow after the retries. Every suspect is blamed, even one for which
---no good partner was left. Its finding shows the fastest of its slow links.
function LinkTest:blame_slowness()
  local suspects = self:find_suspects()
  local fastest = {} ---@type table<integer, distrun.CheckedLink> by suspect
  for _, link in ipairs(self:measured_links()) do
    if self:is_slow(link) then
      for _, rank in ipairs(link.ranks) do
        local is_faster = not fastest[rank] or link.seconds < fastest[rank].seconds
        if suspects[rank] == link.class and is_faster then
          fastest[rank] = link
        end
      end
      local a, b = link.ranks[1], link.ranks[2]
      if link.tries > RETRIES and not suspects[a] and not suspects[b] then
        self:blame({ a, b }, "the link between them carries", link)
      end
    end
  end
  for rank, link in pairs(fastest) do
    local what = link.class == "far" and "its links to other hosts carry" or "its links carry"
    self:blame({ rank }, what, link)
  end
end

---@param session distrun.CheckSession
return function(session)
  local test = setmetatable(
    { session = session, links = {}, typical = {}, wrong = {}, retries = {} },
    LinkTest
  )
  test:run_tournament()
  test:blame_wrong_data()
  test:retry()
  test:blame_wrong_data()
  test:blame_slowness()
  for _, link in pairs(test.links) do
    if link.tries > 0 then
      local gbps = session.options.message / link.seconds / 1e9
      table.insert(session.links, { ranks = link.ranks, gbps = gbps })
    end
  end
end
