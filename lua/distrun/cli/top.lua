-- distrun top: a live view of a job's ranks. It follows the job through its restarts.
local jobs = require "distrun.cli.job_table"
local lists = require "distrun.util.lists"
local native = require "distrun.native"
local rank_status = require "distrun.report.rank_status"
local signal = require "distrun.process.signal"
local status_client = require "distrun.job.status_client"
local top_view = require "distrun.report.top_view"
local uv = require "luv"

local REFRESH_INTERVAL = 1
-- A rank counts as awaited once others have waited for so many milliseconds.
local LONG_WAIT_MS = 1000
-- These switch to the terminal's second screen and hide the cursor, and undo that.
local ENTER, LEAVE = "\27[?1049h\27[?25l", "\27[?25h\27[?1049l"

---@class distrun.Top
---@field job distrun.RunningJob
---@field statuses distrun.RankStatus[]
---@field rates table<integer, number>
---@field sampled_at? number
---@field is_restarting? boolean
local Top = {}
Top.__index = Top

---@return distrun.RankStatus[]? statuses nil while no attempt runs
function Top:query()
  local statuses = status_client.query(self.job, true)
  if statuses then
    return statuses
  end
  self.job.link:close()
  self.sampled_at = nil
  for _, job in ipairs(status_client.list() or {}) do
    if job.id == self.job.id then
      self.job, statuses = job, status_client.query(job, true)
    else
      job.link:close()
    end
  end
  return statuses
end

function Top:sample()
  local statuses, now = self:query(), native.now()
  self.is_restarting, self.rates = not statuses, {}
  if not statuses then
    return
  end
  local calls = {}
  for _, status in ipairs(self.sampled_at and self.statuses or {}) do
    calls[status.rank] = status.calls
  end
  for _, status in ipairs(statuses) do
    self.rates[status.rank] = calls[status.rank]
      and (status.calls - calls[status.rank]) / (now - self.sampled_at)
  end
  self.statuses, self.sampled_at = statuses, now
end

function Top:draw()
  local job = self.job
  local heading = ("job %s, %d ranks, restarts: %d%s (q quits): %s"):format(
    job.id:sub(1, 8),
    job.world_size,
    job.restarts,
    self.is_restarting and ", between attempts" or "",
    job.command
  )
  local late = rank_status.find_late(lists.filter(self.statuses, function(status)
    return status.waited_ms >= LONG_WAIT_MS
  end))
  local size = native.terminal_size()
  size = size and size.rows > 0 and size or { rows = 24, columns = 80 }
  local lines = top_view.format(heading, self.statuses, self.rates, late, size)
  io.stdout:write(
    "\27[H\27[2K",
    table.concat(lines, "\r\n\27[2K"),
    #lines < size.rows and "\r\n\27[J" or ""
  )
  io.stdout:flush()
end

---@return boolean has_ended the job has; otherwise the user has quit
function Top:run()
  local input, has_quit = assert(uv.new_tty(0, true)), false
  local function quit()
    has_quit = true
  end
  local restore = signal.intercept {
    INT = quit,
    TERM = quit,
    HUP = quit,
    WINCH = function()
      self:draw()
    end,
  }
  input:set_mode(1) -- raw
  input:read_start(function(_, keys)
    has_quit = has_quit or not keys or keys:find "[q\3\4]" ~= nil
  end)
  io.stdout:write(ENTER)
  local ok, err = pcall(function()
    while not has_quit and uv.kill(self.job.pid, 0) do
      self:sample()
      self:draw()
      local next_sample = native.now() + REFRESH_INTERVAL
      while not has_quit and native.now() < next_sample do
        native.sleep(0.03)
        uv.run "nowait"
      end
    end
  end)
  io.stdout:write(LEAVE)
  input:set_mode(0)
  input:close()
  uv.run "nowait"
  restore()
  assert(ok, err)
  return not has_quit
end

---@param line distrun.CommandLine
---@return integer? status
---@return string? err
return function(line)
  local name = line.rest[1]
  if line.rest[2] then
    return nil, ("top takes one job, but also got '%s'"):format(line.rest[2])
  elseif not native.is_terminal(0) or not native.is_terminal(1) then
    return nil, "top needs a terminal; distrun status prints the same once"
  end
  local running, err = status_client.list()
  local chosen = running and jobs.select(running, name)
  if not chosen or #chosen == 0 then
    return jobs.fail(err or jobs.describe_absence(name))
  elseif #chosen > 1 then
    return nil,
      "several jobs are running; name one of them\n" .. jobs.format_table(chosen):sub(1, -2)
  end
  if setmetatable({ job = chosen[1], statuses = {}, rates = {} }, Top):run() then
    print "The job has ended."
  end
  return 0
end
