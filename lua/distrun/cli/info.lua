-- distrun info: what this machine offers, and why the rest is missing.
local backend = require "distrun.backend"
local device = require "distrun.device"
local native = require "distrun.native"

---@param options distrun.JobOptions
---@return table
local function gather(options)
  local kind = device.resolve(options.device)
  local launcher = options.launcher ~= "none" and require "distrun.rendezvous.detect"()
  local kernels, supported = native.kernel_sets()
  local facts = {
    version = native.version,
    lua = jit.version,
    hostname = native.hostname(),
    launcher = launcher and launcher.name or nil,
    cores = native.usable_cores(),
    kernels = kernels,
    supported_kernels = supported,
    device_type = kind,
    device_count = device.count(kind),
    devices = {},
    missing_devices = {},
    backend = backend.resolve(options),
    backends = backend.all(),
  }
  for _, each in ipairs(device.ALL_TYPES) do
    local found, reason = device.discover(each)
    for _, info in ipairs(found) do
      table.insert(facts.devices, info)
    end
    facts.missing_devices[each] = reason
  end
  return facts
end

---@param facts table
local function show(facts)
  local function row(name, format, ...)
    print(("  %-10s" .. format):format(name, ...))
  end
  print(("distrun %s (%s) on %s"):format(facts.version, facts.lua, facts.hostname))
  row("launcher", "%s", facts.launcher or "none")
  row("cores", "%d usable", facts.cores)
  row(
    "vectors",
    "%s (this CPU runs %s)",
    facts.kernels,
    table.concat(facts.supported_kernels, ", ")
  )
  print("devices (default: " .. facts.device_type .. ")")
  for _, info in ipairs(facts.devices) do
    local name = info.type == "cpu" and "cpu" or info.type .. ":" .. info.index
    row(name, "%s, %.1f GiB", info.name, info.memory / 2 ^ 30)
  end
  for _, kind in ipairs(device.ALL_TYPES) do
    if facts.missing_devices[kind] then
      row(kind, "not available: %s", facts.missing_devices[kind])
    end
  end
  print("backends (default: " .. facts.backend .. ")")
  for _, name in ipairs(backend.NAMES) do
    local info = facts.backends[name]
    row(
      name,
      "%s",
      info.available and "version " .. info.version or "not available: " .. info.reason
    )
  end
end

---@param line distrun.CommandLine
---@return integer? status
---@return string? refusal
return function(line)
  local refusal = line.rest[1] and ("info takes no arguments, but got '%s'"):format(line.rest[1])
    or backend.refusal(line.options)
  if refusal then
    return nil, refusal
  end
  local facts = gather(line.options)
  if line.flags.json then
    print(require("distrun.json").encode(facts, { indent = 2 }))
  else
    show(facts)
  end
  return 0
end
