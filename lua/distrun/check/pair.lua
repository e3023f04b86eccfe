-- Measures the link between two ranks, by timing an all_gather between them several times.
local dist = require "distrun"

-- The pair stops early once its calls have taken this long.
local TIME_BUDGET_SECONDS = 0.25
-- Element i holds i times this factor, so that the elements differ in their high bits too.
local PATTERN_FACTOR = 40503

---Both ranks must call this function. Every result is checked, and the best time counts. If a call
---raises a failure, that failure gets the field `is_wrong` for the calls before it.
---@param partner integer
---@param options distrun.CheckOptions
---@param most_calls integer
---@return {seconds: number, is_wrong: boolean?}
return function(partner, options, most_calls)
  local group = assert(dist.new_group { dist.rank(), partner })
  local count = math.floor(options.message / 4)
  local expected = dist.arange(2 * count, { dtype = "i32" }):mul(PATTERN_FACTOR)
  local sent = expected:narrow(group:rank() * count + 1, count):clone()
  local received = expected:clone()
  local answer = { seconds = math.huge }
  local ok, err = pcall(function()
    local deadline = math.huge
    for call = 1, most_calls do
      -- The last element from each rank is its vote to stop, so both ranks stop after the same call.
      sent:set(count, dist.now() > deadline and 1 or 0)
      received:fill(0)
      dist.synchronize()
      local started = dist.now()
      group:all_gather(sent, { out = received, timeout = options.timeout })
      answer.seconds = math.min(answer.seconds, dist.now() - started)
      if call == 1 then
        deadline = started + TIME_BUDGET_SECONDS
      end
      local first_vote, second_vote = received:get(count), received:get(2 * count)
      expected:set(count, first_vote):set(2 * count, second_vote)
      answer.is_wrong = answer.is_wrong or not received:equal(expected)
      if first_vote + second_vote > 0 then
        break
      end
    end
  end)
  group:free()
  for _, tensor in ipairs { expected, sent, received } do
    tensor:free()
  end
  if not ok then
    if type(err) == "table" then
      err.is_wrong = answer.is_wrong
    end
    error(err, 0)
  end
  return answer
end
