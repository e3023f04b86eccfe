-- The hosts of scripts/simulate-hosts, and the programs that scripts/test --interop has installed.
local assert = require "luassert"
local helper = require "support.helper"

local hosts = {}

hosts.tools = helper.root .. "/build/tools"
hosts.python = hosts.tools .. "/torch/bin/python"

-- Starts a command line whose first word is the program.
function hosts.start(words, options)
  words = helper.join(words)
  local program = table.remove(words, 1)
  return helper.start(words, setmetatable({ program = program }, { __index = options }))
end

function hosts.run(words, options)
  return hosts.start(words, options):finish(5)
end

function hosts.must(words, options)
  return helper.expect(hosts.run(words, options), 0).stdout
end

-- What ssh starts lacks the variable by which the helper knows a run's processes.
function hosts.expect_nothing_left(seconds)
  local left
  local function is_clear()
    left = hosts.run { "pgrep", "--list-full", "--runstates=R,S,D,T", "^(distrun|sleep)$" }
    left = left.stdout:gsub("[^\n]* %-%-run=interop[^\n]*\n", "")
    return left == ""
  end
  assert.is_true(pcall(helper.wait_until, is_clear, "", seconds or 5), left)
end

return hosts
