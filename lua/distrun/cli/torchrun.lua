-- What a command line means in torchrun's place: its PET_ variables, and under the name torchrun also
-- that tool's defaults.
local detect = require "distrun.rendezvous.detect_launcher"
local lazy = require "distrun.util.lazy"

local job_options = lazy "distrun.plan.options"
local native = lazy "distrun.native"
local net_address = lazy "distrun.net.address"
local node_options = lazy "distrun.rendezvous.node_options"

local torchrun = {}

-- The flags that torchrun also takes from a variable, and that make the command line an exec.
local PET_FLAGS = { no_python = "PET_NO_PYTHON", module = "PET_MODULE", run_path = "PET_RUN_PATH" }

---Says that the flags of a command line name its program, if torchrun's variables do.
---@param line distrun.CommandLine
function torchrun.read_program_variables(line)
  local is_open = not line.command and not line.flags.eval and not os.getenv "TORCHELASTIC_RUN_ID"
  if line.is_named_torchrun or is_open then
    for flag, variable in next, PET_FLAGS do
      if (tonumber(os.getenv(variable) or "") or 0) ~= 0 then
        line.command, line.flags[flag] = "exec", true
      end
    end
  end
end

---A job of one node meets nobody, so only its run id and its MASTER_ADDR and MASTER_PORT are at stake.
---@param options distrun.JobOptions
local function apply_one_node_defaults(options)
  local is_static = options.rdzv_backend ~= "c10d"
  if options.standalone or is_static and not (options.rdzv_endpoint or options.master_port) then
    options.rdzv_id, is_static = native.random_id(), false
  end
  if not is_static then
    options.master_addr, options.master_port = nil, nil
  elseif options.rdzv_endpoint then
    local host, port = net_address.split_endpoint(options.rdzv_endpoint)
    options.master_addr, options.master_port = host, port ~= 0 and port or nil
  end
end

---@param options distrun.JobOptions
local function apply_defaults(options)
  if options.standalone or (options.nnodes or 1) == 1 and not options.hosts then
    apply_one_node_defaults(options)
  end
  options.is_named_torchrun, options.launcher = true, "none"
  options.nproc_per_node = options.nproc_per_node or not options.nproc and 1 or nil
  options.rdzv_id, options.role = options.rdzv_id or "none", options.role or "default"
  options.bind = options.bind or not options.numa_binding and "none" or nil
  options.tag, options.pmi = options.tag or false, options.pmi or "none"
end

---@param options distrun.JobOptions
local function warn_of_unhonoured(options)
  local function warn(flag, value, text)
    io.stderr:write(("distrun: warning: %s %s %s\n"):format(flag, value, text))
  end
  if (options.numa_binding or "node") ~= "node" then
    local text =
      "is taken as node, which binds a rank to its GPU's NUMA node; --bind core gives it a core"
    warn("--numa-binding", options.numa_binding, text)
  end
  if (options.event_log_handler or "null") ~= "null" then
    warn(
      "--event-log-handler",
      options.event_log_handler,
      "has no effect; --report writes the outcome"
    )
  end
  if (options.logs_specs or "default") ~= "default" then
    warn("--logs-specs", options.logs_specs, "has no effect; --log-dir and --tee choose the logs")
  end
end

---@param options distrun.JobOptions
---@return string? err
local function read_shutdown_timeout(options)
  local variable = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
  if options.grace or not os.getenv(variable) then
    return nil
  end
  local given, err = job_options.parse({ grace = os.getenv(variable) }, function()
    return variable
  end)
  options.grace = given and given.grace
  return err
end

---Adds to a command line what the variables of torchrun, Kubeflow and Slurm say.
---@param line distrun.CommandLine
---@param is_program boolean
---@return string? err
function torchrun.complete(line, is_program)
  local options, err = line.options, nil
  if line.is_named_torchrun then
    err = node_options.add_pet_variables(options)
    apply_defaults(options)
  elseif options.launcher ~= "none" and detect.is_node_launch(options) then
    err = node_options.add(options)
  elseif options.launcher ~= "none" and is_program and not detect.is_nested() then
    err = node_options.add_pet_variables(options)
  end
  warn_of_unhonoured(options)
  return err or is_program and read_shutdown_timeout(options) or nil
end

return torchrun
