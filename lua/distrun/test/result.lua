-- Turns the outcome of a test's job into the test's status and message.
local lazy = require "distrun.util.lazy"
local lists = require "distrun.util.lists"
local rank_status = require "distrun.report.rank_status"
local ranks = require "distrun.util.ranks"
local report_text = require "distrun.report.text"

local duration = lazy "distrun.util.duration"
local fault = lazy "distrun.process.fault_injection"
local markup = lazy "distrun.util.markup"

local result = {}

-- A failure of these kinds happens on one rank alone. For a test, its culprits are all the ranks that
-- had a failure of the same kind.
local LOCAL_KINDS = { error = true, exit = true, signal = true }

---@alias distrun.TestStatus "success"|"pending"|"failure"|"error"

---The kind and the culprits of a failure, as the option `expect` sees them. A test that reaches its
---time limit has hung. That counts as a timeout, whose culprits are the ranks that the others wait for,
---or else all the ranks that were still running.
---@param outcome distrun.Outcome
---@param failure distrun.Failure
---@return string kind
---@return integer[] culprits
local function classify(outcome, failure)
  local culprits = {}
  if failure.kind == "time_limit" then
    local statuses = {}
    for _, rank in ipairs(outcome.ranks) do
      if rank.status then
        table.insert(statuses, rank.status)
        table.insert(culprits, rank.rank)
      end
    end
    local late = rank_status.find_late(statuses)
    return "timeout", #late > 0 and late or culprits
  elseif not LOCAL_KINDS[failure.kind] then
    return failure.kind, failure.ranks
  end
  for _, rank in ipairs(outcome.ranks) do
    if rank.failure and rank.failure.kind == failure.kind then
      table.insert(culprits, rank.rank)
    end
  end
  return failure.kind, culprits
end

---Finds a failure that meets the expectation. It may be the cause of the job's failure, or an effect on
---the other ranks. For example, a killed rank 1 meets both `signal` and `peer_failed` of rank 1.
---@param outcome distrun.Outcome
---@param expect distrun.Expectation
---@return distrun.Failure?
local function find_expected(outcome, expect)
  for _, each in ipairs(outcome.failures) do
    local failure = each.failure
    local kind, culprits = classify(outcome, failure)
    local has_kind = kind == expect.kind or failure.kind == expect.kind
    if has_kind and (not expect.ranks or ranks.format(culprits) == ranks.format(expect.ranks)) then
      return failure
    end
  end
  return nil
end

---Finds a failure that is neither the expected failure, nor an effect, nor the cause of the expected
---failure. A failed assertion is never excused as such a cause.
---@param outcome distrun.Outcome
---@param expected distrun.Failure
---@return distrun.Failure?
local function find_unexpected(outcome, expected)
  for _, each in ipairs(outcome.failures) do
    local failure = each.failure
    local is_cause = outcome:is_derived(expected)
      and not failure.is_assertion
      and #failure.ranks == 1
      and lists.index_of(expected.ranks, failure.ranks[1])
    if
      failure.kind ~= expected.kind
      and failure.kind ~= "skip"
      and not is_cause
      and not outcome:is_derived(failure)
    then
      return failure
    end
  end
  return nil
end

---@param outcome distrun.Outcome
---@param rank integer
---@return boolean
local function has_injected_exit(outcome, rank)
  for _, each in ipairs(fault.select(outcome.plan.options.inject, rank, outcome.plan.attempt)) do
    if each.action == "exit" then
      return true
    end
  end
  return false
end

---A rank that calls os.exit(0) does not fail the job, but it has not run the rest of the body. That
---fails the test, unless the exit was an injected fault.
---@param outcome distrun.Outcome
---@return string? message
local function find_early_exit(outcome)
  for _, rank in ipairs(outcome.ranks) do
    if not rank.has_returned and not has_injected_exit(outcome, rank.rank) then
      return ("%s: rank %d exited before the end of the test"):format(
        rank_status.location(rank.last),
        rank.rank
      )
    end
  end
  return nil
end

---@param kind string
---@param culprits? integer[]
---@return string name like "timeout of rank 1"
local function name_failure(kind, culprits)
  if culprits and #culprits > 0 then
    return kind .. " of " .. ranks.label(culprits)
  end
  return kind
end

