-- What the owner of a job writes to its standard output and error. A reader that has stalled must not
-- keep the job beyond its time limit, so under such a limit the text may be dropped.
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"

local report_text = lazy "distrun.report.text"

local owner_output = {}

-- A write may take this many seconds, even if the time limit comes sooner or has passed.
local WRITE_TIMEOUT = 2

---For each descriptor, the deadline of the job whose reader has stalled there.
---@type table<integer, number>
local stalled = {}

---@param stream file* io.stdout or io.stderr
---@param text string
---@param deadline? number of the job's time limit
---@return string? err
function owner_output.write(stream, text, deadline)
  if not deadline then
    return select(2, stream:write(text)) or select(2, stream:flush())
  end
  local descriptor = stream == io.stdout and 1 or 2
  if stalled[descriptor] == deadline then
    return nil
  end
  stream:flush()
  local err, is_timeout =
    native.timed_write(descriptor, text, math.max(deadline, native.now() + WRITE_TIMEOUT))
  if is_timeout then
    stalled[descriptor] = deadline
    return nil
  end
  return err
end

---@param outcome distrun.Outcome one that is not ok
function owner_output.print_report(outcome)
  owner_output.write(io.stderr, report_text.format(outcome), outcome.plan.deadline)
end

return owner_output
