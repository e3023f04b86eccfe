-- Writing the files that record a job: --report, and the start and the end of --trace. The supervisor
-- writes the events in between (src/supervisor/timeline.c).
local file = require "distrun.util.file"
local report_json = require "distrun.report.json"

local report_files = {}

---@alias distrun.ReportFiles {report: string?, trace: string?}

local TRACE_START = '{"displayTimeUnit":"ns","traceEvents":[\n'
-- The supervisor leaves a comma after each event, so the list ends with an event that says nothing.
local TRACE_END = '{"name":"process_sort_index","ph":"M","pid":0,"args":{"sort_index":0}}\n]}\n'

---@param path string
---@param mode "w"|"a"
---@param text string
---@return string? err
local function write(path, mode, text)
  if file.STREAMS[path] then
    return file.write(path, text)
  elseif path:find "^/dev/" then -- It may be the job's own output, which must not be emptied.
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

---Empties the files, so that a wrong path costs no run and an old report never passes for this one.
---@param files distrun.ReportFiles
---@return string? err
function report_files.begin(files)
  return files.report and write(files.report, "w", "")
    or files.trace and write(files.trace, "w", TRACE_START)
end

---@param files distrun.ReportFiles
---@param outcome distrun.Outcome
---@return string? err
function report_files.finish(files, outcome)
  local trace_err = files.trace and write(files.trace, "a", TRACE_END)
  local report_err = files.report
    and write(files.report, "w", report_json.encode(report_json.describe(outcome)))
  return report_err or trace_err
end

---Writes the report of a job whose nodes never came together.
---@param path string
---@param status integer
---@param message string
function report_files.write_startup_failure(path, status, message)
  write(path, "w", report_json.encode(report_json.describe_startup_failure(status, message)))
end

return report_files