---Drops the frames of luassert, busted, C and distrun. If only one frame is left, the result is empty,
---because the message already starts with that frame's line.
---@param traceback? string
---@return string
local function trim_traceback(traceback)
  local lines = {}
  for line in (traceback or ""):gmatch "\n( [^\n]*)" do
    if not (line:find "luassert/" or line:find "busted/" or line:find "^%s*%[") then
      lines[#lines + 1] = line
    end
  end
  if #lines < 2 then
    return ""
  end
  return rank_status.indent("stack traceback:\n" .. table.concat(lines, "\n"), "  ")
end

---@param outcome distrun.Outcome
---@param location string
---@return string message that starts with a file and line, as busted expects
local function describe(outcome, location)
  local cause = outcome.cause
  local rows, raisers = report_text.format_rows(outcome)
  local headline = report_text.headline(cause)
  if cause.kind == "error" and raisers[1] then
    local own_location, text = cause.message:match "^([^\n]-:%d+): (.*)"
    location = own_location or location
    headline = ("on %s of %d: %s"):format(
      ranks.label(raisers),
      #outcome.ranks,
      text or cause.message
    )
  elseif cause.kind == "time_limit" then
    headline = "the test timed out after " .. duration.format(outcome.time_limit)
  end
  local traceback = cause.location and "" or trim_traceback(cause.traceback)
  local message = ("%s: %s\n%s%s"):format(cause.location or location, headline, traceback, rows)
  return (message:gsub("\n$", ""))
end

---@param expect distrun.Expectation
---@param location string
---@param actual string what the job did, like "succeeded"
---@return string
local function describe_unmet(expect, location, actual)
  local expected = name_failure(expect.kind, expect.ranks)
  return ("%s: expected the job to fail with %s, but it %s"):format(location, expected, actual)
end

---@param cause distrun.Failure
---@param location string
---@return string message that starts with a file and line
local function describe_skip(cause, location)
  if not cause.location and cause.message:find "^[^\n]-:%d+: " then
    return cause.message
  end
  return (cause.location or location) .. ": " .. cause.message
end

---@param outcome distrun.Outcome of a job that has failed
---@param expect? distrun.Expectation
---@param location string
---@return distrun.TestStatus status
---@return string? message
local function judge_failed_job(outcome, expect, location)
  local cause = outcome.cause
  if cause.kind == "skip" then
    return "pending", describe_skip(cause, location)
  elseif outcome.has_job_error then
    return "error", location .. ": " .. cause.message
  elseif not expect then
    local is_plain_error = cause.kind == "error" and not cause.is_assertion
    return is_plain_error and "error" or "failure", describe(outcome, location)
  end
  local expected = find_expected(outcome, expect)
  if not expected then
    local actual = name_failure(classify(outcome, cause))
    local details = describe(outcome, location)
    return "failure", describe_unmet(expect, location, "failed with " .. actual .. "\n" .. details)
  end
  -- Only an unexpected failure is left to report, so that becomes the outcome's cause.
  outcome.cause = find_unexpected(outcome, expected) --[[@as distrun.Failure]]
  if outcome.cause then
    return "failure", describe(outcome, location)
  end
  return "success"
end

---@param outcome? distrun.Outcome
---@param expect? distrun.Expectation
---@param location string
---@return distrun.TestStatus status
---@return string? message
local function judge(outcome, expect, location)
  if outcome and not outcome.ok then
    return judge_failed_job(outcome, expect, location)
  end
  local early_exit = outcome and find_early_exit(outcome)
  if early_exit then
    return "failure", early_exit
  elseif expect then
    return "failure", describe_unmet(expect, location, "succeeded")
  end
  for _, each in ipairs(outcome and outcome.plan.options.inject or {}) do
    if each.attempt > assert(outcome).plan.attempt then
      return "failure",
        ("%s: a fault never fired, since there was no attempt %d"):format(location, each.attempt)
    end
  end
  return "success"
end

---@param outcome? distrun.Outcome nil if the body has returned on all ranks, and their job goes on
---@param expect? distrun.Expectation
---@param location string the file and line of the test
---@return distrun.TestStatus status
---@return string? message has only characters that XML allows, for busted's JUnit output
function result.of(outcome, expect, location)
  local status, message = judge(outcome, expect, location)
  if not message then
    return status, nil
  end
  return status, markup.clean(message)
end

return result
