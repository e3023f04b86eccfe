-- A site's own tests: functions by name, which each rank calls. One that raises an error is a finding.
local identity = require "distrun.process.identity"
local lists = require "distrun.util.lists"
local json = require "distrun.util.json"
local ranks = require "distrun.util.ranks"

local site_tests = {}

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

---@param raised any
---@return {message: string, blamed: integer?}
local function describe_error(raised)
  if type(raised) == "table" and getmetatable(raised) then
    local blamed = type(raised.ranks) == "table" and raised.ranks[1] or nil
    return { message = tostring(raised), blamed = blamed ~= identity.rank and blamed or nil }
  end
  local is_data, text = pcall(json.encode, raised)
  text = "raised " .. (is_data and text or "a " .. type(raised))
  return { message = type(raised) == "string" and raised or text }
end

---The ranks of a host that have the same error share one finding.
---@param session distrun.CheckSession
---@param name string
---@param body function
function site_tests.run(session, name, body)
  local answers = session:step(name, "testing " .. name, function()
    local ok, raised = pcall(body)
    return not ok and describe_error(raised) or {}
  end)
  local at_fault = lists.union(lists.pluck(session.findings, "ranks"))
  for rank, answer in pairs(answers) do
    at_fault[#at_fault + 1] = answer.message and not answer.blamed and rank or nil
  end
  local texts = {}
  for rank, answer in pairs(answers) do
    -- A rank that has only waited for one that is at fault is healthy.
    local is_victim = answer.blamed and lists.index_of(at_fault, answer.blamed)
    if answer.message and not is_victim then
      texts[rank] = session.ranks[rank + 1].node .. " " .. answer.message
    end
  end
  for _, side in ipairs(ranks.fold(texts)) do
    session:add_finding(side.ranks, name, "%s", side.text:match " (.*)")
  end
end

return site_tests
