-- Tests what the file of --report holds when distrun is ended before the job has an outcome.
local dist = require "distrun"
local helper = require "support.helper"
local nodes = require "support.nodes"

local function expect_no_outcome(path)
  local report = dist.json.decode(helper.read(path))
  assert.same({ false, dist.json.null }, { report.ok, report.exit_code })
  assert.matches("no outcome", report.cause.message)
end

describe("--report", function()
  it("is a report after a signal while distrun waits for nodes", function()
    helper.in_folder(function(folder)
      local path = helper.write(folder .. "/report.json", '{"ok":true}')
      local job = nodes.meeting(2)(0, { "--notice=10ms", "--report", path, "-e", "" })
      helper.expect(job:expect("still waiting", 1, "stderr"):signal("sigterm"):finish(), 143)
      expect_no_outcome(path)
    end)
  end)

  it("is a report after distrun is killed", function()
    helper.in_folder(function(folder)
      local path = folder .. "/report.json"
      local job = helper.start_code(2, "io.stderr:write 'up\\n' dist.sleep(999)", "--report", path)
      job:expect("up", 2, "stderr"):signal("sigkill"):finish(5)
      expect_no_outcome(path)
    end)
  end)

  it("is written only once to a stream", function()
    local job = helper.expect(helper.run_code(2, "", "--report=/dev/stdout"), 0)
    assert.is_true(dist.json.decode(job.stdout).ok)
  end)
end)
