-- Making sure that the members of a group mean the same, before they act on it.
local constructors = require "distrun.util.tensor"
local failure = require "distrun.util.failure"
local native = require "distrun.native"
local ranks = require "distrun.util.ranks"

local HOST_REALS, MAX = { dtype = "f64", device = "cpu" }, { op = "max" }

---Raises a mismatch, unless all the texts are equal.
---@param group distrun.Group
---@param call string
---@param texts string[] each member's
local function compare(group, call, texts)
  local by_rank, members = {}, group:ranks()
  for i, text in ipairs(texts) do
    by_rank[members[i]] = text
  end
  local culprits, words = ranks.find_minority(by_rank), {}
  if not culprits[1] then
    return
  end
  for i, side in ipairs(ranks.fold(by_rank)) do
    words[i] = ("%s gave %s"):format(ranks.label(side.ranks), side.text)
  end
  local message = ("ranks disagree on %s: %s"):format(call, table.concat(words, "; "))
  error(
    failure.new { kind = "mismatch", ranks = culprits, message = message, location = native.locate() },
    0
  )
end

---The same for this member's text. Only a digest travels, unless they differ.
---@param group distrun.Group
---@param call string
---@param text string
---@param written? string the call as the user has written it
return function(group, call, text, written)
  local digest = tonumber(native.digest(call .. text):sub(-12), 16)
  local own = constructors.tensor({ digest, -digest }, HOST_REALS)
  local ok, extremes = failure.pass(group.all_reduce, group, own, MAX)
  if not ok then
    for _, field in ipairs(failure.is(extremes) and { "message", "summary" } or {}) do
      local words = "all ranks of the mesh must call %s: %s"
      extremes[field] = words:format(written or call, rawget(extremes, field) or extremes.message)
    end
    error(extremes, 0)
  end
  if extremes:sum() ~= 0 then
    compare(group, call, group:all_gather_object(("%s(%s)"):format(call, text)))
  end
end
