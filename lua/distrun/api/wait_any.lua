-- dist.wait_any: waits for the first of several works and jobs.
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local validate = require "distrun.util.validate"

local JobHandle = lazy "distrun.api.job_handle"
local failure = lazy "distrun.util.failure"
local tasks = lazy "distrun.util.tasks"

-- A work and a job wake a rank in different ways. So a wait for both looks at the works this often.
local MIXED_INTERVAL = 0.002

---@param list any
---@return integer works how many are works
local function count_works(list)
  if type(list) ~= "table" or #list == 0 or table.maxn(list) ~= #list then
    validate.fail(
      "wait_any: expected a list of works or jobs without holes, not %s",
      type(list) == "table" and not next(list) and "an empty one" or validate.describe(list)
    )
  end
  local works = 0
  for i = 1, #list do
    local metatable = getmetatable(list[i])
    if metatable == native.work_metatable then
      works = works + 1
    elseif not metatable or metatable.end_attempt ~= JobHandle.end_attempt then
      validate.fail(
        "wait_any: entry %d is %s, and not a work or a job",
        i,
        validate.describe(list[i])
      )
    end
  end
  return works
end

---@param list (distrun.Work|distrun.JobHandle)[]
---@param has_works boolean
---@param deadline number
---@return integer? index
local function wait_with_jobs(list, has_works, deadline)
  local function find_done()
    for i, each in ipairs(list) do
      if type(each) == "table" and each.result or type(each) ~= "table" and each:done() then
        return i
      end
    end
    return nil
  end
  repeat
    local due = math.min(deadline, has_works and native.now() + MIXED_INTERVAL or math.huge)
    tasks.wait_until(find_done, due < math.huge and due or nil)
  until find_done() or native.now() >= deadline
  return find_done()
end

---@param list (distrun.Work|distrun.JobHandle)[]
---@param options? {timeout: distrun.Duration?}
---@return distrun.Work|distrun.JobHandle first
---@return integer index
return function(list, options)
  local works = count_works(list)
  options = validate.options("wait_any", options, { "timeout" })
  local seconds = validate.duration("wait_any", "timeout", options.timeout or 0)
  local index
  if works == #list then
    index = native.wait_for_works(list, seconds > 0 and seconds or nil)
  else
    index = wait_with_jobs(list, works > 0, seconds > 0 and native.now() + seconds or math.huge)
  end
  if not index then
    failure.raise("timeout", "wait_any: none has ended within the timeout, and all go on")
  end
  return list[index], index --[[@as integer]]
end
