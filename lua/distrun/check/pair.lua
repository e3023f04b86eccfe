-- Measuring the link between two ranks.
local dist = require "distrun"

local SECONDS = 0.25

---Both ranks call it. Every result is checked, and the best time counts.
---@param partner integer
---@param options distrun.CheckOptions
---@param most_calls integer
---@return {seconds: number, is_wrong: boolean?}
return function(partner, options, most_calls)
  local group, count =
    assert(dist.new_group { dist.rank(), partner }), math.floor(options.message / 4)
  local due = dist.arange(2 * count, { dtype = "i32" }):mul(40503)
  local sent, got = due:narrow(group:rank() * count + 1, count):clone(), due:clone()
  local answer, deadline = { seconds = math.huge }, math.huge
  local ok, problem = pcall(function()
    for call = 1, most_calls do
      -- Each side's last element says whether it has had enough, so both stop together.
      local has_enough = dist.now() > deadline and 1 or 0
      sent:set(count, has_enough)
      got:fill(0)
      dist.synchronize()
      local started = dist.now()
      group:all_gather(sent, { out = got, timeout = options.timeout })
      answer.seconds = math.min(answer.seconds, dist.now() - started)
      deadline = call == 1 and started + SECONDS or deadline
      local votes = got:get(count) + got:get(2 * count)
      answer.is_wrong = answer.is_wrong
        or not got:equal(due:set(count, got:get(count)):set(2 * count, got:get(2 * count)))
      if votes > 0 then
        break
      end
    end
  end)
  group:free()
  for _, tensor in ipairs { due, sent, got } do
    tensor:free()
  end
  if type(problem) == "table" then
    problem.is_wrong = answer.is_wrong
  end
  return ok and answer or error(problem, 0)
end
