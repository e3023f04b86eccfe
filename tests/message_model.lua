-- A seeded model test of tags, receives from any rank and cancelling. Every rank posts random sends and
-- receives, and cancels some. Afterwards the messages that were received must be exactly those whose
-- sends succeeded, each once, and for each sender and tag in their order.
--   distrun -n 4 tests/message_model.lua SEED ROUNDS
local dist = require "distrun"

local TAGS, CALLS = 3, 12
local me, size = dist.rank(), dist.world_size()
math.randomseed(tonumber(arg[1]) * 100 + me)

-- Tag 0 has objects, tag 1 small tensors, and tag 2 tensors that need more than one step.
local function post_send(to, tag, number)
  local options = { async = true, tag = tag }
  if tag == 0 then
    return dist.send_object(number, to, options)
  end
  return dist.send(dist.full(tag == 1 and 1 or 5000, number), to, options)
end

local function post_receive(from, tag)
  local options = { async = true, tag = tag }
  if tag == 0 then
    return dist.recv_object(from, options)
  end
  return dist.recv(dist.zeros(tag == 1 and 1 or 5000), from, options)
end

local function note(lists, from, to, tag, number)
  local key = ("%d to %d with tag %d"):format(from, to, tag)
  lists[key] = lists[key] or {}
  table.insert(lists[key], number)
end

local sent, received, counts = {}, {}, { matched = 0, cancelled = 0 }
local function settle(call)
  local ok, value, sender = pcall(call.work.wait, call.work)
  assert(ok ~= call.is_cancelled, tostring(value))
  counts[ok and "matched" or "cancelled"] = counts[ok and "matched" or "cancelled"] + 1
  if not ok then
    assert(value.kind == "interrupted" and value:find "cancelled", value)
  elseif call.number then
    note(sent, me, call.peer, call.tag, call.number)
  else
    assert((sender ~= nil) == (call.peer == dist.ANY))
    assert(call.tag == 0 or value:min() == value:max())
    note(received, sender or call.peer, me, call.tag, call.tag == 0 and value or value:max())
  end
end

for round = 1, tonumber(arg[2]) do
  local calls, works = {}, {}
  for i = 1, CALLS do
    local call = { peer = math.random(size) - 1, tag = math.random(TAGS) - 1, is_cancelled = false }
    if math.random(2) == 1 then
      call.number = round * CALLS + i
      call.work = post_send(call.peer, call.tag, call.number)
    else
      -- A named receive may overtake one from any rank, so each round has one kind on a tag.
      call.peer = (round + call.tag) % 2 == 0 and dist.ANY or call.peer
      call.work = post_receive(call.peer, call.tag)
    end
    calls[i], works[i] = call, call.work
    local victim = math.random(4) == 1 and calls[math.random(i)]
    if victim and victim.work:cancel() then
      victim.is_cancelled = true
    end
  end
  pcall(dist.wait_any, works, { timeout = math.random() * 1e-3 })
  if round % 3 == 0 then
    dist.barrier()
  end
  for i = CALLS, 1, -1 do
    calls[i].is_cancelled = calls[i].work:cancel() or calls[i].is_cancelled
  end
  for _, call in ipairs(calls) do
    settle(call)
  end
end

local function merge(lists)
  local all = {}
  for _, each in ipairs(dist.all_gather_object(lists)) do
    for key, numbers in pairs(each) do
      all[#all + 1] = key .. ": " .. table.concat(numbers, " ")
    end
  end
  table.sort(all)
  return table.concat(all, "\n")
end

local all_sent, all_received = merge(sent), merge(received)
assert(all_sent == all_received, ("sent:\n%s\nreceived:\n%s"):format(all_sent, all_received))
local matched, cancelled = dist.all_reduce(counts.matched), dist.all_reduce(counts.cancelled)
if me == 0 then
  print(("%d matched, %d cancelled"):format(matched, cancelled))
end
