-- Writing the files that record a job: --report, and the start and the end of --trace. The supervisor
-- writes the events in between (src/supervisor/timeline.c).
local file = require "distrun.util.file"
local report_json = require "distrun.report.json"
local uv = require "luv"

local report_files = {}

---@alias distrun.ReportFiles {report: string?, trace: string?}

local TRACE_START = '{"displayTimeUnit":"ns","traceEvents":[\n'
-- The supervisor leaves a comma after each event, so the list ends with an event that says nothing.
local TRACE_END = '{"name":"process_sort_index","ph":"M","pid":0,"args":{"sort_index":0}}\n]}\n'

local UNFINISHED = "the job has no outcome yet, or its distrun was ended before it could write one"

---Whether a path is a pipe, a device or the job's own output, and so takes each text that is written.
---@param path string
---@return boolean
local function is_stream(path)
  local stat = uv.fs_stat(path)
  if path:find "^/dev/" and not path:find "^/dev/shm/" or path:find "^/proc/" then
    return true
  end
  return stat ~= nil and stat.type ~= "file"
end

---@param path string
---@param mode "w"|"a"
---@param text string
---@return string? err
local function write(path, mode, text)
  if file.STREAMS[path] then
    return file.write(path, text)
  elseif is_stream(path) then
    mode = "a"
  end
  local stream, err = io.open(path, mode)
  if not stream then
    return "cannot write " .. err
  end
  local _, write_err = stream:write(text)
  local _, close_err = stream:close()
  err = write_err or close_err
  return err and ("cannot write %s: %s"):format(path, err)
end

---Replaces a report in one step, so that no signal can leave it empty. A file that cannot be
---replaced, as in a folder that is read-only, is written in place.
---@param path string
---@param description table
---@return string? err
local function write_report(path, description)
  local text = report_json.encode(description)
  if not is_stream(path) and not file.write(path, text) then
    return nil
  end
  return write(path, "w", text)
end

---@param path string
---@return string? err
local function begin_report(path)
  if is_stream(path) then
    return write(path, "a", "")
  end
  return write_report(path, report_json.describe_without_outcome(nil, UNFINISHED))
end

---Starts the files afresh, so that a wrong path costs no run and an old report never passes for this
---one. Until `finish`, the report says that the job has no outcome.
---@param files distrun.ReportFiles
---@return string? err
function report_files.begin(files)
  return files.report and begin_report(files.report)
    or files.trace and write(files.trace, "w", TRACE_START)
end

---Writes the report of a job that goes on after this attempt, and so has no exit status yet.
---@param path string
---@param outcome distrun.Outcome
function report_files.write_progress(path, outcome)
  if not is_stream(path) then
    local description = report_json.describe(outcome)
    description.exit_code = report_json.field(nil)
    write_report(path, description)
  end
end

---@param files distrun.ReportFiles
---@param outcome distrun.Outcome
---@return string? err
function report_files.finish(files, outcome)
  local trace_err = files.trace and write(files.trace, "a", TRACE_END)
  local report_err = files.report and write_report(files.report, report_json.describe(outcome))
  return report_err or trace_err
end

---Writes the report of a job whose nodes never came together.
---@param path string
---@param status integer
---@param message string
---@param hosts? string[] those that are to blame
function report_files.write_startup_failure(path, status, message, hosts)
  write_report(path, report_json.describe_without_outcome(status, message, hosts))
end

return report_files
