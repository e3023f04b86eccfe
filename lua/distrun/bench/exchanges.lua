-- The cases of a benchmark that are made of several sends. Each function gives what a rank is to time,
-- and how many messages one after another that stands for.
local constructors = require "distrun.util.tensor_metatable"

local exchanges = {}

local DEFAULT_WINDOW = 64

-- luacheck: push no max line length
---@alias distrun.Exchange fun(case: distrun.BenchCase, group: distrun.Group, input: distrun.Tensor, output: distrun.Tensor): function, integer
-- luacheck: pop

---Each even rank is paired with the next.
---@param group distrun.Group
---@return integer? partner nil for the last of an odd number
function exchanges.find_partner(group)
  local partner = bit.bxor(group:rank(), 1)
  return partner < group:size() and partner or nil
end

---A message there and one back, as in osu_latency.
---@type distrun.Exchange
function exchanges.ping_pong(_, group, input, output)
  local partner, is_first = exchanges.find_partner(group), group:rank() % 2 == 0
  return function()
    if partner and is_first then
      group:send(input, partner)
      group:recv(output, partner)
    elseif partner then
      group:recv(output, partner)
      group:send(input, partner)
    end
  end,
    2
end

---A window of messages in flight, and then an acknowledgement, as in osu_bw.
---@type distrun.Exchange
function exchanges.stream(case, group, input, output)
  local partner, is_sender = exchanges.find_partner(group), group:rank() % 2 == 0
  local window, works, async = case.window or DEFAULT_WINDOW, {}, { async = true }
  local acknowledgement = constructors.zeros(1)
  return function()
    if not partner then
      return
    end
    for i = 1, window do
      works[i] = is_sender and group:send(input, partner, async)
        or group:recv(output, partner, async)
    end
    for _, work in ipairs(works) do
      work:wait()
    end
    (is_sender and group.recv or group.send)(group, acknowledgement, partner)
  end,
    window
end

---An all_gather in which a rank swaps all that it has with a partner in each dimension.
---@type distrun.Exchange
function exchanges.hypercube(case, group, input, output)
  local rank = group:rank()
  local function parts_around(member, width)
    return output:narrow((member - member % width) * case.count + 1, width * case.count)
  end
  return function()
    parts_around(rank, 1):copy(input)
    local width = 1
    while width < group:size() do
      local partner = bit.bxor(rank, width)
      group:sendrecv(parts_around(rank, width), partner, parts_around(partner, width), partner)
      width = width * 2
    end
  end,
    1
end

return exchanges
