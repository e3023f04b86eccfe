-- The `collectives` test of a check: collectives over all the ranks that are still active must give the
-- right results.
local dist = require "distrun"
local ranks = require "distrun.util.ranks"

local ELEMENTS = 2 ^ 16
local TRIES = 3
local I32 = { dtype = "i32" }

---Runs five collectives, and checks this rank's results. The input of member r has one row for each
---member, and holds the numbers r, r + 1, r + 2 and so on.
---@param members integer[]
---@param timeout number
---@return {wrong: string[]} answer the collectives whose result was wrong
local function run(members, timeout)
  local group = assert(dist.new_group(members))
  local size, own = #members, group:rank()
  local width = math.ceil(ELEMENTS / size)
  -- A matrix that starts at `first`, and rises by `row_step` downwards and by `column_step` across.
  local function matrix(first, row_step, column_step)
    local made = dist.empty({ size, width }, I32)
    for i = 1, size do
      made
        :narrow(i, 1)
        :copy(dist.arange(width, I32):mul(column_step):add(first + (i - 1) * row_step))
    end
    return made
  end
  local input = matrix(own, width, 1)
  local sum = matrix(size * (size - 1) / 2, width * size, size)
  local options = { timeout = timeout }
  local is_right = {
    all_reduce = group:all_reduce(input:clone(), options):equal(sum),
    broadcast = group:broadcast(input:clone(), options):equal(matrix(0, width, 1)),
    all_gather = group:all_gather(input:narrow(1, 1), options):equal(matrix(0, 1, 1)),
    reduce_scatter = group:reduce_scatter(input, options):equal(sum:narrow(own + 1, 1)),
    all_to_all = group:all_to_all(input, options):equal(matrix(own * width, 1, 1)),
  }
  group:free()
  local wrong = {}
  for name, right in pairs(is_right) do
    if not right then
      wrong[#wrong + 1] = name
    end
  end
  return { wrong = wrong }
end

---Runs the collectives once, and adds a finding for each wrong result.
---@param session distrun.CheckSession
---@param members integer[]
---@return table? failed the answer of the first rank on which a collective raised a failure
local function try_once(session, members)
  local answers = session:step("collectives", "testing collectives", function()
    return run(members, session.options.timeout --[[@as number]])
  end)
  local wrong_by_rank, failed = {}, nil
  for rank, answer in pairs(answers) do
    if answer.wrong and #answer.wrong > 0 then
      wrong_by_rank[rank] = table.concat(answer.wrong, ", ")
    end
    if answer.failure and not failed then
      failed = answer
    end
  end
  for _, side in ipairs(ranks.fold(wrong_by_rank)) do
    session:add_finding(side.ranks, "collectives", "got a wrong result from %s", side.text)
  end
  return failed
end

---@param session distrun.CheckSession
return function(session)
  if #session.active == 0 then
    return
  end
  for try = 1, TRIES do
    local members = session:copy_active()
    local failed = try_once(session, members)
    if not failed then
      return
    end
    -- A rank that dropped out during the step explains the failure, so the others get another try.
    local has_lost_a_rank = #session.active < #members
    if not has_lost_a_rank or try == TRIES then
      local culprits = #failed.culprits > 0 and failed.culprits or members
      session:add_finding(culprits, "collectives", "%s", failed.failure)
      return
    end
  end
end
