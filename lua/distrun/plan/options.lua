-- The options of a job. One schema serves the command line, `spawn` and `launch`, and says to
-- which processes each option travels.
local backend = require "distrun.process.backend"
local device = require "distrun.process.device"
local duration = require "distrun.util.duration"
local environment = require "distrun.util.environment"
local parsers = require "distrun.plan.option_parsers"
local torchrun_options = require "distrun.plan.torchrun_options"
local validate = require "distrun.util.validate"

local options = {}

---@class distrun.JobOptions: distrun.TorchrunOptions
---@field nproc? integer|"auto"
---@field nproc_per_node? integer|"auto"
---@field device? string
---@field backend? string
---@field share_devices? boolean
---@field timeout? number
---@field grace? number
---@field time_limit? number
---@field stall_timeout? number
---@field observe? "calls"|"stacks"|"off"
---@field pmi? "auto"|"none"
---@field is_named_mpirun? boolean the command was called by that name, or as mpiexec
---@field checks? "before"|"behind"
---@field notice? number
---@field max_restarts? integer
---@field standby? boolean
---@field policy? string
---@field tick_interval? number
---@field spares? distrun.Host[]
---@field min_nodes? integer
---@field report? string
---@field trace? string
---@field inject? distrun.Fault[]
---@field keep_going? boolean
---@field bind? string
---@field map_by? distrun.Mapping
---@field oversubscribe? boolean
---@field report_bindings? boolean
---@field env? table<string, string|false>
---@field tag? boolean
---@field show? table<integer, true>
---@field log_dir? string
---@field timestamps? boolean
---@field stdin? integer|"all"|"none"
---@field master_addr? string
---@field master_port? integer
---@field launcher? string
---@field hosts? distrun.Host[]
---@field ssh? string
---@field remote_distrun? string
---@field iface? string
---@field heartbeat? number
---@field nnodes? integer
---@field node_rank? integer
---@field rdzv_endpoint? string
---@field rdzv_id? string
---@field standalone? boolean
---@field needs_gpu? boolean the ranks of a node were counted as `gpu`

---@class distrun.Option
---@field name string its flag has hyphens for the underscores
---@field short? string
---@field aliases? string[] what mpirun calls it
---@field value? string what help calls its value; absent for a switch
---@field parse distrun.OptionParser
---@field help string
---@field repeatable? boolean
---@field may_be_empty? boolean an empty value is the same as none
---@field opposite? string the help of its --no- form
---@field in_process? boolean a process can honour it by itself, so a spawn needs no new processes for it
---@field target? string the option that it is another way to give
---@field is_torchruns? boolean so its flag may be abbreviated, and a PET_ variable may give it
---@field is_command_only? boolean a script cannot give it
---@field needs_supervisor? boolean a singleton runs under a supervisor for it
---
---These three say where an option travels. An agent that the owner has started gets all options, and
---so does a rank that has its own command line.
---@field to_ranks? boolean Lua ranks, on any node, find it in `settings.options`
---@field from_owner? boolean the owner's value replaces a node's own, so it must do no harm outside the job
---@field to_owner? boolean a node's own value is sent to the owner, which needs it for planning

