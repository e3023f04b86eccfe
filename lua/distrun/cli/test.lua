-- distrun test: busted specs, with `with_comms` tests on fresh ranks, or all on the world of -n.
local harness = require "distrun.test.harness"
local lazy = require "distrun.util.lazy"
local lists = require "distrun.util.lists"

local launch_mode = lazy "distrun.plan.launch_mode"
local run = lazy "distrun.cli.run"
local script = lazy "distrun.rank.script"
local world_owner = lazy "distrun.test.world_owner"

local HELP = [[
Usage: distrun [options] test [paths] [busted's options]

Runs busted specs, by default those in spec/. Each with_comms test gets fresh ranks; with -n N the
whole suite runs on one world of N ranks. --timeout is the time of a test (60s), and distrun's other
options (see distrun --help) are the tests' defaults.

]]

---@param line distrun.CommandLine
---@return integer? status
---@return string? err
return function(line)
  local arguments, options = line.rest, line.options
  script.add_searchers()
  local missing = harness.find_busted()
  if missing or line.flags.eval then
    return nil, missing or "test takes no -e before its name"
  elseif lists.index_of(arguments, "--help") or lists.index_of(arguments, "-h") then
    local _, text = require "busted.modules.cli"({}):parse { "--help" }
    print(
      HELP
        .. (text:match "OPTIONS:.*" or text)
          :gsub("^OPTIONS:", "busted's options:")
          :gsub("; re%-run with %-%-help.*", "")
    )
    return 0
  end
  if harness.only_lists(arguments) then
    options.nproc, options.nproc_per_node, options.hosts, options.nnodes = nil, nil, nil, nil
  elseif launch_mode.asks_for_ranks(options) then
    local program =
      { arguments = { "distrun", "test" }, title = "test " .. table.concat(arguments, " ") }
    return world_owner.run(run.new_owner(line, program), arguments)
  end
  arguments[0] = "test"
  local text = 'require("distrun.test.harness").main(...)'
  return run.run_script(
    line,
    { name = "=[distrun] test", text = text, arguments = arguments },
    true
  )
end
