-- The files that record a job: its outcome for --report, and the start and end of --trace.
local json = require "distrun.json"
local native = require "distrun.native"
local place = require "distrun.launch.place"

local record = {}

local VERSION = 1

---A value that JSON can hold. A script's messages and file names may be in any encoding.
---@param value string|number|nil
---@return any
function record.field(value)
  return type(value) == "string" and native.repair_utf8(value) or value or json.null
end

---@param rank distrun.RankOutcome
---@return table
local function describe_rank(rank)
  local known = rank.stopped and rank.seen or rank.last or rank.seen or { inside = false }
  local failure = rank.raised and rank.failure or {}
  local traceback = failure.traceback or known.traceback
  local raised_at = failure.location or (failure.traceback or ""):match "\n  ([^\n]-:%d+): "
  return {
    rank = rank.rank,
    host = record.field(rank.host),
    pid = record.field(rank.pid),
    exit_code = record.field(rank.exit_code),
    signal = record.field(rank.signal),
    last_call = record.field(known.call),
    location = record.field(raised_at or place.location(known)),
    traceback = record.field(traceback),
  }
end

---What --report writes. A lone script that has spawned gets the ranks of its latest spawn.
---@param outcome distrun.Outcome
---@return table
function record.describe(outcome)
  local cause, ranks = outcome.cause, {}
  for i, rank in ipairs(outcome.ranks) do
    ranks[i] = describe_rank(rank)
  end
  local spawned = outcome.spawned and json.decode(outcome.spawned.record) or {}
  return {
    version = VERSION,
    ok = outcome.ok,
    exit_code = outcome.exit_code,
    restarts = math.max(outcome.plan.attempt, spawned.restarts or 0),
    cause = cause and {
      kind = record.field(cause.kind),
      ranks = cause.ranks,
      message = record.field(cause.message),
      traceback = record.field(cause.traceback),
    } or json.null,
    ranks = spawned.ranks or ranks,
  }
end

---@param path string
---@param mode "w"|"a"
---@param text string
---@return string? problem
local function write(path, mode, text)
  local file, problem = io.open(path, mode)
  if not file then
    return "cannot write " .. problem
  end
  local _, unwritten = file:write(text)
  local _, unclosed = file:close()
  problem = unwritten or unclosed
  return problem and ("cannot write %s: %s"):format(path, problem)
end

---Empties the files, so that a wrong path costs no run and an old report never passes for this one.
---@param files {report: string?, trace: string?}
---@return string? problem
function record.begin(files)
  return files.report and write(files.report, "w", "")
    or files.trace and write(files.trace, "w", '{"displayTimeUnit":"ns","traceEvents":[\n')
end

---@param files {report: string?, trace: string?}
---@param outcome distrun.Outcome
---@return string? problem
function record.finish(files, outcome)
  -- The supervisors leave a comma after each event, so the list ends with one that says nothing.
  local last_event = '{"name":"process_sort_index","ph":"M","pid":0,"args":{"sort_index":0}}\n]}\n'
  local problem = files.trace and write(files.trace, "a", last_event)
  local text = files.report and json.encode(record.describe(outcome), { indent = 2 })
  return text and write(assert(files.report), "w", text .. "\n") or problem
end

return record
