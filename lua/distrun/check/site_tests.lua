-- A site's own tests: functions by name, which each rank calls. One that raises an error is a finding.
local ranks = require "distrun.util.ranks"

local site_tests = {}

-- A test may take this many seconds more on one rank than on another.
local EXTRA_SECONDS = 60

---@param tests any
---@return string? err
function site_tests.validate(tests)
  if type(tests) ~= "table" or not next(tests) then
    return "it must give a table like { name = function() ... end }"
  end
  for name, body in next, tests do
    if type(name) ~= "string" or type(body) ~= "function" then
      return ("its entry %s must be a function with a name"):format(tostring(name))
    end
  end
  return nil
end

---@param script {name: string, text: string}
---@return table<string, function>? tests
---@return string? err
function site_tests.load(script)
  local chunk, err = loadstring((script.text:gsub("^#[^\n]*", "")), "@" .. script.name)
  if not chunk then
    return nil, err
  end
  local ok, tests = pcall(chunk)
  err = not ok and tostring(tests) or site_tests.validate(tests)
  return not err and tests or nil, err and ok and script.name .. ": " .. err or err
end

---The ranks of a host that have the same error share one finding.
---@param session distrun.CheckSession
---@param name string
---@param body function
function site_tests.run(session, name, body)
  local answers = session:step(name, "testing " .. name, function()
    local ok, raised = pcall(body)
    return { message = not ok and tostring(raised) or nil }
  end, EXTRA_SECONDS)
  local texts = {}
  for rank, answer in pairs(answers) do
    texts[rank] = answer.message and session.ranks[rank + 1].node .. " " .. answer.message
  end
  for _, side in ipairs(ranks.fold(texts)) do
    session:add_finding(side.ranks, name, "%s", side.text:match " (.*)")
  end
end

return site_tests
