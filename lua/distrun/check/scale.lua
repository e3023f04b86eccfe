-- The `scale` test of a check: it times an all_reduce over the whole world, and over each rail. A rail is
-- the ranks that have the same position on their hosts, which on most fabrics share their switches.
local dist = require "distrun"
local lists = require "distrun.util.lists"

---@class distrun.ScaleResult
---@field name string "world", or like "rail 3"
---@field size integer how many ranks took part
---@field gbps number the bus bandwidth

local CALLS = { quick = 4, full = 50 }
local RETRIES = 3

---@param members integer[]
---@param options distrun.CheckOptions
---@return {seconds: number, is_wrong: boolean}
local function measure(members, options)
  local group = assert(dist.new_group(members))
  local input = dist.ones(math.floor(options.message / 4))
  local output, best = input:clone(), math.huge
  for _ = 1, CALLS[options.level] do
    dist.synchronize()
    local started = dist.now()
    group:all_reduce(input, { out = output, timeout = options.timeout })
    dist.synchronize()
    best = math.min(best, dist.now() - started)
  end
  group:free()
  return { seconds = best, is_wrong = output:min() ~= #members or output:max() ~= #members }
end

---Times disjoint sets of ranks at once. Each set keeps the best of its `seconds`.
---@param session distrun.CheckSession
---@param sets {name: string, members: integer[], seconds: number?}[]
local function time_sets(session, sets)
  local answers = session:step("scale", "timing " .. sets[1].name, function()
    for _, set in ipairs(sets) do
      if lists.index_of(set.members, dist.rank()) then
        return measure(set.members, session.options)
      end
    end
    return nil
  end)
  for _, set in ipairs(sets) do
    local seconds, failed, is_whole = 0, nil, true
    for _, rank in ipairs(set.members) do
      local answer = answers[rank] or {}
      seconds = math.max(seconds, answer.seconds or math.huge)
      failed, is_whole = failed or answer.failure and answer, is_whole and answers[rank] ~= nil
      if answer.is_wrong then
        session:add_finding({ rank }, "scale", "got a wrong sum in %s", set.name)
      end
    end
    if failed and is_whole then -- Otherwise a rank that was lost explains it, and has its finding.
      local culprits = failed.culprits[1] and failed.culprits or set.members
      session:add_finding(culprits, "scale", "%s", failed.failure)
    end
    set.seconds = math.min(seconds, set.seconds or math.huge)
  end
end

---@param session distrun.CheckSession
---@return {name: string, members: integer[]}[] rails none if a rail would be the world, or one rank
local function list_rails(session)
  local rails, counts = {}, {}
  for _, rank in ipairs(session.ranks) do
    local node = rank.node or -1
    local position = (counts[node] or 0) + 1
    counts[node] = position
    rails[position] = rails[position] or { name = "rail " .. position - 1, members = {} }
    if session:is_active(rank.rank) then
      table.insert(rails[position].members, rank.rank)
    end
  end
  return lists.filter(rails, function(rail)
    return #rail.members > 1 and #rail.members < #session.active
  end)
end

---@param session distrun.CheckSession
---@param set {members: integer[]}
---@return number bytes that cross each member's link
local function bus_bytes(session, set)
  return session.options.message * 2 * (#set.members - 1) / #set.members
end

---@param session distrun.CheckSession
---@param rails {name: string, members: integer[], seconds: number}[]
local function time_rails(session, rails)
  time_sets(session, rails)
  local typical = assert(session.typical_time(lists.pluck(rails, "seconds")))
  for _, rail in ipairs(rails) do
    for try = 0, RETRIES do
      if rail.seconds == math.huge or not session:is_slow(rail.seconds, typical) then
        break
      elseif try < RETRIES then
        time_sets(session, { rail })
      else
        local what, bytes = rail.name .. " carries", bus_bytes(session, rail)
        session:add_slow_finding(rail.members, "scale", what, bytes, rail.seconds, typical)
      end
    end
  end
end

---@param session distrun.CheckSession
return function(session)
  if #session.active < 2 then
    return
  end
  local world = { name = "world", members = session:copy_active() }
  time_sets(session, { world })
  local rails = list_rails(session)
  if rails[1] then
    time_rails(session, rails)
  end
  for _, set in ipairs { world, unpack(rails) } do
    local gbps = bus_bytes(session, set) / set.seconds / 1e9
    if gbps > 0 then
      table.insert(session.scale, { name = set.name, size = #set.members, gbps = gbps })
    end
  end
end
