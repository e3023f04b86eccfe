-- A job's outcome as data: what dist.launch returns, and what --report writes as JSON.
local json = require "distrun.util.json"
local native = require "distrun.native"
local rank_status = require "distrun.report.rank_status"

local report_json = {}

local VERSION = 1

-- These fields are null in JSON where they have no value.
local NULLABLE_OF_CAUSE = { "kind", "message", "traceback" }
local NULLABLE_OF_RANK =
  { "host", "pid", "exit_code", "signal", "last_call", "location", "traceback" }

---A value that JSON can hold. A script's messages and file names may be in any encoding.
---@param value string|number|nil
---@return any
function report_json.field(value)
  if type(value) == "string" then
    return native.repair_utf8(value)
  end
  return value or json.null
end

---@param rank distrun.RankOutcome
---@return table
local function describe_rank(rank)
  local location = rank.stopped and rank.status or rank.last or rank.status or {}
  local failure = rank.failure or {}
  local diagnosed = rank.diagnosed_call or {}
  local raised_at = diagnosed.location
    or failure.raised_at
    or failure.location
    or (failure.traceback or ""):match "\n  ([^\n]-:%d+): "
  return {
    rank = rank.rank,
    role = rank.role,
    host = rank.host,
    pid = rank.pid,
    exit_code = rank.exit_code,
    signal = rank.signal,
    killed_after_grace = rank.outlasted_grace == true,
    last_call = diagnosed.call or location.call,
    location = raised_at or rank_status.location(location),
    traceback = failure.traceback or location.traceback,
  }
end

---@param cause? distrun.Failure
---@return table?
function report_json.describe_cause(cause)
  return cause
    and {
      kind = cause.kind,
      ranks = cause.ranks,
      role = cause.role,
      message = cause.message,
      traceback = cause.traceback,
      hosts = cause.hosts or {},
      exception = cause.exception
        and { type = cause.exception.type, message = cause.exception.message },
      out_of_memory = cause.out_of_memory == true,
    }
end

---@param history? distrun.PastAttempt[]
---@return table[]
local function describe_attempts(history)
  local attempts = {}
  for i, past in ipairs(history or {}) do
    local cause = report_json.describe_cause(past.cause)
    attempts[i] = { started = past.started, ended = past.ended, hosts = past.hosts, cause = cause }
  end
  return attempts
end

---A singleton that has spawned gets the ranks of its latest spawn.
---@param outcome distrun.Outcome
---@return table description
function report_json.describe(outcome)
  local cause, ranks = outcome.cause, {}
  for _, world in ipairs { outcome, unpack(outcome.others) } do
    for _, rank in ipairs(world.ranks) do
      ranks[#ranks + 1] = describe_rank(rank)
    end
  end
  local spawned = outcome.spawned and outcome.spawned.description or {}
  return {
    version = VERSION,
    ok = outcome.ok,
    exit_code = outcome.exit_code,
    restarts = math.max(outcome.plan.attempt, spawned.restarts or 0),
    cause = report_json.describe_cause(cause),
    attempts = spawned.attempts or describe_attempts(outcome.history),
    ranks = spawned.ranks or ranks,
  }
end

---The description of a job whose nodes never came together, or that has not ended.
---@param status? integer
---@param message string
---@param hosts? string[] those that are to blame
---@return table description
function report_json.describe_without_outcome(status, message, hosts)
  local cause =
    report_json.describe_cause { kind = "error", ranks = {}, hosts = hosts, message = message }
  return {
    version = VERSION,
    ok = false,
    exit_code = status or json.null,
    restarts = 0,
    cause = cause,
    attempts = {},
    ranks = {},
  }
end

---@param fields table
---@param names string[]
local function prepare_for_json(fields, names)
  for _, name in ipairs(names) do
    fields[name] = report_json.field(fields[name])
  end
end

---@param parent table a description, or one of its attempts
local function prepare_cause(parent)
  local cause = parent.cause
  if cause then
    prepare_for_json(cause, NULLABLE_OF_CAUSE)
    prepare_for_json(cause.exception or {}, { "type", "message" })
    cause.exception = cause.exception or json.null
  end
  parent.cause = cause or json.null
end

---@param description table which is changed
---@return string
function report_json.encode(description)
  prepare_cause(description)
  for _, attempt in ipairs(description.attempts) do
    prepare_cause(attempt)
  end
  for _, rank in ipairs(description.ranks) do
    prepare_for_json(rank, NULLABLE_OF_RANK)
  end
  return json.encode(description, { indent = 2 }) .. "\n"
end

return report_json
