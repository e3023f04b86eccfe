-- JSON files for `distrun report`, of a cluster of any size whose names and errors are full of markup.
local dist = require "distrun"
local helper = require "support.helper"

local reports = {}

reports.MARKUP =
  [[<img src="http://127.0.0.1:9/x" onerror="throw 1"></pre></svg><script>throw 2</script>&amp;]]

local function host_of(rank)
  return rank < 8 and reports.MARKUP or "node" .. math.floor(rank / 8)
end

local function make_check(count)
  local check = { version = 1, ok = false, findings = {}, ranks = {}, links = {} }
  for rank = 0, count - 1 do
    check.ranks[rank + 1] =
      { rank = rank, host = host_of(rank), node = math.floor(rank / 8), memory_gbps = 9 }
    check.findings[rank + 1] =
      { ranks = { rank }, host = host_of(rank), test = reports.MARKUP, message = reports.MARKUP }
    for partner = rank + 1, count - 1, 9 do
      table.insert(check.links, { ranks = { rank, partner }, gbps = 40 + (rank + partner) % 9 })
    end
  end
  return check
end

local function make_job(count)
  local cause = { kind = "error", ranks = { 1 }, hosts = { host_of(1) }, message = reports.MARKUP }
  local job = { version = 1, ok = false, exit_code = 1, restarts = 0, cause = cause, ranks = {} }
  job.attempts = { { started = 0, ended = 1, hosts = { host_of(1) }, cause = cause } }
  for rank = 0, count - 1 do
    local traceback = (reports.MARKUP .. rank .. "\n"):rep(100)
    job.ranks[rank + 1] =
      { rank = rank, host = host_of(rank), location = reports.MARKUP, traceback = traceback }
  end
  return job
end

-- Writes the page, and gives its path.
function reports.write_page(folder, count)
  local bench = dist.json.decode(helper.read "tests/release/formats/bench-1.json")
  bench.system.hosts, bench.system.device_name = { reports.MARKUP }, reports.MARKUP
  local words = { "report", "--title", reports.MARKUP, "-o", folder .. "/page.html" }
  for name, data in pairs { check = make_check(count), job = make_job(count), ["<b>"] = bench } do
    words[#words + 1] = helper.write(("%s/%s.json"):format(folder, name), dist.json.encode(data))
  end
  helper.expect(helper.run(words), 0)
  return folder .. "/page.html"
end

return reports
