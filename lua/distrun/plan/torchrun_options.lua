-- The options that distrun has only because torchrun has them. They are part of options.lua's schema.
local duration = require "distrun.util.duration"
local lists = require "distrun.util.lists"
local parsers = require "distrun.plan.option_parsers"

---Streams by local rank, as a sum of 1 for standard output and 2 for standard error.
---@alias distrun.StreamMasks table<integer|"all", integer>

---@class distrun.RendezvousSettings
---@field timeout? number how long the nodes wait for each other
---@field last_call? number how long an elastic job waits for more nodes than it needs
---@field is_host? boolean
---@field uses_file? boolean the endpoint is a path

---@class distrun.TorchrunOptions
---@field is_named_torchrun? boolean the command was called by that name, and has its defaults
---@field rdzv_backend? "static"|"c10d"
---@field rdzv_conf? distrun.RendezvousSettings
---@field local_addr? string
---@field role? string
---@field tee? distrun.StreamMasks
---@field redirects? distrun.StreamMasks
---@field local_ranks_filter? table<integer, true>
---@field duplicate_stdout_filters? string[]
---@field duplicate_stderr_filters? string[]
---@field virtual_local_rank? boolean
---@field signals_to_handle? string like "SIGTERM,SIGUSR1"
---@field numa_binding? string
---@field event_log_handler? string
---@field logs_specs? string

local STOPPING_SIGNALS = { "TERM", "INT", "HUP", "QUIT", "USR1", "USR2", "ALRM", "XCPU" }

local TRUTH = {}
for word in ("1 true t yes y"):gmatch "%S+" do
  TRUTH[word] = true
end
for word in ("0 false f no n"):gmatch "%S+" do
  TRUTH[word] = false
end

---@type distrun.OptionParser
local function stream_masks(value)
  local masks = { all = tonumber(value:match "^[0-3]$") }
  local unread = (value .. ","):gsub("(%d+):([0-3]),", function(rank, mask)
    masks[tonumber(rank)] = tonumber(mask)
    return ""
  end)
  return (masks.all or unread == "") and masks or nil,
    "0 for no stream, 1 for stdout, 2 for stderr or 3 for both, or those by local rank, like 0:1,1:2"
end

---A doubled comma is a comma within a text.
---@type distrun.OptionParser
local function texts(value)
  local list = {}
  for text in (value:gsub(",,", "\0") .. ","):gmatch "(.-)," do
    list[#list + 1] = text:gsub("%z", ",")
  end
  return list
end

---@type distrun.OptionParser
local function signal_names(value)
  for name in (value .. ","):gmatch "%s*(.-)%s*," do
    if not lists.index_of(STOPPING_SIGNALS, name:match "^SIG(.*)") then
      return nil, "signals like SIGTERM,SIGUSR1, out of " .. table.concat(STOPPING_SIGNALS, ", ")
    end
  end
  return value
end

---@type distrun.OptionParser
local function rendezvous_backend(value)
  if value:find "^etcd" then
    return nil, nil, "distrun has no etcd client; use c10d, with an endpoint on one of the nodes"
  end
  return parsers.one_of("static", "c10d")(value)
end

---Like torchrun, this passes over the keys that it has no use for.
---@type distrun.OptionParser
local function rendezvous_settings(value)
  local given = {}
  for pair in (value .. ","):gmatch "(.-)," do
    local key, text = pair:match "^%s*([^=]-)%s*=%s*(%S.-)%s*$"
    if not key or key == "" then
      return nil, "settings like join_timeout=900,is_host=1"
    end
    given[key] = text:lower()
  end
  local timeout = given.join_timeout or given.timeout
  local settings = {
    timeout = timeout and duration.parse(timeout),
    last_call = given.last_call_timeout and duration.parse(given.last_call_timeout),
    is_host = TRUTH[given.is_host],
    uses_file = given.store_type == "file",
  }
  if timeout and not settings.timeout or given.last_call_timeout and not settings.last_call then
    return nil, nil, "its timeout must be a number of seconds"
  elseif given.is_host and settings.is_host == nil then
    return nil, nil, "is_host must be true or false"
  elseif not settings.uses_file and (given.store_type or "tcp") ~= "tcp" then
    return nil, nil, "store_type must be tcp or file"
  end
  return settings
end

-- stylua: ignore
---@type distrun.Option[]
local SCHEMA = {
  { name = "rdzv_backend", value = "NAME", parse = rendezvous_backend,
    help = "static, or c10d, with which the node of the endpoint comes first." },
  { name = "rdzv_conf", value = "LIST", parse = rendezvous_settings, may_be_empty = true,
    help = "Settings for meeting: join_timeout, timeout, last_call_timeout, is_host and store_type." },
  { name = "local_addr", value = "HOST", parse = parsers.host, may_be_empty = true,
    help = "The ranks' MASTER_ADDR, if this node is the first." },
  { name = "role", value = "NAME", parse = tostring,
    help = "The ranks' ROLE_NAME, which the tags of --tee show." },
  { name = "redirects", short = "-r", value = "WHICH", parse = stream_masks, needs_supervisor = true,
    help = "Send streams to torchrun's log files: 1 is stdout, 2 stderr, 3 both." },
  { name = "tee", short = "-t", value = "WHICH", parse = stream_masks, needs_supervisor = true,
    help = "The same, and show them too." },
  { name = "local_ranks_filter", value = "RANKS", parse = parsers.rank_set, may_be_empty = true,
    help = "Show the output of these local ranks only." },
  { name = "duplicate_stdout_filters", value = "TEXTS", parse = texts,
    help = "Copy the lines of --tee that have one of these to filtered_stdout.log." },
  { name = "duplicate_stderr_filters", value = "TEXTS", parse = texts,
    help = "The same for filtered_stderr.log." },
  { name = "virtual_local_rank", parse = parsers.switch,
    help = "Each rank sees only its own GPU, and has LOCAL_RANK 0." },
  { name = "shutdown_timeout", value = "T", parse = duration.parse, target = "grace",
    help = "The same as --grace." },
  { name = "signals_to_handle", value = "LIST", parse = signal_names,
    help = "Further signals that end the job as SIGTERM does, like SIGUSR1." },
  { name = "numa_binding", value = "HOW", parse = parsers.one_of("node", "socket", "exclusive", "core-complex"),
    help = "Keep each rank on its GPU's NUMA node, as --bind auto does." },
  { name = "monitor_interval", value = "T", parse = duration.parse,
    help = "Has no effect, since distrun sees the end of a rank at once." },
  { name = "start_method", value = "HOW", parse = parsers.one_of("spawn", "fork", "forkserver"),
    help = "Has no effect, since each rank is a new process." },
  { name = "event_log_handler", value = "NAME", parse = parsers.text,
    help = "Has no effect; see --report." },
  { name = "logs_specs", value = "NAME", parse = parsers.text,
    help = "Has no effect; see --log-dir." },
}

for _, option in ipairs(SCHEMA) do
  option.is_torchruns, option.is_command_only = true, true
end

return SCHEMA