-- stylua: ignore
---@type distrun.Option[]
options.SCHEMA = {
  { name = "nproc", short = "-n", aliases = { "-np", "--np" }, value = "N", parse = parsers.rank_count,
    in_process = true,
    help = "Ranks in all. auto is one per accelerator, else one per usable core." },
  { name = "nproc_per_node", value = "N", parse = parsers.count_per_node, in_process = true, is_torchruns = true,
    to_owner = true,
    help = "Ranks on each node, or auto." },
  { name = "device", value = "TYPE", parse = parsers.one_of("auto", unpack(device.TYPES)), in_process = true,
    help = "Where tensors live by default. See distrun info." },
  { name = "backend", value = "NAME", parse = parsers.one_of("auto", unpack(backend.NAMES)), in_process = true,
    to_ranks = true,
    help = "What moves them. A named device or backend never falls back." },
  { name = "share_devices", parse = parsers.switch, in_process = true, to_owner = true,
    help = "Allow more ranks than accelerators." },
  { name = "timeout", value = "T", parse = duration.parse, in_process = true, to_ranks = true, from_owner = true,
    help = "The longest wait in one collective (600s, and none for programs); 0 is none." },
  { name = "time_limit", value = "T", parse = duration.parse, needs_supervisor = true,
    help = "For the whole job. It then says where every rank is, and exits with 124." },
  { name = "stall_timeout", value = "T", parse = duration.parse, needs_supervisor = true, from_owner = true,
    help = "End the job once no rank has made a call or written output for this long." },
  { name = "observe", value = "WHAT", parse = parsers.one_of("calls", "stacks", "off"), in_process = true,
    from_owner = true,
    help = "How much to see of Python ranks: calls (the default), stacks or off." },
  { name = "pmi", value = "WHICH", parse = parsers.one_of("auto", "none"), from_owner = true,
    help = "none keeps the ranks of a program from forming one MPI world." },
  { name = "checks", value = "WHEN", parse = parsers.one_of("before", "behind"), in_process = true, from_owner = true,
    help = "Compare the calls of Lua ranks before a library runs them (the default), or behind it." },
  { name = "notice", value = "T", parse = duration.parse, in_process = true, to_ranks = true, from_owner = true,
    help = "Say who is awaited once a wait has lasted this long (30s); 0 is never." },
  { name = "max_restarts", value = "N", parse = parsers.count, needs_supervisor = true, is_torchruns = true,
    from_owner = true,
    help = "Start all ranks afresh after a failure, up to N times." },
  { name = "standby", parse = parsers.switch, from_owner = true,
    help = "Keep each Python rank of the next attempt waiting, with PyTorch loaded." },
  { name = "policy", value = "FILE", parse = parsers.lua_file,
    help = "A Lua file with hooks that decide what happens after a failure, and more." },
  { name = "tick_interval", value = "T", parse = parsers.interval,
    help = "How often a policy's tick hook runs (10s)." },
  { name = "spares", value = "LIST", parse = parsers.hosts,
    help = "Hosts that stand in for those that are lost, unreachable or excluded." },
  { name = "min_nodes", value = "N", parse = parsers.node_count,
    help = "Go on without such hosts once there is no spare, as long as N are left." },
  { name = "grace", value = "T", parse = duration.parse, in_process = true, from_owner = true,
    help = "From SIGTERM to SIGKILL (10s, and 30s for programs)." },
  { name = "keep_going", parse = parsers.switch, in_process = true, from_owner = true,
    help = "A dead rank does not stop the others." },
  { name = "bind", aliases = { "--bind-to" }, value = "HOW", parse = parsers.binding, from_owner = true,
    help = "CPU binding within the inherited mask: auto, none, hwthread, core, socket or numa." },
  { name = "map_by", value = "HOW", parse = parsers.mapping, to_owner = true,
    help = "Deal ranks out by node, socket, numa or core, as mpirun does; also ppr:N:socket:PE=N." },
  { name = "oversubscribe", parse = parsers.switch,
    help = "Allow more ranks than the hosts have slots." },
  { name = "report_bindings", parse = parsers.switch,
    help = "Print where each rank runs, and then start the job." },
  { name = "env", aliases = { "-x" }, value = "K=V", parse = environment.parse, repeatable = true,
    help = "Set a variable in every rank; NAME or 'PREFIX*' passes on yours. Repeatable." },
  { name = "tag", parse = parsers.switch, in_process = true,
    help = "Start lines of standard output with [RANK], even if it is not a terminal.",
    opposite = "Tag no lines, not even on standard error." },
  { name = "show", value = "RANKS", parse = parsers.rank_set, to_owner = true,
    help = "Show the output of these ranks only, like 0,2-5." },
  { name = "log_dir", value = "DIR", parse = parsers.text, needs_supervisor = true, is_torchruns = true,
    may_be_empty = true,
    help = "Also write DIR/main/attempt-K/rank-N.log. Earlier logs move to DIR/earlier." },
  { name = "timestamps", parse = parsers.switch, needs_supervisor = true,
    help = "Start each line of output with the time." },
  { name = "stdin", value = "WHO", parse = parsers.reader,
    help = "Who reads standard input: a rank (0), all or none." },
  { name = "report", value = "FILE", parse = parsers.text, needs_supervisor = true,
    help = "Write the outcome as JSON." },
  { name = "trace", value = "FILE", parse = parsers.text, needs_supervisor = true, to_ranks = true,
    help = "Write every collective of every rank as a timeline for Perfetto." },
  { name = "inject", value = "SPEC", parse = parsers.faults, repeatable = true, needs_supervisor = true,
    to_ranks = true, from_owner = true,
    help = "A fault on purpose, like rank=1,call=3,action=kill. Repeatable." },
  { name = "hosts", aliases = { "-H", "-host", "--host" }, value = "LIST", parse = parsers.hosts,
    help = "Start the ranks on these hosts over ssh, like a:4,b:4 or node[1-4]." },
  { name = "hostfile", aliases = { "-hostfile", "-machinefile", "--machinefile" }, value = "FILE",
    parse = parsers.host_file, target = "hosts",
    help = "The same from a file of Open MPI, Hydra, DeepSpeed or a scheduler." },
  { name = "ssh", value = "CMD", parse = parsers.text,
    help = "The command in place of ssh, like 'ssh -p 2222'." },
  { name = "remote_distrun", value = "PATH", parse = parsers.text,
    help = "distrun on those hosts (where it is here, or else on the PATH)." },
  { name = "iface", value = "NAME", parse = parsers.text,
    help = "The network interface (the one that leads to the first node)." },
  { name = "heartbeat", value = "T", parse = parsers.heartbeat, in_process = true, from_owner = true,
    help = "A node that is silent for this long is lost (30s)." },
  { name = "nnodes", value = "N", parse = parsers.node_count, is_torchruns = true, is_command_only = true,
    help = "This is one of N distruns, one on each node, as with torchrun. MIN:MAX is elastic." },
  { name = "node_rank", value = "K", parse = parsers.count, is_torchruns = true, is_command_only = true,
    help = "Which of them. By default they are numbered as they come." },
  { name = "master_addr", value = "HOST", parse = parsers.host, is_torchruns = true,
    help = "Where the nodes meet, or else the ranks' MASTER_ADDR." },
  { name = "master_port", value = "PORT", parse = parsers.port, is_torchruns = true,
    help = "Their port (29500), or else the ranks' MASTER_PORT (a free one)." },
  { name = "rdzv_endpoint", value = "HOST:PORT", parse = parsers.endpoint, is_torchruns = true, may_be_empty = true,
    help = "Where the nodes meet, in place of those two." },
  { name = "rdzv_id", value = "ID", parse = parsers.text, may_be_empty = true,
    is_torchruns = true, is_command_only = true,
    help = "Only nodes with the same id meet." },
  { name = "standalone", parse = parsers.switch, in_process = true, is_torchruns = true,
    help = "Stay on this node, even in a Slurm allocation." },
  { name = "launcher", value = "WHICH", parse = parsers.one_of("auto", "none"), in_process = true,
    help = "none ignores the variables of Slurm, MPI and torchrun." },
}
table.move(torchrun_options, 1, #torchrun_options, #options.SCHEMA + 1, options.SCHEMA)

---A count like `xpu` also says which device the ranks must use.
---@param given distrun.JobOptions
---@param count any the value of nproc_per_node, before it was parsed
local function add_counted_device(given, count)
  if count == "gpu" then
    given.needs_gpu = true
  elseif count == "xpu" or count == "npu" then
    given.device = given.device or count
  end
end

---Parses the options among `values`.
---@param values table by name
---@param spell fun(option: distrun.Option): string how an error names an option
---@return distrun.JobOptions? given
---@return string? err
function options.parse(values, spell)
  local given = {}
  for _, option in ipairs(options.SCHEMA) do
    local value = values[option.name]
    local is_absent = value == "" and option.may_be_empty
      or value == "0" and option.name == "master_port"
    if value ~= nil and not is_absent then
      local parsed, expected, err = option.parse(value)
      if option.target and given[option.target] then
        err = ("it cannot be given along with %s"):format(option.target)
      end
      if err then
        return nil, ("%s: %s"):format(spell(option), err)
      elseif parsed == nil then
        local shown = type(value) == "table" and "" or ", not " .. validate.describe(value)
        return nil, ("%s must be %s%s"):format(spell(option), expected, shown)
      end
      given[option.target or option.name] = parsed
    end
  end
  add_counted_device(given, values.nproc_per_node)
  local least = tonumber(tostring(values.nnodes):match "^(%d+):")
  given.min_nodes = least and least < given.nnodes and least or given.min_nodes
  if given.map_by and values.map_by:lower():find "[:,]oversubscribe" then
    given.oversubscribe = true
  end
  return given
end

---Checks an options table from a script, where the number of ranks is `nprocs`.
---@param call string
---@param values? table
---@param extra string[] further keys that the caller reads itself
---@return distrun.JobOptions
function options.from_script(call, values, extra)
  local known = { "nprocs", unpack(extra) }
  for _, option in ipairs(options.SCHEMA) do
    if not option.is_command_only then
      known[#known + 1] = option.name
    end
  end
  values = validate.options(call, values, known)
  local renamed = setmetatable({ nproc = values.nprocs }, { __index = values })
  local given, err = options.parse(renamed, function(option)
    return option.name == "nproc" and "nprocs" or option.name
  end)
  if not given then
    validate.fail("%s: %s", call, err)
  end
  return given --[[@as distrun.JobOptions]]
end

---@param defaults distrun.JobOptions
---@param given distrun.JobOptions
---@return distrun.JobOptions
function options.merge(defaults, given)
  local merged = { env = {} }
  for _, layer in ipairs { defaults, given } do
    for name, value in next, layer do
      merged[name] = name == "env" and merged.env or value
    end
    for name, value in next, layer.env or {} do
      merged.env[name] = value
    end
  end
  if not backend.is_automatic(given) then -- The device and the backend are chosen together.
    merged.device, merged.backend = given.device, given.backend
  else
    merged.device, merged.backend = defaults.device, defaults.backend
  end
  return merged
end

---The options that travel in one direction.
---@param given distrun.JobOptions
---@param direction "to_ranks"|"from_owner"|"to_owner"
---@return distrun.JobOptions
function options.select(given, direction)
  local selected = {}
  for _, option in ipairs(options.SCHEMA) do
    if option[direction] then
      selected[option.name] = given[option.name]
    end
  end
  return selected
end

---Whether a singleton needs a supervisor for any of these.
---@param given distrun.JobOptions
---@return boolean
function options.need_supervisor(given)
  for _, option in ipairs(options.SCHEMA) do
    if option.needs_supervisor and given[option.name] ~= nil and given[option.name] ~= 0 then
      return true
    end
  end
  return false
end

---The first of the given options that a process cannot honour for itself.
---@param given distrun.JobOptions
---@return string?
function options.needing_processes(given)
  for _, option in ipairs(options.SCHEMA) do
    if given[option.name] ~= nil and not option.in_process then
      return option.name
    end
  end
  return nil
end

return options
