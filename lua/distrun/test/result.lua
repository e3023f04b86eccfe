-- From how a test's job ended to the test's status and message.
local lazy = require "distrun.util.lazy"
local lists = require "distrun.util.lists"
local rank_status = require "distrun.report.rank_status"
local ranks = require "distrun.util.ranks"
local report_text = require "distrun.report.text"

local duration = lazy "distrun.util.duration"
local fault_module = lazy "distrun.process.fault"
local native = lazy "distrun.native"

local verdict = {}

-- Each rank meets these by itself, so their culprits are all the ranks that did.
local OWN_KINDS = { error = true, exit = true, signal = true }

---@alias distrun.TestStatus "success"|"pending"|"failure"|"error"

---A test that runs out of time has hung, and those that the others wait for are to blame.
---@param outcome distrun.Outcome
---@param failure distrun.Failure
---@return string kind
---@return integer[] culprits
local function identify(outcome, failure)
  local culprits = {}
  if failure.kind == "time_limit" then
    local sightings = {}
    for _, rank in ipairs(outcome.ranks) do
      sightings[#sightings + 1] = rank.seen
      culprits[#culprits + 1] = rank.seen and rank.rank or nil
    end
    local late = rank_status.find_late(sightings)
    return "timeout", late[1] and late or culprits
  elseif not OWN_KINDS[failure.kind] then
    return failure.kind, failure.ranks
  end
  for _, rank in ipairs(outcome.ranks) do
    culprits[#culprits + 1] = rank.failure and rank.failure.kind == failure.kind and rank.rank
      or nil
  end
  return failure.kind, culprits
end

---The expected failure may be the job's cause, or what that did to the others.
---@param outcome distrun.Outcome
---@param expect distrun.Expectation
---@return distrun.Failure?
local function find_expected(outcome, expect)
  for _, each in ipairs(outcome.failures) do
    local failure = each.failure
    local kind, culprits = identify(outcome, failure)
    if
      (kind == expect.kind or failure.kind == expect.kind)
      and (not expect.ranks or ranks.format(culprits) == ranks.format(expect.ranks))
    then
      return failure
    end
  end
  return nil
end

---A failure that is neither the expected one, nor its effect, nor its cause. A failed assertion is
---never a cause that is expected.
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

---A rank that has left with os.exit(0) has not run the rest of the body, unless a fault told it to.
---@param outcome distrun.Outcome
---@return string? message
local function find_early_exit(outcome)
  for _, rank in ipairs(outcome.ranks) do
    local is_planned = false
    for _, fault in
      ipairs(fault_module.select(outcome.plan.options.inject, rank.rank, outcome.plan.attempt))
    do
      is_planned = is_planned or fault.action == "exit"
    end
    if not rank.has_returned and not is_planned then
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
---@return string
local function name_failure(kind, culprits)
  return kind .. (culprits and culprits[1] and " of " .. ranks.label(culprits) or "")
end

---Without the frames of luassert, busted, C and ours; nothing if the message's own line is all that is left.
---@param traceback? string
---@return string
local function trim(traceback)
  local lines = {}
  for line in (traceback or ""):gmatch "\n( [^\n]*)" do
    local is_noise = line:find "luassert/" or line:find "busted/" or line:find "^%s*%["
    lines[#lines + 1] = not is_noise and line or nil
  end
  return lines[2] and rank_status.indent("stack traceback:\n" .. table.concat(lines, "\n"), "  ")
    or ""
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
    headline = "the test timed out after " .. duration.format(outcome.plan.time_limit)
  end
  local traceback = not cause.location and trim(cause.traceback) or ""
  return (
    ("%s: %s\n%s%s"):format(cause.location or location, headline, traceback, rows):gsub("\n$", "")
  )
end

---@param outcome? distrun.Outcome nil where the test has passed and its job goes on
---@param expect? distrun.Expectation
---@param location string the test's
---@return distrun.TestStatus status
---@return string? message
local function judge(outcome, expect, location)
  local expected = expect
    and ("%s: expected the job to fail with %s, but it "):format(
      location,
      name_failure(expect.kind, expect.ranks)
    )
  local early_exit = outcome and outcome.ok and find_early_exit(outcome)
  if early_exit then
    return "failure", early_exit
  elseif not outcome or outcome.ok then
    return expect and "failure" or "success", expected and expected .. "succeeded"
  end
  local cause, met = outcome.cause, expect and find_expected(outcome, expect)
  if cause.kind == "skip" then
    local is_located = not cause.location and cause.message:find "^[^\n]-:%d+: "
    return "pending", (is_located and "" or (cause.location or location) .. ": ") .. cause.message
  elseif outcome.has_own_problem then
    return "error", location .. ": " .. cause.message
  elseif met then
    outcome.cause = find_unexpected(outcome, met) --[[@as distrun.Failure]]
    return outcome.cause and "failure" or "success", outcome.cause and describe(outcome, location)
  elseif expect then
    local actual = name_failure(identify(outcome, cause))
    return "failure", ("%sfailed with %s\n%s"):format(expected, actual, describe(outcome, location))
  end
  local is_plain_error = cause.kind == "error" and not cause.is_assertion
  return is_plain_error and "error" or "failure", describe(outcome, location)
end

---@param outcome? distrun.Outcome nil where the test has passed and its job goes on
---@param expect? distrun.Expectation
---@param location string the test's
---@return distrun.TestStatus status
---@return string? message fit for XML
function verdict.of(outcome, expect, location)
  local status, message = judge(outcome, expect, location)
  local repair = native.repair_utf8
  return status, message and (repair(message):gsub("[%z\1-\8\11\12\14-\31]", "?"))
end

return verdict
