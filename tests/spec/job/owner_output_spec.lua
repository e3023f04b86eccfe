-- Tests that a reader that has stalled does not keep a job beyond its time limit.
local dist = require "distrun"
local helper = require "support.helper"

local FLOOD = "if dist.rank() == 0 then while true do print(('x'):rep(99)) end end dist.barrier()"

describe("--time-limit ends a job whose reader has stalled", function()
  for name, case in pairs {
    ["before the report"] = { "-n 2", FLOOD },
    ["before a notice"] = { "-n 2 --notice=200ms", FLOOD },
    ["in a spawn"] = { "", ("dist.spawn(function() %s end, { nprocs = 2 })"):format(FLOOD) },
    ["while the owner merges the output of roles"] = {
      "",
      "dist.launch { { name = 'a', command = { 'yes' } }, { name = 'b', command = { 'yes' } } }",
    },
  } do
    it(name, function()
      helper.in_folder(function(folder)
        -- The pipe is open for reading too, and nobody ever reads it.
        local command = 'mkfifo pipe && "$0" %s --time-limit=1 --grace=0.2 --report=report.json'
          .. ' -e "$CODE" 1<>pipe 2>&1'
        local options = { cwd = folder, env = { CODE = case[2] } }
        helper.expect(helper.shell(command:format(case[1]), options), 124)
        assert.equal(
          "time_limit",
          dist.json.decode(helper.read(folder .. "/report.json")).cause.kind
        )
      end)
    end)
  end
end)
