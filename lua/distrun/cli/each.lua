-- distrun each: runs a command once on each host, and prints equal output once, under its hosts' names.
local absent_hosts = require "distrun.api.absent_hosts"
local host_list = require "distrun.util.host_list"
local lists = require "distrun.util.lists"
local owner_output = require "distrun.job.owner_output"
local ranks = require "distrun.util.ranks"
local run = require "distrun.cli.run"

-- As for ssh, this status says that a host could not be reached.
local UNREACHABLE = 255
local JOIN_TIMEOUT = 30

---@class distrun.HostRow
---@field host string
---@field status integer
---@field stdout? string
---@field stderr? string
---@field problem? string

---@param rank distrun.RankOutcome
---@param result distrun.CommandResult|false
---@param program string
---@return distrun.HostRow
local function describe(rank, result, program)
  if not result then
    local problem = rank.is_lost and "the host was lost" or "the command did not finish"
    return { host = rank.host, status = UNREACHABLE, problem = problem }
  elseif not result.code then
    return {
      host = rank.host,
      status = 127,
      problem = ("cannot run %s: %s"):format(program, result.stdout),
    }
  end
  return {
    host = rank.host,
    status = result.code,
    stdout = result.stdout,
    stderr = result.stderr,
    problem = result.is_timed_out and "did not end within the timeout"
      or result.code ~= 0 and "exited with status " .. result.code
      or nil,
  }
end

---@param stream file*
---@param rows distrun.HostRow[]
---@param field string
local function print_folded(stream, rows, field)
  local texts = {}
  for i, row in ipairs(rows) do
    texts[i] = row[field] ~= "" and row[field] or nil
  end
  for _, side in ipairs(ranks.fold(texts)) do
    local label = host_list.fold(lists.map(side.ranks, function(index)
      return rows[index].host
    end))
    for line in side.text:gsub("[^\n]$", "%0\n"):gmatch "[^\n]*\n" do
      stream:write(label, ": ", line)
    end
  end
  stream:flush()
end

---@param rows distrun.HostRow[]
---@param absent distrun.AbsentHost[]
---@return integer status the highest
local function publish(rows, absent)
  local status = 0
  for _, each in ipairs(absent) do
    local problem = each.message:gsub("^cannot start distrun on %S+: ", "cannot start distrun: ")
    table.insert(rows, { host = each.host, status = UNREACHABLE, problem = problem })
  end
  for _, row in ipairs(rows) do
    status = math.max(status, row.status)
  end
  print_folded(io.stdout, rows, "stdout")
  print_folded(io.stderr, rows, "stderr")
  print_folded(io.stderr, rows, "problem")
  return status
end

---@type distrun.CommandFunction
return function(line)
  local options, words = line.options, line.rest
  if not words[1] then
    return nil, "each needs a command to run"
  elseif options.nproc or (options.nproc_per_node or 1) ~= 1 then
    return nil, "each runs its command once on each host, so it takes no number of ranks"
  end
  -- One word is a line for the shell, as for ssh. Several are a program and its exact arguments.
  local call = { "distrun.rank.command", "run", #words == 1 and { "sh", "-c", words[1] } or words }
  call[4] = (options.timeout or 0) > 0 and options.timeout or nil
  options.nproc_per_node, options.device, options.backend, options.bind = 1, "cpu", nil, "none"
  options.keep_going, options.max_restarts, options.timeout =
    true, nil, options.timeout or JOIN_TIMEOUT
  local owner = run.new_owner(
    line,
    { arguments = { "distrun", "each" }, title = "each " .. table.concat(words, " ") }
  )
  local absent = {}
  local plan, err = absent_hosts.plan(owner, absent)
  if not plan then
    return not err and publish({}, absent) or nil, err
  end
  local function judge(outcome)
    local rows = lists.map(outcome.ranks, function(rank)
      return describe(rank, outcome.results[rank.rank + 1], words[1])
    end)
    local status = publish(rows, absent)
    if not outcome.ok and outcome.has_job_error then
      owner_output.print_report(outcome)
    elseif status ~= 0 and (outcome.ok or outcome.cause.kind == "peer_failed") then
      outcome:overrule(status, "the command has not succeeded on all hosts")
    end
  end
  local outcome
  outcome, err = owner:run(plan, { request = { call = call }, judge = judge })
  return outcome and outcome.exit_code, err
end
