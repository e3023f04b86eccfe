-- Compares a check with an earlier one. A check by itself compares hosts only with each other, and so
-- misses a fault that all of them share.
local Session = require "distrun.check.session"
local lists = require "distrun.util.lists"

local baseline = {}

---@class distrun.CheckComparison
---@field name string
---@field measured number
---@field earlier number
---@field unit string

---@param rates number[]
---@return number?
local function find_typical(rates)
  local seconds = Session.typical_time(lists.map(rates, function(rate)
    return rate > 0 and 1 / rate or nil
  end))
  return seconds and 1 / seconds
end

---@param report distrun.CheckReport
---@return table<string, number> figures by name
local function list_figures(report)
  local rates =
    { memory = {}, compute = {}, ["links within a host"] = {}, ["links between hosts"] = {} }
  for _, rank in ipairs(report.ranks) do
    table.insert(rates.memory, rank.memory_gbps or 0)
    table.insert(rates.compute, rank.gflops or 0)
  end
  for _, link in ipairs(report.links) do
    local a, b = report.ranks[link.ranks[1] + 1], report.ranks[link.ranks[2] + 1]
    table.insert(
      rates[a.node == b.node and "links within a host" or "links between hosts"],
      link.gbps
    )
  end
  for _, result in ipairs(report.scale or {}) do
    local name = result.name == "world" and "the whole world" or "rails"
    rates[name] = rates[name] or {}
    table.insert(rates[name], result.gbps)
  end
  local figures = {}
  for name, list in next, rates do
    figures[name] = find_typical(list)
  end
  return figures
end

---@param report distrun.CheckReport
---@return string?
local function find_network(report)
  return lists.map(report.ranks, function(rank)
    return rank.network
  end)[1]
end

---Adds the findings, and the field `baseline`.
---@param report distrun.CheckReport
---@param earlier distrun.CheckReport
---@param path string
---@param slowdown number
function baseline.compare(report, earlier, path, slowdown)
  local function add_finding(format, ...)
    local finding =
      { ranks = {}, host = "all hosts", test = "baseline", message = format:format(...) }
    table.insert(report.findings, finding)
  end
  report.baseline = { path = path, date = earlier.date, compared = {} }
  local old = list_figures(earlier)
  local has_same_messages = (earlier.message_bytes or report.message_bytes) == report.message_bytes
  if not has_same_messages then
    local reason = "bandwidths between ranks are not compared, since it had another --message"
    table.insert(report.skipped, { test = "baseline", reason = reason })
  end
  for name, measured in pairs(list_figures(report)) do
    local unit = name == "compute" and "GFLOP/s" or "GB/s"
    if old[name] and (has_same_messages or name == "memory" or name == "compute") then
      local comparison = { name = name, measured = measured, earlier = old[name], unit = unit }
      table.insert(report.baseline.compared, comparison)
      if measured * slowdown < old[name] then
        add_finding("%s: %.3f %s, against %.3f in the baseline", name, measured, unit, old[name])
      end
    end
  end
  if not report.baseline.compared[1] then
    add_finding("%s has no figure to compare with", path)
  end
  local old_network = find_network(earlier)
  if find_network(report) == "Socket" and (old_network or "Socket") ~= "Socket" then
    add_finding("NCCL uses TCP sockets, and used %s in the baseline", old_network)
  end
end

return baseline
