-- Tests what a node says when it wakes from a freeze that has outlasted the heartbeat.
local dist = require "distrun"
local helper = require "support.helper"
local nodes = require "support.nodes"
local uv = require "luv"

local CODE = [[
  dist.barrier()
  io.stderr:write("supervisor ", require("luv").os_getppid(), "\n")
  while true do dist.barrier() dist.sleep(0.01) end]]

describe("a node that was frozen", function()
  for frozen = 0, 1 do
    it("says that it was itself silent, as node " .. frozen, function()
      helper.in_folder(function(folder)
        local start, path = nodes.meeting(2), folder .. "/report.json"
        local arguments = { "--heartbeat=1", "--grace=100ms", "--report", path, "-e", CODE }
        local jobs = { [0] = start(0, arguments), start(1, arguments) }
        local job, other = jobs[frozen], jobs[1 - frozen]
        other:expect("supervisor %d+\n", 1, "stderr")
        job:expect("supervisor %d+\n", 1, "stderr")
        local supervisor = tonumber(job.stderr:match "supervisor (%d+)")
        job:signal "sigstop"
        uv.kill(supervisor, "sigstop")
        other:finish()
        uv.kill(supervisor, "sigcont")
        job:signal("sigcont"):finish()
        helper.expect(other, 1, "has been silent for 1 s")
        helper.expect(job, 1, "was itself silent for 1 s")
        assert.same({ frozen }, dist.json.decode(helper.read(path)).cause.ranks)
      end)
    end)
  end
end)
