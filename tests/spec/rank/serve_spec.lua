-- Tests what a rank reports when its script raises an error after a failed call.
local helper = require "support.helper"

local function cause_of(late, raise)
  local text = ([[
    dist.barrier()
    if dist.rank() == 2 then %s end
    local _, err = pcall(dist.barrier, { timeout = 0.5 })
    %s]]):format(late, raise)
  local job = helper.run_script(text, { "-n", "3", "--report=report.json" })
  return job.report.cause
end

describe("an error after a failure", function()
  it("has the failure's kind and culprits if it quotes the failure", function()
    local cause = cause_of("dist.sleep(999)", "error('step failed: ' .. err)")
    assert.same({ "timeout", { 2 } }, { cause.kind, cause.ranks })
    assert.matches("step failed: barrier", cause.message)
    cause = cause_of("return", "assert(not err, tostring(err))")
    assert.same({ "peer_exited", { 2 } }, { cause.kind, cause.ranks })
  end)

  it("is the rank's own if it does not", function()
    local cause = cause_of("return", "assert(dist.rank() == 0, 'no data')")
    assert.same({ "error", { 1 } }, { cause.kind, cause.ranks })
  end)
end)
