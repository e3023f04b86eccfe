-- The part of a page that shows a check.
local check_report = require "distrun.check.report"
local heat_map = require "distrun.check.heat_map"
local html = require "distrun.page.html"
local lists = require "distrun.util.lists"
local ranks = require "distrun.util.ranks"

local tag = html.tag

---@param format string
---@param values number[]
---@return string? range like "3.1 to 4.2"
local function format_range(format, values)
  table.sort(values)
  local least, most = format:format(values[1] or 0), format:format(values[#values] or 0)
  return values[1] and (least == most and least or least .. " to " .. most)
end

---@param report distrun.CheckReport
---@return distrun.Markup
local function tabulate_hosts(report)
  local names, has_finding, rows = {}, {}, {}
  for i, rank in ipairs(report.ranks) do
    names[i] = rank.host or "unknown"
  end
  for _, finding in ipairs(report.findings) do
    for _, rank in ipairs(finding.ranks) do
      has_finding[names[rank + 1] or false] = true
    end
  end
  for i, host in ipairs(ranks.fold(names)) do
    local function collect(field)
      return lists.map(host.ranks, function(index)
        return report.ranks[index][field]
      end)
    end
    rows[i] = {
      tag("span.name", host.text),
      ranks.format(collect "rank"),
      format_range("%.1f", collect "memory_gbps"),
      format_range("%.1f", collect "gflops"),
      table.concat(lists.union { collect "network" }, ", "),
      html.badge(
        not has_finding[host.text],
        has_finding[host.text] and "has findings" or "healthy"
      ),
    }
  end
  local headings = { "Host", "Ranks", ">Memory (GB/s)", ">Products (GFLOP/s)", "Network", "State" }
  return html.details("All hosts", html.table(headings, rows))
end

---@param report distrun.CheckReport
---@return distrun.Content
local function describe_figures(report)
  local scale = lists.map(report.scale or {}, function(result)
    return { result.name, result.size, ("%.3f"):format(result.gbps) }
  end)
  local compared = lists.map(report.baseline and report.baseline.compared or {}, function(each)
    local function show(value)
      return ("%.3f %s"):format(value, each.unit)
    end
    return {
      each.name,
      show(each.measured),
      show(each.earlier),
      ("%+.0f%%"):format((each.measured / each.earlier - 1) * 100),
    }
  end)
  return {
    scale[1] and {
      tag("h3", "all_reduce at scale"),
      html.table({ "Group", ">Ranks", ">Bus bandwidth (GB/s)" }, scale),
    },
    compared[1] and {
      tag("h3", "Against the baseline ", report.baseline.path),
      html.table({ "Typical of", ">Now", ">Then", ">Change" }, compared),
    },
    lists.map(report.skipped or {}, function(each)
      return tag("p.muted", each.test, " was not tested in full: ", each.reason)
    end),
  }
end

---@param report distrun.CheckReport
---@param path string
---@return distrun.PagePart
return function(report, path)
  return {
    title = "Check",
    paths = { path },
    date = report.date,
    is_ok = not report.findings[1],
    summary = check_report.summarise(report),
    findings = lists.map(report.findings, function(each)
      local device = each.device ~= "cpu" and each.device
      local detail = (each.ranks[1] and ranks.label(each.ranks) or "")
        .. (device and ", " .. device or "")
      return { where = each.host, detail = detail, test = each.test, message = each.message }
    end),
    content = {
      report.links[1] and html.figure(heat_map.draw(report)),
      describe_figures(report),
      report.ranks[1] and tabulate_hosts(report),
    },
  }
end
