-- One function for each collective. It starts the call that a case describes, and returns a function
-- that finishes it and compares every tensor involved with the reference.
--
-- A case has group, dtype, count (for each rank's part), and optionally op, root, async, uneven,
-- coarse (see the reference), foreign (this rank's tensors are memory from the FFI) and
-- placement: "new", "out" or "in place".
local dist = require "distrun"
local ffi = require "ffi"
local reference = require "conformance.reference"

local calls = {}

local function tensor_of(case, bytes)
  local options = { dtype = case.dtype }
  if not case.foreign then
    return dist.from_bytes(bytes, options)
  end
  local memory = ffi.new("int64_t[?]", #bytes / 8 + 1)
  ffi.copy(memory, bytes, #bytes)
  options.device = "cpu"
  return dist.from_pointer(memory, #bytes / reference.size(case.dtype), options)
end

local function junk(case, count)
  return reference.tile("\165", count * reference.size(case.dtype))
end

local function input_of(case, member, count)
  return reference.input(case.dtype, case.group:ranks()[member + 1], count, case.coarse)
end

local function expect(case, what, tensor, bytes)
  local got = tensor and tensor:bytes()
  local is_rounded = case.coarse and case.op == "avg" and got and bytes
  if
    got ~= bytes
    and not (is_rounded and reference.are_close(case.dtype, got, bytes, dist.world_size()))
  then
    local at = 1
    while got and bytes and got:byte(at) == bytes:byte(at) do
      at = at + 1
    end
    local facts = {}
    for key, value in pairs(case) do
      facts[#facts + 1] = key .. "=" .. tostring(value)
    end
    error(("%s differs from byte %d on: %s"):format(what, at, table.concat(facts, " ")), 0)
  end
end

-- `checks` lists {what, tensor, bytes} for tensors other than the result.
local function finisher(case, started, result, checks)
  return function()
    local got = started
    if case.async then
      got = started:wait()
    end
    expect(case, "the result", got, result)
    for _, check in pairs(checks) do
      expect(case, unpack(check))
    end
  end
end

-- Makes the input and `out`, by the case's placement. In place, the shorter of the two is a view of
-- the longer that starts after `skip` elements. Also returns the checks that hold for any call.
local function arrange(case, bytes, result, skip)
  local size = reference.size(case.dtype)
  local count, result_count = #bytes / size, result and #result / size
  local input = tensor_of(case, bytes)
  if case.placement ~= "in place" or not result then
    local out = result and case.placement == "out" and tensor_of(case, junk(case, result_count))
      or nil
    return input, out, { { "the input", input, bytes }, out and { "out", out, result } }
  elseif count >= result_count then
    return input, input:narrow(skip + 1, result_count), {}
  end
  local out = tensor_of(case, junk(case, result_count))
  return out:narrow(skip + 1, count):copy(input), out, {}
end

local function reduce(case, name, receives)
  local bytes = input_of(case, case.group:rank(), case.count)
  local total =
    reference.reduction(case.dtype, case.op, case.group:ranks(), case.count, case.coarse)
  local input = tensor_of(case, bytes)
  local out = case.placement ~= "in place" and tensor_of(case, junk(case, case.count)) or nil
  local options =
    { op = case.op, out = out, async = case.async, root = name == "reduce" and case.root or nil }
  local untouched = out and junk(case, case.count) or bytes
  local checks = { { "the input", input, receives and not out and total or bytes } }
  return finisher(
    case,
    case.group[name](case.group, input, options),
    receives and total or untouched,
    checks
  )
end

function calls.all_reduce(case)
  return reduce(case, "all_reduce", true)
end

function calls.reduce(case)
  return reduce(case, "reduce", case.group:rank() == case.root)
end

function calls.reduce_scatter(case)
  local group, skip = case.group, case.group:rank() * case.count
  local whole = case.count * group:size()
  local total = reference.reduction(case.dtype, case.op, group:ranks(), whole, case.coarse)
  local result = reference.slice(case.dtype, total, skip, case.count)
  local input, out, checks = arrange(case, input_of(case, group:rank(), whole), result, skip)
  return finisher(
    case,
    group:reduce_scatter(input, { op = case.op, out = out, async = case.async }),
    result,
    checks
  )
end

-- Rank 0's result of an exscan has a test of its own.
for name, own in pairs { scan = 1, exscan = 0 } do
  calls[name] = function(case)
    local group, op = case.group, case.op ~= "avg" and case.op or "sum"
    local before = { unpack(group:ranks(), 1, group:rank() + own) }
    local input = tensor_of(case, input_of(case, group:rank(), case.count))
    local out = case.placement ~= "in place" and tensor_of(case, junk(case, case.count)) or nil
    local started = group[name](group, input, { op = op, out = out, async = case.async })
    if not before[1] then
      return function()
        return case.async and started:wait()
      end
    end
    return finisher(case, started, reference.prefix(case.dtype, op, before, case.count), {})
  end
end

function calls.broadcast(case)
  local input = tensor_of(case, input_of(case, case.group:rank(), case.count))
  local result = input_of(case, case.root, case.count)
  local started = case.group:broadcast(input, { root = case.root, async = case.async })
  return finisher(case, started, result, { { "the tensor", input, result } })
end

-- How many elements one member has for another. Uneven cases include empty parts.
local function share(case, from, to)
  return case.uneven and math.floor(case.count * ((from * 2 + to + 1) % 3) / 2) or case.count
end

local function gather(case, name, receives)
  local group = case.group
  local parts, counts = {}, {}
  local skip = 0
  for member = 0, group:size() - 1 do
    counts[member + 1] = share(case, member, 0)
    parts[member + 1] = input_of(case, member, counts[member + 1])
    if member < group:rank() then
      skip = skip + counts[member + 1]
    end
  end
  local result = receives and table.concat(parts) or nil
  local input, out, checks = arrange(case, parts[group:rank() + 1], result, skip)
  local options = { out = out, async = case.async, counts = case.uneven and counts or nil }
  options.root = name == "gather" and case.root or nil
  return finisher(case, group[name](group, input, options), result, checks)
end

function calls.all_gather(case)
  return gather(case, "all_gather", true)
end

function calls.gather(case)
  return gather(case, "gather", case.group:rank() == case.root)
end

function calls.scatter(case)
  local group, skip = case.group, case.group:rank() * case.count
  local whole = input_of(case, case.root, case.count * group:size())
  local result = reference.slice(case.dtype, whole, skip, case.count)
  local input, out, checks = arrange(case, whole, result, skip)
  local options = { root = case.root, out = out, async = case.async }
  return finisher(
    case,
    group:scatter(group:rank() == case.root and input or nil, options),
    result,
    checks
  )
end

function calls.all_to_all(case)
  local group, me = case.group, case.group:rank()
  local send_counts, recv_counts, parts = {}, {}, {}
  local total = 0
  for peer = 0, group:size() - 1 do
    local skip = 0
    for earlier = 0, me - 1 do
      skip = skip + share(case, peer, earlier)
    end
    local count = share(case, peer, me)
    parts[peer + 1] = reference.slice(case.dtype, input_of(case, peer, skip + count), skip, count)
    send_counts[peer + 1], recv_counts[peer + 1] = share(case, me, peer), count
    total = total + send_counts[peer + 1]
  end
  local result = table.concat(parts)
  local input, out, checks = arrange(case, input_of(case, me, total), result, 0)
  local options =
    { out = out, async = case.async, send_counts = case.uneven and send_counts or nil }
  options.recv_counts = case.uneven and case.placement == "out" and recv_counts or nil
  return finisher(case, group:all_to_all(input, options), result, checks)
end

-- Sends around a ring. `case.root` is the distance to the receiver.
function calls.sendrecv(case)
  local group = case.group
  local to, from =
    (group:rank() + case.root) % group:size(), (group:rank() - case.root) % group:size()
  local result = input_of(case, from, case.count)
  local input, into, checks = arrange(case, input_of(case, group:rank(), case.count), result, 0)
  into = into or tensor_of(case, junk(case, case.count))
  return finisher(
    case,
    group:sendrecv(
      input,
      to,
      into,
      case.is_from_any and dist.ANY or from,
      { async = case.async, tag = case.tag }
    ),
    result,
    checks
  )
end

-- The same from any rank. Each distance has its own tag, so that only one sender can match.
function calls.sendrecv_any(case)
  case.is_from_any, case.tag = true, 1 + case.root % case.group:size()
  return calls.sendrecv(case)
end

-- Sends from the root to the member after it, unless the group has only one member.
function calls.send(case)
  local group, to = case.group, (case.root + 1) % case.group:size()
  local bytes, options = input_of(case, case.root, case.count), { async = case.async }
  if to ~= case.root and group:rank() == case.root then
    return finisher(case, group:send(tensor_of(case, bytes), to, options), bytes, {})
  elseif to ~= case.root and group:rank() == to then
    return finisher(
      case,
      group:recv(tensor_of(case, junk(case, case.count)), case.root, options),
      bytes,
      {}
    )
  end
  return function() end
end

function calls.barrier(case)
  return finisher(case, case.group:barrier { async = case.async }, nil, {})
end

return calls
