-- The files that record a job: its outcome for --report, and the start and end of --trace.
local json = require "distrun.util.json"
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local rank_status = require "distrun.report.rank_status"

local file_module = lazy "distrun.util.file"

local record = {}

local VERSION = 1

---A value that JSON can hold. A script's messages and file names may be in any encoding.
---@param value string|number|nil
---@return any
function record.field(value)
  return type(value) == "string" and native.repair_utf8(value) or value or json.null
end

---@param rank distrun.RankOutcome
---@param field fun(value: any): any
---@return table
local function describe_rank(rank, field)
  local known = rank.stopped and rank.seen or rank.last or rank.seen or { inside = false }
  local failure = rank.failure or {}
  local traceback = failure.traceback or known.traceback
  local raised_at = failure.location or (failure.traceback or ""):match "\n  ([^\n]-:%d+): "
  return {
    rank = rank.rank,
    role = rank.role,
    host = field(rank.host),
    pid = field(rank.pid),
    exit_code = field(rank.exit_code),
    signal = field(rank.signal),
    last_call = field(known.call),
    location = field(raised_at or rank_status.location(known)),
    traceback = field(traceback),
  }
end

---What --report writes. A lone script that has spawned gets the ranks of its latest spawn.
---@param outcome distrun.Outcome
---@param for_lua? boolean with nil for null
---@return table
function record.describe(outcome, for_lua)
  local field = for_lua and function(value)
    return value
  end or record.field
  local cause, ranks = outcome.cause, {}
  for _, world in ipairs { outcome, unpack(outcome.others) } do
    for _, rank in ipairs(world.ranks) do
      ranks[#ranks + 1] = describe_rank(rank, field)
    end
  end
  local spawned = outcome.spawned and json.decode(outcome.spawned.record) or {}
  return {
    version = VERSION,
    ok = outcome.ok,
    exit_code = outcome.exit_code,
    restarts = math.max(outcome.plan.attempt, spawned.restarts or 0),
    cause = cause and {
      kind = field(cause.kind),
      ranks = cause.ranks,
      role = cause.role,
      message = field(cause.message),
      traceback = field(cause.traceback),
    } or field(nil),
    ranks = spawned.ranks or ranks,
  }
end

---@param path string
---@param mode "w"|"a"
---@param text string
---@return string? problem
local function write(path, mode, text)
  if file_module.STREAMS[path] then
    return file_module.write(path, text)
  end
  local file, problem = io.open(path, path:find "^/dev/" and "a" or mode) -- it may be the job's own output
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

---The report of a job whose nodes never came together.
---@param path string
---@param status integer
---@param message string
function record.false_start(path, status, message)
  local cause =
    { kind = "error", ranks = {}, message = record.field(message), traceback = json.null }
  local report =
    { version = VERSION, ok = false, exit_code = status, restarts = 0, cause = cause, ranks = {} }
  write(path, "w", json.encode(report, { indent = 2 }) .. "\n")
end

return record
