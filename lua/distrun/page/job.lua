-- The part of a page that shows a job's --report: its cause, its attempts, and its ranks with their stacks.
local duration = require "distrun.util.duration"
local host_list = require "distrun.util.host_list"
local html = require "distrun.page.html"
local lists = require "distrun.util.lists"
local plural = require "distrun.util.plural"
local ranks = require "distrun.util.ranks"
local shape = require "distrun.util.shape"
local signal = require "distrun.process.signal"

local job_page = {}

local tag = html.tag

local VERSION = 1
-- The stacks on a page take about this many bytes in all. Each gets its share, but never under the least.
local STACK_BYTES, LEAST_STACK_BYTES = 2 ^ 19, 400
local CAUSE = {
  ["kind?"] = "string",
  ["message?"] = "string",
  ["ranks?"] = { "number" },
  ["hosts?"] = { "string" },
  ["role?"] = "string",
}
-- stylua: ignore
local SHAPE = {
  ["exit_code?"] = "number", ["restarts?"] = "number", ["cause?"] = CAUSE,
  ["attempts?"] = { { started = "number", ended = "number", hosts = { "string" }, ["cause?"] = CAUSE } },
  ranks = { {
    rank = "number", ["role?"] = "string", ["host?"] = "string", ["exit_code?"] = "number", ["signal?"] = "number",
    ["last_call?"] = "string", ["location?"] = "string", ["traceback?"] = "string",
  } },
}

---@param data table decoded JSON, which is changed
---@return string? err completes a sentence that starts with the file's name
function job_page.validate(data)
  if data.version ~= VERSION then
    return ("has format version %s, but this distrun reads version %d"):format(
      data.version,
      VERSION
    )
  end
  local err = shape.check(data, SHAPE)
  return err and "is damaged: " .. err
end

---@param attempts table[]
---@return distrun.Content
local function tabulate_attempts(attempts)
  local rows = {}
  for i, attempt in ipairs(attempts) do
    local cause = attempt.cause
    rows[i] = {
      i - 1,
      os.date("!%Y-%m-%d %H:%M:%S", attempt.started),
      duration.format(math.max(attempt.ended - attempt.started, 0)),
      host_list.fold(attempt.hosts),
      {
        html.badge(not cause, cause and cause.kind or "ok"),
        " ",
        cause and html.shorten(cause.message or "", 400),
      },
    }
  end
  return rows[1]
    and {
      tag("h3", "Attempts"),
      html.table({ ">", "Started (UTC)", ">Lasted", "Hosts", "End" }, rows),
    }
end

---@param rank table
---@return string
local function describe_end(rank)
  return rank.signal and "SIG" .. signal.name(rank.signal)
    or rank.exit_code and "status " .. rank.exit_code
    or "not seen"
end

---Ranks that have ended alike share a row. Those that are to blame come first.
---@param report table
---@return distrun.Content
local function tabulate_ranks(report)
  local cause, texts, is_blamed = report.cause or {}, {}, {}
  for i, rank in ipairs(report.ranks) do
    is_blamed[i] = lists.index_of(cause.ranks or {}, rank.rank) ~= nil
      and (cause.role or rank.role) == rank.role
    local fields =
      { tostring(is_blamed[i]), rank.role or "", describe_end(rank), rank.last_call or "" }
    texts[i] = table.concat(fields, "\0")
      .. "\0"
      .. (rank.location or "")
      .. "\0"
      .. (rank.traceback or "")
  end
  local groups, blamed, others = ranks.fold(texts), {}, {}
  local limit = math.max(STACK_BYTES / #groups, LEAST_STACK_BYTES)
  for _, group in ipairs(groups) do
    local first, is_cause = report.ranks[group.ranks[1]], is_blamed[group.ranks[1]]
    local function collect(field)
      return lists.map(group.ranks, function(index)
        return report.ranks[index][field]
      end)
    end
    local is_first_cause = is_cause and not blamed[1]
    local stack = first.traceback
      and tag("pre", html.shorten(first.traceback, is_first_cause and STACK_BYTES / 8 or limit))
    table.insert(is_cause and blamed or others, {
      {
        (first.role or "main") ~= "main" and first.role .. " ",
        ranks.format(collect "rank"),
        " ",
        is_cause and html.badge(false, "cause"),
      },
      host_list.fold(collect "host"),
      describe_end(first),
      {
        html.shorten(first.location or "", 200),
        first.last_call and tag("div.muted", "last call: ", html.shorten(first.last_call, 200)),
        stack and (is_first_cause and stack or html.details("Stack", stack)),
      },
    })
  end
  return groups[1]
    and {
      tag("h3", "Ranks"),
      html.table({ "Ranks", "Hosts", "End", "Where" }, lists.union { blamed, others }),
    }
end

---@param report table
---@param path string
---@return distrun.PagePart
function job_page.describe(report, path)
  local cause, attempts, is_ok = report.cause or {}, report.attempts or {}, report.ok == true
  local hosts = host_list.fold(cause.hosts or {})
  local finding = {
    where = hosts ~= "" and hosts or "job",
    detail = (cause.ranks or {})[1] and ranks.label(cause.ranks) or path,
    test = cause.kind or "error",
    message = cause.message or "it has failed",
  }
  local ending = is_ok and "succeeded"
    or report.exit_code and "ended with status " .. report.exit_code
    or "has not ended"
  return {
    title = "Job",
    paths = { path },
    date = attempts[1] and os.date("!%Y-%m-%dT%H:%M:%SZ", attempts[1].started) --[[@as string]],
    is_ok = is_ok,
    summary = ("%s, with %s and %s"):format(
      ending,
      plural(#report.ranks, "rank"),
      plural(report.restarts or 0, "restart")
    ),
    findings = { not is_ok and finding or nil },
    content = { tabulate_attempts(attempts), tabulate_ranks(report) },
  }
end

return job_page
