-- Joins the JSON files of checks, benchmarks and jobs into one HTML page. The page has no script, and
-- loads nothing.
local baseline = require "distrun.bench.baseline"
local bench_page = require "distrun.page.bench"
local check_page = require "distrun.page.check"
local check_report = require "distrun.check.report"
local file = require "distrun.util.file"
local html = require "distrun.page.html"
local job_page = require "distrun.page.job"
local lists = require "distrun.util.lists"
local native = require "distrun.native"
local plural = require "distrun.util.plural"
local style = require "distrun.page.style"
local try_decode_json = require "distrun.util.try_decode_json"

local page = {}

---@class distrun.PageFinding
---@field where string
---@field detail string
---@field test string
---@field message string

---What one file, or the runs of one benchmark, add to a page.
---@class distrun.PagePart
---@field title string
---@field paths string[]
---@field date? string
---@field is_ok boolean
---@field summary string
---@field findings distrun.PageFinding[]
---@field content distrun.Content

local tag = html.tag

local FINDINGS_SHOWN, MESSAGE_BYTES = 25, 1000
local DOCUMENT = [[
<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>%s</title><style>
%s</style></head>
<body>%s</body></html>
]]

---@param path string
---@param by_kind table<string, table[]> gets what the file holds
---@return string? err
local function read_file(path, by_kind)
  local text, err = file.read_text(path)
  if not text then
    return err
  end
  local data
  data, err = try_decode_json(text)
  local kind = type(data) == "table"
    and (data.findings and "check" or data.rows and "bench" or data.ranks and "job")
  local validators =
    { check = check_report.validate, bench = baseline.validate, job = job_page.validate }
  err = err
    or not kind and "is not the JSON of a job, a benchmark or a check"
    or validators[kind](data)
  if err then
    return path .. " " .. err
  end
  table.insert(by_kind[kind], { path = path, report = data })
  return nil
end

---@param paths string[]
---@return distrun.PagePart[]? parts
---@return string? err
local function read_parts(paths)
  local by_kind = { check = {}, bench = {}, job = {} }
  for _, path in ipairs(lists.union { paths }) do
    local err = read_file(path, by_kind)
    if err then
      return nil, err
    end
  end
  return lists.union {
    lists.map(by_kind.check, function(each)
      return check_page(each.report, each.path)
    end),
    lists.map(bench_page.group(by_kind.bench), bench_page.describe),
    lists.map(by_kind.job, function(each)
      return job_page.describe(each.report, each.path)
    end),
  }
end

---@param findings distrun.PageFinding[]
---@return distrun.Content
local function list_findings(findings)
  local first, rest = {}, {}
  for i, each in ipairs(findings) do
    table.insert(i <= FINDINGS_SHOWN and first or rest, {
      { tag("strong", html.shorten(each.where, 200)), tag("div.muted", each.detail) },
      html.badge(false, each.test),
      html.shorten(each.message, MESSAGE_BYTES),
    })
  end
  local headings = { "Where", "Test", "What" }
  local more = rest[1] and html.details(#rest .. " more", html.table(headings, rest))
  return first[1]
    and tag("section#findings", tag("h2", "Findings"), html.table(headings, first), more)
end

---@param part distrun.PagePart
---@return distrun.Markup
local function describe_source(part)
  local date = html.format_date(part.date)
  return tag("p.muted", table.concat(part.paths, ", "), date and " · " .. date)
end

---@param paths string[]
---@param title string
---@return string? document
---@return string? err
function page.render(paths, title)
  local parts, err = read_parts(paths)
  if not parts then
    return nil, err
  end
  local cards, sections, findings = {}, {}, lists.union(lists.pluck(parts, "findings"))
  for i, part in ipairs(parts) do
    local heading =
      tag("h2", part.title, html.badge(part.is_ok, part.is_ok and "passed" or "failed"))
    local card = tag(
      part.is_ok and "div.card" or "div.card bad",
      heading,
      tag("p", part.summary),
      describe_source(part)
    )
    cards[i] = html.link("part-" .. i, card)
    sections[i] =
      tag("section#part-" .. i, tag("h2", part.title), describe_source(part), part.content)
  end
  local verdict = plural(#findings, "finding")
  local body = html.render {
    tag("h1", title, html.badge(#findings == 0, verdict)),
    tag("div.cards", cards),
    list_findings(findings),
    sections,
    tag("footer", "Made by distrun ", native.version),
  }
  return DOCUMENT:format(html.render(title), style, body)
end

return page
