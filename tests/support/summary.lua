-- busted's output: a line for each spec file, every failure and skip, and a closing count.
local dist = require "distrun"

return function()
  local busted = require "busted"
  local handler = require "busted.outputHandlers.base"()
  local started

  local function on(event, action)
    busted.subscribe(event, function(...)
      action(...)
      return nil, true -- or later subscribers never hear of it
    end)
  end

  local function list(heading, entries)
    for _, entry in ipairs(entries) do
      print(("\n%s: %s\n%s"):format(heading, entry.name, tostring(entry.message)))
    end
  end

  on({ "file", "start" }, function()
    started = dist.now()
  end)
  on({ "file", "end" }, function(file)
    print(("%-52s %6.1f s"):format(file.name, dist.now() - started))
  end)
  on({ "suite", "end" }, function()
    list("SKIPPED", handler.pendings)
    list("FAILED", handler.failures)
    list("FAILED", handler.errors)
    local failed = handler.failuresCount + handler.errorsCount
    print(
      ("\n%d passed, %d failed, %d skipped"):format(
        handler.successesCount,
        failed,
        handler.pendingsCount
      )
    )
    if handler.successesCount + failed + handler.pendingsCount == 0 then
      os.exit(1)
    end
  end)
  return handler
end
