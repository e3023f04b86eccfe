-- A check's report as text and as files, and the reader of its JSON.
local file = require "distrun.util.file"
local heat_map = require "distrun.check.heat_map"
local host_list = require "distrun.util.host_list"
local json = require "distrun.util.json"
local lists = require "distrun.util.lists"
local native = require "distrun.native"
local plural = require "distrun.util.plural"
local ranks = require "distrun.util.ranks"
local shape = require "distrun.util.shape"
local try_decode_json = require "distrun.util.try_decode_json"

local check_report = {}

local VERSION = 1
-- stylua: ignore
local SHAPE = {
  ["date?"] = "string", ["message_bytes?"] = "number",
  findings = { { ranks = { "number" }, host = "string", test = "string", message = "string", ["device?"] = "string" } },
  ranks = { {
    rank = "number", ["host?"] = "string", ["node?"] = "number", ["device?"] = "string", ["id?"] = "string",
    ["memory_gbps?"] = "number", ["gflops?"] = "number", ["network?"] = "string",
  } },
  links = { { ranks = { "number" }, gbps = "number" } },
  ["scale?"] = { { name = "string", size = "number", gbps = "number" } },
  ["skipped?"] = { { test = "string", reason = "string" } },
  ["baseline?"] = {
    path = "string", compared = { { name = "string", measured = "number", earlier = "number", unit = "string" } },
  },
}

---@param data any decoded JSON, which is changed
---@return string? err completes a sentence that starts with the file's name
function check_report.validate(data)
  if type(data) ~= "table" or not data.findings then
    return "is not the JSON of a check"
  elseif data.version ~= VERSION then
    return ("has format version %s, but this distrun reads version %d"):format(
      data.version,
      VERSION
    )
  end
  local err = shape.check(data, SHAPE)
  for _, link in ipairs(not err and data.links or {}) do
    if
      #link.ranks ~= 2
      or not data.ranks[link.ranks[1] + 1]
      or not data.ranks[link.ranks[2] + 1]
    then
      err = "a link does not have two of its ranks"
    end
  end
  return err and "is damaged: " .. err
end

---@param path string
---@return distrun.CheckReport? report
---@return string? err
function check_report.read(path)
  local text, err = file.read_text(path)
  if not text then
    return nil, err
  end
  local data
  data, err = try_decode_json(text)
  err = err or check_report.validate(data)
  return not err and data or nil, err and path .. " " .. err
end

---@param report distrun.CheckReport
---@return string
function check_report.summarise(report)
  local hosts = lists.union {
    lists.map(report.ranks, function(rank)
      return rank.host
    end),
  }
  local findings, count = plural(#report.findings, "finding"), plural(#report.ranks, "rank")
  return ("%s among %s on %s"):format(findings, count, plural(#hosts, "host"))
end

---@param report distrun.CheckReport
---@return string
function check_report.format(report)
  local lines = lists.map(report.findings, function(each)
    local who = each.ranks[1] and ranks.label(each.ranks) .. " on " .. each.host or each.host
    local device = each.device and each.device ~= "cpu" and " (" .. each.device .. ")" or ""
    return ("%s%s: %s: %s\n"):format(who, device, each.test, each.message)
  end)
  if report.baseline then
    local names = table.concat(lists.pluck(report.baseline.compared, "name"), ", ")
    lines[#lines + 1] = ("compared with %s: %s\n"):format(
      report.baseline.path,
      names:match ".+" or "nothing"
    )
  end
  return table.concat(lines) .. check_report.summarise(report) .. "\n"
end

---@param report distrun.CheckReport
---@param given? distrun.Host[] nil where the user has named none, so that each has its ranks as slots
---@return distrun.Host[] hosts those that took part, and have no finding
function check_report.list_healthy(report, given)
  local hosts, by_name = {}, {}
  for _, rank in ipairs(report.ranks) do
    local name = rank.host --[[@as string]]
    if not by_name[name] then
      hosts[#hosts + 1] = { name = name, slots = 0 }
      by_name[name] = hosts[#hosts]
    end
    by_name[name].slots = by_name[name].slots + 1
  end
  for _, finding in ipairs(report.findings) do
    for _, rank in ipairs(finding.ranks) do
      by_name[report.ranks[rank + 1].host] = nil
    end
  end
  return lists.filter(given or hosts, function(host)
    return by_name[host.name]
  end)
end

---The text of each file that a check can write, by its option.
---@type table<string, fun(report: distrun.CheckReport, healthy: distrun.Host[]): string>
check_report.FORMS = { plot = heat_map.draw }

function check_report.FORMS.json(report)
  for _, finding in ipairs(report.findings) do
    finding.message, finding.test =
      native.repair_utf8(finding.message), native.repair_utf8(finding.test)
  end
  local kept = { version = VERSION, ok = not report.findings[1] }
  for key in pairs(SHAPE) do
    kept[key:match "^[^?]*"] = report[key:match "^[^?]*"]
  end
  return json.encode(kept, { indent = 2 }) .. "\n"
end

function check_report.FORMS.healthy(_, healthy)
  return table.concat(lists.map(healthy, function(host)
    return host_list.format_entry(host) .. "\n"
  end))
end

return check_report
