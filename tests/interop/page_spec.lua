-- The page of `distrun report` in Chromium, which is driven over its debugging pipe, and the nightly
-- example that makes such a page.
local dist = require "distrun"
local helper = require "support.helper"
local hosts = require "support.hosts"
local reports = require "support.reports"
local uv = require "luv"

-- Gives the events of loading a page, and the values of some expressions in it.
local function open_in_browser(folder, path, expressions)
  local commands, answers = uv.new_pipe(), uv.new_pipe()
  local flags = "--headless --no-sandbox --disable-gpu --remote-debugging-pipe --user-data-dir="
    .. folder
  local has_exited, process = false, nil
  process = assert(
    uv.spawn(
      "chromium",
      { args = helper.words(flags), stdio = { nil, nil, nil, commands, answers } },
      function()
        has_exited = true
        process:close()
      end
    )
  )
  local unread, events, results, session = "", {}, {}, nil
  answers:read_start(function(_, bytes)
    unread = (unread .. (bytes or "")):gsub("(%Z+)%z", function(text)
      local message = dist.json.decode(text)
      results[message.id or message.method] = message.result or message.error or true
      events[#events + 1] = message.method and message
      return ""
    end)
  end)
  local count = 0
  local function call(method, params)
    count = count + 1
    commands:write(
      dist.json.encode { id = count, method = method, params = params, sessionId = session } .. "\0"
    )
    return helper.wait_until(function()
      return results[count] or has_exited
    end, method)
  end
  local target = call("Target.createTarget", { url = "about:blank" }).targetId
  session = call("Target.attachToTarget", { targetId = target, flatten = true }).sessionId
  for _, domain in ipairs { "Page", "Network", "Runtime", "Log" } do
    call(domain .. ".enable")
  end
  call("Page.setBypassCSP", { enabled = true }) -- So only the escaping protects the page.
  results["Page.loadEventFired"] = nil
  call("Page.navigate", { url = "file://" .. path })
  helper.wait_until(function()
    return results["Page.loadEventFired"]
  end, "the page")
  local values = {}
  for i, expression in ipairs(expressions) do
    values[i] = call("Runtime.evaluate", { expression = expression }).result.value
  end
  session = nil
  call "Browser.close"
  helper.wait_until(function()
    return has_exited
  end, "the browser's end")
  commands:close()
  answers:close()
  return events, values
end

local function list_troubles(events, path)
  local troubles = {}
  for _, event in ipairs(events) do
    local url = event.method == "Network.requestWillBeSent" and event.params.request.url
    local is_error = event.method == "Runtime.exceptionThrown" or event.method == "Log.entryAdded"
    troubles[#troubles + 1] = is_error and event.method or url ~= "file://" .. path and url or nil
  end
  return troubles
end

it("a page has no script error and no request, and its markup stays text", function()
  helper.in_folder(function(folder)
    local path = reports.write_page(folder, 16)
    local events, values = open_in_browser(folder .. "/profile", path, {
      "document.title",
      "document.querySelector('#findings td strong').textContent",
      "document.querySelector('#findings td:last-child').textContent",
      "document.querySelectorAll('img, script, b').length",
      "document.querySelectorAll('svg').length",
    })
    assert.same({}, list_troubles(events, path))
    assert.same({ reports.MARKUP, reports.MARKUP, reports.MARKUP, 0, 2 }, values)
    path = helper.write(folder .. "/raw.html", reports.MARKUP) -- The test would see the opposite.
    local troubles =
      table.concat(list_troubles(open_in_browser(folder .. "/profile", path, {}), path), " ")
    assert.is_true(
      troubles:find "exceptionThrown" ~= nil and troubles:find "127.0.0.1:9" ~= nil,
      troubles
    )
  end)
end)

it("the nightly example accepts three hosts, and still measures two when one is down", function()
  helper.in_folder(function(folder)
    local function night(...)
      local sweep = { "-b1M", "-e1M", "--iters=3", ... }
      return hosts.run(
        helper.join(
          { helper.binary, "--timeout=10", "examples/nightly.lua", "node[1-3]:1", folder },
          sweep
        )
      )
    end
    assert.matches("^accepted", helper.expect(night(), 0).stdout)
    finally(function()
      hosts.must { "ip", "link", "set", "node3", "up" }
    end)
    hosts.must { "ip", "link", "set", "node3", "down" }
    helper.expect(night "--tolerance=1e6%", 3, "so bus bandwidths are compared")
    assert.matches(
      "1 finding.*node3.*join.*Time against baseline",
      helper.read(folder .. "/report.html")
    )
  end)
end)
