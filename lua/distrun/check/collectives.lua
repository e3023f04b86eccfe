-- Collectives over all the good ranks together should give the right answers.
local dist = require "distrun"
local lazy = require "distrun.util.lazy"

local ranks = lazy "distrun.util.ranks"

local ELEMENTS, TRIES = 2 ^ 16, 3
local WHOLE = { dtype = "i32" }

---Rank r gives r plus the numbers from 0, in one row for each member.
---@param members integer[]
---@param timeout number
---@return {wrong: string[]}
local function run(members, timeout)
  local group = assert(dist.new_group(members))
  local size, own, width = #members, group:rank(), math.ceil(ELEMENTS / #members)
  local function rows(first, step, factor)
    local made = dist.empty({ size, width }, WHOLE)
    for i = 1, size do
      made:narrow(i, 1):copy(dist.arange(width, WHOLE):mul(factor):add(first + (i - 1) * step))
    end
    return made
  end
  local input, total, options = rows(own, width, 1), size * (size - 1) / 2, { timeout = timeout }
  local sum = rows(total, width * size, size)
  local is_right = {
    all_reduce = group:all_reduce(input:clone(), options):equal(sum),
    broadcast = group:broadcast(input:clone(), options):equal(rows(0, width, 1)),
    all_gather = group:all_gather(input:narrow(1, 1), options):equal(rows(0, 1, 1)),
    reduce_scatter = group:reduce_scatter(input, options):equal(sum:narrow(own + 1, 1)),
    all_to_all = group:all_to_all(input, options):equal(rows(own * width, 1, 1)),
  }
  group:free()
  local wrong = {}
  for name, right in pairs(is_right) do
    wrong[#wrong + 1] = not right and name or nil
  end
  return { wrong = wrong }
end

---@param exam distrun.Examination
return function(exam)
  for try = 1, exam.present[1] and TRIES or 0 do
    local members, texts, failure = table.move(exam.present, 1, #exam.present, 1, {}), {}, nil
    for rank, answer in
      pairs(exam:step("collectives", "testing collectives", function()
        return run(members, exam.options.timeout --[[@as number]])
      end))
    do
      texts[rank] = answer.wrong and answer.wrong[1] and table.concat(answer.wrong, ", ") or nil
      failure = failure or answer.failure and answer
    end
    for _, side in ipairs(ranks.fold(texts)) do
      exam:find(side.ranks, "collectives", "got a wrong result from %s", side.text)
    end
    local has_culprit = #exam.present < #members -- so the rest deserve another try
    if failure and (not has_culprit or try == TRIES) then
      exam:find(
        failure.culprits[1] and failure.culprits or members,
        "collectives",
        "%s",
        failure.failure
      )
    end
    if not (failure and has_culprit) then
      return
    end
  end
end
