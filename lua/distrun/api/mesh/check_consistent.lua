-- Checks that all members of a group have given the same arguments to a call, before they act on them.
local constructors = require "distrun.util.tensor_metatable"
local failure = require "distrun.util.failure"
local native = require "distrun.native"
local ranks = require "distrun.util.ranks"

local CPU_F64 = { dtype = "f64", device = "cpu" }
local MAX = { op = "max" }

---Raises a mismatch, unless all the texts are equal.
---@param group distrun.Group
---@param call string
---@param texts string[] by member
local function compare(group, call, texts)
  local by_rank, members = {}, group:ranks()
  for i, text in ipairs(texts) do
    by_rank[members[i]] = text
  end
  local culprits = ranks.find_minority(by_rank)
  if #culprits == 0 then
    return
  end
  local words = {}
  for i, side in ipairs(ranks.fold(by_rank)) do
    words[i] = ("%s gave %s"):format(ranks.label(side.ranks), side.text)
  end
  local message = ("ranks disagree on %s: %s"):format(call, table.concat(words, "; "))
  error(
    failure.new { kind = "mismatch", ranks = culprits, message = message, location = native.locate() },
    0
  )
end

---Raises a mismatch on every member, unless all members give the same text. Only a digest of the text
---is sent, unless the digests differ.
---@param group distrun.Group
---@param call string
---@param text string describes this member's arguments
---@param public_call? string the function that the user has called, if that is not `call`
return function(group, call, text, public_call)
  local digest = tonumber(native.digest(call .. text):sub(-12), 16)
  -- One all_reduce gives both the largest digest and the negative of the smallest. Their sum is 0 only
  -- if all digests are equal.
  local own = constructors.tensor({ digest, -digest }, CPU_F64)
  local ok, extremes = failure.pass(group.all_reduce, group, own, MAX)
  if not ok then
    local err = extremes
    if failure.is(err) then -- the user never called this all_reduce, so name the user's call
      local prefix = ("all ranks of the mesh must call %s: "):format(public_call or call)
      err.message = prefix .. err.message
      err.summary = prefix .. (err.summary or err.message)
    end
    error(err, 0)
  end
  if extremes:sum() ~= 0 then
    compare(group, call, group:all_gather_object(("%s(%s)"):format(call, text)))
  end
end
