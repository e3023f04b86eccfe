-- scripts/check_imports.lua, on a copy of the sources with one wrong line.
local helper = require "support.helper"

local function check_with(path, line)
  local run
  helper.in_folder(function(folder)
    helper.expect(helper.run({ "-r", "lua", "src", folder }, { program = "cp" }), 0)
    helper.write(folder .. "/" .. path, line .. "\n" .. helper.read(path))
    run = helper.run { "scripts/check_imports.lua", folder }
  end)
  return run
end

describe("the import rule", function()
  it("holds in the sources", function()
    helper.expect(helper.run { "scripts/check_imports.lua" }, 0)
  end)

  for expected, change in pairs {
    ["plan must not import job"] = {
      "lua/distrun/plan/init.lua",
      'local a = lazy "distrun.job.handle"',
    },
    ["util must not import init"] = { "lua/distrun/util/size.lua", 'local a = require "distrun"' },
    ["bench must not import check"] = {
      "lua/distrun/bench/init.lua",
      'local a = require "distrun.check"',
    },
    ["rank must not import cli"] = {
      "lua/distrun/rank/serve.lua",
      'local name = "distrun.cli.run"',
    },
    ["api must not import repl"] = {
      "lua/distrun/api/spawn.lua",
      'local a = lazy "distrun.repl.rank"',
    },
    ["there is no module distrun.util.gone"] = {
      "lua/distrun/init.lua",
      'local a = lazy "distrun.util.gone"',
    },
    ["in the file's header"] = { "lua/distrun/main.lua", 'function f() require "distrun.cli" end' },
    ["has no function gone"] = { "lua/distrun/main.lua", 'local a = lazy "distrun.cli" a.gone()' },
    ["import cycle"] = { "lua/distrun/plan/program.lua", 'local a = lazy "distrun.plan"' },
    ["control must not import core"] = { "src/control/gate.c", '#include "core/group.h"' },
    ["only bind and host"] = { "src/core/group.c", "#include <lua.h>" },
  } do
    it("finds that " .. expected, function()
      helper.expect(check_with(change[1], change[2]), 1, expected)
    end)
  end
end)
