-- Where the standard streams of a rank lead: who reads the input, and what is shown, tagged and logged.
local bit = require "bit"

local rank_streams = {}

---@class distrun.RankOutput
---@field shows_stdout boolean
---@field shows_stderr boolean
---@field stdout_tag? string
---@field stderr_tag? string
---@field stdout_log? string
---@field stderr_log? string
---@field error_file? string

local STREAMS = { "stdout", "stderr" }

---Whether the logs are torchrun's, with a file for each stream, in place of our own.
---@param options distrun.JobOptions
---@return boolean
function rank_streams.has_torchrun_logs(options)
  local asks_for_files = options.tee
    or options.redirects
    or options.duplicate_stdout_filters
    or options.duplicate_stderr_filters
  return (asks_for_files or options.is_named_torchrun and options.log_dir) ~= nil
end

---Sets where this node writes torchrun's logs. The run's folder has the node in its name, since the
---files inside are named by local rank and the disk may be shared.
---@param plan distrun.Plan
---@param variables table<string, string> of this node
function rank_streams.plan_torchrun_logs(plan, variables)
  local options, suffix = plan.options, ("%s%x"):format(plan.id, plan.node)
  plan.tag_template = variables.TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE
  if options.log_dir == "/dev/null" then
    return
  elseif not options.log_dir then
    plan.private_log_dir = ("%s/torchelastic_%s"):format(variables.TMPDIR or "/tmp", suffix)
  end
  plan.torchrun_log_dir = ("%s/%s_%s/attempt_%d"):format(
    options.log_dir or plan.private_log_dir,
    (options.rdzv_id or plan.id):gsub("/", "_"),
    suffix,
    plan.attempt
  )
end

---Replaces $NAME and ${NAME}, and $$ by $, as the templates of Python do. Other names stay.
---@param template string
---@param values table<string, string|integer>
---@return string
function rank_streams.substitute(template, values)
  local parts = {}
  for part in (template:gsub("%$%$", "\0") .. "\0"):gmatch "(%Z*)%z" do
    parts[#parts + 1] = part:gsub("%$({?)([%w_]+)(}?)", function(opening, name, closing)
      if values[name] and (opening == "" or closing ~= "") then
        return values[name] .. (opening == "" and closing or "")
      end
    end)
  end
  return table.concat(parts, "$")
end

---@param plan distrun.Plan
---@param rank distrun.RankPlan
---@return string
local function tag_of_tee(plan, rank)
  local template = plan.tag_template ~= "" and plan.tag_template or "[${role_name}${local_rank}]:"
  return rank_streams.substitute(template, {
    role_name = plan.options.role or "default",
    rank = rank.rank,
    local_rank = rank.local_rank,
  })
end

---@param masks? distrun.StreamMasks
---@param rank distrun.RankPlan
---@param stream integer 1 or 2
---@return boolean
local function selects(masks, rank, stream)
  return masks ~= nil and bit.band(masks.all or masks[rank.local_rank] or 0, stream) ~= 0
end

---@param output table a distrun.RankOutput, which is changed
---@param plan distrun.Plan
---@param rank distrun.RankPlan
local function apply_torchrun_logs(output, plan, rank)
  local folder = plan.torchrun_log_dir and plan.torchrun_log_dir .. "/" .. rank.local_rank
  output.error_file = folder and folder .. "/error.json"
  for stream, name in ipairs(STREAMS) do
    local is_teed = selects(plan.options.tee, rank, stream)
    if is_teed or selects(plan.options.redirects, rank, stream) then
      output[name .. "_log"] = folder and ("%s/%s.log"):format(folder, name)
      output[name .. "_tag"] = tag_of_tee(plan, rank)
      output["shows_" .. name] = output["shows_" .. name] and is_teed
    end
  end
end

---@param plan distrun.Plan
---@param rank distrun.RankPlan
---@param has_terminal boolean the job's standard output is one
---@return distrun.RankOutput
function rank_streams.output_of(plan, rank, has_terminal)
  local options, is_multi_world = plan.options, plan.layout.is_multi_world
  local output = {
    shows_stdout = rank.is_shown and not plan.layout.hides_stdout,
    shows_stderr = rank.is_shown,
    stdout_log = rank.log,
    stderr_log = rank.log,
  }
  if (#plan.ranks > 1 or is_multi_world) and options.tag ~= false then
    local role = is_multi_world and plan.program.name and plan.program.name .. ":" or ""
    output.stderr_tag = ("[%s%d] "):format(role, rank.rank)
    if options.tag or has_terminal and not plan.mode.has_node_daemons then
      output.stdout_tag = output.stderr_tag
    end
  end
  if rank_streams.has_torchrun_logs(options) then
    apply_torchrun_logs(output, plan, rank)
  end
  return output
end

---The files that get a copy of some lines, as the fields of output_filter.
---@param plan distrun.Plan
---@return {is_stderr: boolean, path: string, texts: string[]}[]
function rank_streams.filters_of(plan)
  local filters = {}
  for stream, name in ipairs(STREAMS) do
    local texts = plan.options[("duplicate_%s_filters"):format(name)]
    if texts and plan.torchrun_log_dir then
      local path = ("%s/filtered_%s.log"):format(plan.torchrun_log_dir, name)
      table.insert(filters, { is_stderr = stream == 2, path = path, texts = texts })
    end
  end
  return filters
end

---How a rank gets standard input, if it does. Unless --stdin asks for that, nothing is relayed,
---because a relay takes bytes that the rank may never read.
---@param plan distrun.Plan
---@param rank distrun.RankPlan
---@param is_here boolean the job's standard input is on the rank's node
---@return "inherited"|"relayed"|nil
function rank_streams.input_of(plan, rank, is_here)
  local reader, program = plan.options.stdin, plan.program
  if program.is_console or program.name and not program.others then
    return nil -- Only the first world of a job has input.
  elseif plan.mode.has_node_daemons then -- Each rank's parent has an input from its launcher.
    return (reader == "all" or (reader or 0) == rank.rank) and "inherited" or nil
  elseif not reader then
    return is_here and (rank.rank == 0 or plan.options.is_named_torchrun) and "inherited" or nil
  elseif reader == rank.rank then
    return is_here and "inherited" or "relayed"
  end
  return reader == "all" and "relayed" or nil
end

return rank_streams
