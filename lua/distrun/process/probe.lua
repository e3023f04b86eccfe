-- Queries a vendor's library in a short-lived child process. A driver that hangs or crashes then
-- causes an error message, and does not take this process with it. It also means that a job's owner
-- never holds a device that its ranks need.
local environment = require "distrun.util.environment"
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"

local duration = lazy "distrun.util.duration"
local json = lazy "distrun.util.json"

local probe = {}

-- Without a persistence daemon, a driver can take many seconds for each GPU.
local DEFAULT_TIMEOUT = 120
local MARK = "distrun-probe:" -- starts the answer, since a library may print too

local answers = {} ---@type table<string, table>

---Runs in the child process, and prints the answer.
---@param question string a native function
---@param subject string its argument
function probe.answer(question, subject)
  local value, reason = native[question](subject)
  print(MARK .. json.encode { value = value, reason = reason or "" })
end

---@param question string
---@param subject string
---@param changes string[]
---@return {value: any, reason: string?}
local function ask_child(question, subject, changes)
  local timeout = duration.parse(os.getenv "DISTRUN_PROBE_TIMEOUT" or "") or DEFAULT_TIMEOUT
  local code = ("require('distrun.process.probe').answer(%q, %q)"):format(question, subject)
  local status, output, errors = native.run(
    { "/proc/self/exe", "--launcher=none", "-e", code },
    changes,
    timeout > 0 and timeout or nil
  )
  local answer = status and output:match(MARK:gsub("%-", "%%-") .. "([^\n]*)")
  if answer then
    return json.decode(answer)
  elseif status == 124 then
    return { reason = "its library gave no answer in " .. duration.format(timeout) }
  end
  local cause = output -- without a status, this says why the child did not start
  if status then
    cause = ("status %d"):format(status)
    local first_line = errors:match "^[^\n]+"
    if first_line then
      cause = cause .. ": " .. first_line
    end
  end
  return { reason = "the process that tried its library failed: " .. cause }
end

---Calls a native function in a child process that has these further variables. The answer is
---cached.
---@param question "list_devices"|"probe_backend"|"load_kernels"
---@param subject string
---@param variables? table<string, string|false>
---@return any value nil on failure
---@return string? reason
function probe.ask(question, subject, variables)
  local changes = environment.changes(variables or {})
  local key = table.concat({ question, subject, unpack(changes) }, "\0")
  answers[key] = answers[key] or ask_child(question, subject, changes)
  return answers[key].value, answers[key].reason
end

return probe
