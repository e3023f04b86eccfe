-- A rank of a world on which a whole suite runs. Every rank runs busted on the same files, and tells
-- the job's owner (world_owner.lua) as it enters and leaves each file, block and test. The owner lets
-- it go on once all have come that far.
local exit_status = require "distrun.util.exit_status"
local failure = require "distrun.util.failure"
local harness = require "distrun.test.harness"
local identity = require "distrun.process.identity"
local lazy = require "distrun.util.lazy"
local lists = require "distrun.util.lists"
local native = require "distrun.native"
local skip = require "distrun.process.skip"
local supervisor_link = require "distrun.process.supervisor_link"

local dist = lazy "distrun"
local group = lazy "distrun.api.group"
local ranks = lazy "distrun.util.ranks"
local script = lazy "distrun.rank.script"

local world_rank = {}

---A file, a block or a test.
---@class distrun.Unit
---@field key string its place in the tree, the same on every rank and in every run
---@field descriptor string
---@field name string in full
---@field trace table

---@class distrun.UnitNote
---@field event "enter"|"leave"|"settings"
---@field unit? distrun.Unit
---@field pending? string the reason for a skip
---@field needs_reset? boolean
---@field timeout? number
---@field expect? distrun.Expectation

local UNITS = { file = true, describe = true, it = true, pending = true }

local final_status ---@type integer? once this rank is on its way out
local pending ---@type string?

---@param note distrun.UnitNote
function world_rank.notify(note)
  supervisor_link.notify("unit", note)
end

---Makes busted skip all further tests. It still runs the clean-ups of the blocks that it has entered.
---@param raised? distrun.Failure
local function leave_world(raised)
  if not final_status and raised then
    supervisor_link.send("error", { failure = raised })
  end
  final_status = final_status or raised and raised.kind ~= "skip" and 1 or 0
  if harness.busted then
    harness.busted.skipAll = true
  end
end

---@param note distrun.UnitNote
---@return boolean goes_on
local function wait_for_step(note)
  world_rank.notify(note)
  io.stdout:flush()
  local reply = supervisor_link.expect "reply"
  local answer = reply and reply.text
  if answer == "reset" then
    group.methods.reset(dist.world())
  elseif answer ~= "go" then
    if pending then
      skip.announce(exit_status.SKIPPED_KNOWN_ISSUE)
    end
    leave_world(pending and { kind = "skip", ranks = { identity.rank }, message = pending } or nil)
  end
  return not final_status
end

---@param busted table
---@param element table
---@return distrun.Unit
local function describe(busted, element)
  local path, names, step = {}, {}, element
  for parent in
    function()
      return busted.context.parent(step)
    end
  do
    table.insert(path, 1, lists.index_of(busted.context.children(parent), step))
    if step.descriptor ~= "file" or step == element then
      table.insert(names, 1, tostring(step.name))
    end
    step = parent
  end
  local trace = element.trace or {}
  return {
    key = table.concat(path, "/"),
    descriptor = element.descriptor,
    name = table.concat(names, " "),
    trace = { short_src = trace.short_src or element.name, currentline = trace.currentline or 0 },
  }
end

---@param is_assertion boolean
---@return function
local function on_failure(is_assertion)
  return function(element, parent, message, trace)
    local raised = trace and trace.message
    if not parent then -- It is about the paths or the files, and the owner has seen it too.
      return
    elseif failure.is(raised) then
      leave_world(skip.follow(script.describe_error(raised)))
    else
      local traceback = "stack traceback:"
        .. ((trace or {}).traceback or ""):gsub("^.-traceback:", ""):gsub("\t", "  ")
      leave_world {
        kind = "error",
        ranks = { identity.rank },
        message = message,
        traceback = traceback,
        is_assertion = is_assertion and element.descriptor == "it",
      }
    end
  end
end

---@param unit distrun.Unit
local function finish_test(unit)
  local finished, raised = script.protect(script.finish_work)
  if finished then
    group.survivor_barrier(ranks.all(identity.world_size), "test " .. unit.key)
  else
    leave_world(skip.follow(raised))
  end
end

---@param busted table
---@param done table<string, true> the keys of the units that earlier worlds have run
local function keep_in_step(busted, done)
  local safe, entered = busted.safe, {}
  local function run_unit(descriptor, run, element)
    local unit = describe(busted, element)
    if done[unit.key] or final_status or not wait_for_step { event = "enter", unit = unit } then
      return busted.status "success"
    end
    entered[element] = true
    local status = safe(descriptor, run, element)
    if descriptor == "it" and not final_status and not pending then
      finish_test(unit)
    end
    local needs_reset = descriptor == "it"
      and (native.has_failed(dist.world()) or next(native.pending_work) ~= nil)
    if
      not final_status
      and wait_for_step { event = "leave", pending = pending, needs_reset = needs_reset }
      and pending
    then
      skip.announce(0)
    end
    pending = nil
    return status
  end
  function busted.safe(descriptor, run, element)
    if UNITS[descriptor] and descriptor == element.descriptor and not entered[element] then
      return run_unit(descriptor, run, element)
    end
    return safe(descriptor, run, element)
  end
end

---@param arguments string[] busted's
---@param done table<string, true>
---@param file_count integer how many the owner has found
function world_rank.run(arguments, done, file_count)
  local found = 0
  local function check_files()
    if found ~= file_count and not final_status then
      local message = "%s has %d of the %d spec files; they need a disk that all nodes share"
      message = message:format(native.hostname(), found, file_count)
      leave_world { kind = "error", ranks = { identity.rank }, message = message }
    end
  end
  package.loaded["busted.modules.output_handler_loader"] = function()
    require "busted.languages.en" -- busted counts on its output handler to load this.
    return function() end
  end
  local status = harness.run(arguments, function(busted)
    keep_in_step(busted, done)
    harness.on({ "suite", "start" }, function(root)
      found = #busted.context.children(root)
      check_files()
    end)
    harness.on({ "failure" }, on_failure(true))
    harness.on({ "error" }, on_failure(false))
    harness.on({ "pending" }, function(_, _, message)
      pending = message
    end)
  end)
  check_files()
  io.stdout:flush()
  os.exit(final_status or status == 2 and 2 or 0)
end

return world_rank
