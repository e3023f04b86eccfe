-- From a list of events to a job's cause and exit status.
local Outcome = require "distrun.report.outcome"
local plans = require "support.plans"
local restart = require "distrun.job.restart"

local function exited(rank, code, fields)
  fields = fields or {}
  fields.kind, fields.rank, fields.pid, fields.exit_code = "exited", rank, 100 + rank, code
  return fields
end

local function raised(rank, kind, culprits, fields)
  fields = fields or {}
  fields.kind, fields.ranks, fields.message = kind, culprits, kind .. " on " .. rank
  return { kind = "error", rank = rank, failure = fields }
end

local function stopping(signal, reason)
  return { kind = "stopping", signal = signal, reason = reason }
end

local function conclude(case)
  local options = { hosts = "a:1,b:2", max_restarts = 3, keep_going = case.keep_going }
  local outcome = Outcome.new(assert(plans.make { options = options }))
  outcome.time_limit = 60
  for _, event in ipairs(case) do
    outcome:record(event)
  end
  return outcome:conclude()
end

describe("an outcome", function()
  -- Each case lists events, and then gives the cause's kind and ranks, the status, and whether to restart.
  -- stylua: ignore
  for name, case in pairs {
    ["is ok if all ranks exit with 0"] = { exited(0, 0), exited(1, 0), exited(2, 0), status = 0 },
    ["has the first of two exits"] = { exited(2, 3), exited(0, 4), cause = { "exit", { 2 } }, status = 3, restarts = true },
    ["has a signal"] = { exited(1, 139, { signal = 11 }), cause = { "signal", { 1 } }, status = 139, restarts = true },
    ["ignores ranks that distrun has stopped"] =
      { stopping(15, "unneeded"), exited(0, 143, { signal = 15, was_stopped = true }), status = 0 },
    ["keeps a rank's error, and not its exit"] =
      { raised(1, "error", { 1 }), exited(1, 1), cause = { "error", { 1 } }, status = 1, restarts = true },
    ["prefers a cause to an effect that came first"] = { raised(0, "peer_failed", { 2 }), exited(2, 137, { signal = 9 }),
      cause = { "signal", { 2 } }, status = 137, restarts = true },
    ["blames a rank that has finished early"] =
      { exited(2, 0), raised(0, "peer_exited", { 2 }), cause = { "peer_exited", { 2 } }, status = 1, restarts = true },
    ["follows a chain of timeouts to its end"] = { raised(0, "timeout", { 1 }, { origins = { 1 } }),
      raised(1, "timeout", { 2 }, { origins = { 2 } }), cause = { "timeout", { 2 } }, status = 1, restarts = true },
    ["prefers any failure to a skip"] = { raised(0, "skip", { 0 }, { exit_code = 77 }), exited(1, 5),
      cause = { "exit", { 1 } }, status = 5, restarts = true },
    ["prefers a skip to one that follows it"] = { raised(1, "skip", { 0 }, { exit_code = 77, follows = true }),
      raised(0, "skip", { 0 }, { exit_code = 75 }), cause = { "skip", { 0 } }, status = 75 },
    ["has a signal to the owner"] = { stopping(2), cause = { "signal", {} }, status = 130 },
    ["has the time limit"] = { stopping(15, "time_limit"), cause = { "time_limit", {} }, status = 124 },
    ["prefers a failure to the time limit"] =
      { exited(0, 3), stopping(15, "time_limit"), cause = { "exit", { 0 } }, status = 3, restarts = true },
    ["prefers even a victim's failure to the time limit"] = { raised(0, "exit", { 0 }, { is_secondary = true }),
      stopping(15, "time_limit"), cause = { "exit", { 0 } }, status = 1, restarts = true },
    ["prefers the time limit with keep_going"] =
      { exited(0, 3), stopping(15, "time_limit"), keep_going = true, cause = { "time_limit", {} }, status = 124 },
    ["blames the ranks that a lost node still ran"] = { exited(1, 0), { kind = "node_lost", node = 1 },
      cause = { "peer_failed", { 2 } }, status = 1, restarts = true },
    ["ignores a lost node whose ranks have ended"] = { exited(0, 0), { kind = "node_lost", node = 0 }, status = 0 },
    ["has an error of the job itself"] =
      { { kind = "job_error", status = 127, text = "no such file" }, cause = { "error", {} }, status = 127 },
  } do
    it(name, function()
      local outcome = conclude(case)
      assert.same(case.cause, outcome.cause and { outcome.cause.kind, outcome.cause.ranks })
      assert.same({ case.status, case.cause == nil }, { outcome.exit_code, outcome.ok })
      local restarts = not outcome.ok and restart.is_possible(outcome) and restart.default_action(outcome) == "restart"
      assert.equal(case.restarts == true, restarts)
    end)
  end

  it("knows when only late ranks are left", function()
    local timeout = { origins = { 2 } }
    assert.is_false(
      conclude({ raised(0, "timeout", { 2 }, timeout), exited(0, 1) }):has_only_late_ranks()
    )
    assert.is_true(
      conclude({ raised(0, "timeout", { 2 }, timeout), exited(0, 1), exited(1, 0) }):has_only_late_ranks()
    )
  end)
end)
