-- distrun info: what this machine offers, and why the rest is missing.
local backend = require "distrun.process.backend"
local device = require "distrun.process.device"
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"

local detect = lazy "distrun.rendezvous.detect_launcher"
local json = lazy "distrun.util.json"
local probe = lazy "distrun.process.probe"

---@param options distrun.JobOptions
---@param kind? string nil if an accelerator is installed but broken
---@return table
local function collect_facts(options, kind)
  local launcher = options.launcher ~= "none" and detect.launcher()
  local kernels, supported = native.kernel_sets()
  local facts = {
    version = native.version,
    lua = jit.version,
    hostname = native.hostname(),
    launcher = launcher and launcher.name or nil,
    cores = native.usable_cores(),
    kernels = kernels,
    supported_kernels = supported,
    device_type = kind or native.json_null,
    device_count = kind and #device.discover(kind, options.env) or 0,
    devices = {},
    missing_devices = {},
    backend = kind and backend.name(kind) or native.json_null,
    backends = backend.all(options.env, kind),
  }
  for _, each in ipairs(device.ALL_TYPES) do
    local found, reason = device.discover(each, options.env)
    for _, info in ipairs(found) do
      table.insert(facts.devices, info)
    end
    facts.missing_devices[each] = reason
  end
  if not facts.missing_devices.cuda then
    local loaded, reason = probe.ask("load_kernels", "cuda", options.env)
    facts.cuda_kernels = { loaded = loaded == true, reason = not loaded and reason or nil }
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
  local function heading(title, default)
    print(("%s (default: %s)"):format(title, default == native.json_null and "none" or default))
  end
  heading("devices", facts.device_type)
  for _, info in ipairs(facts.devices) do
    local name = info.type == "cpu" and "cpu" or info.type .. ":" .. info.index
    local address = (info.pci and ", " .. info.pci or "") .. (info.uuid and ", " .. info.uuid or "")
    row(name, "%s, %.1f GiB%s", info.name, info.memory / 2 ^ 30, address)
  end
  if facts.cuda_kernels then
    local reason = facts.cuda_kernels.reason
    row("kernels", "the CUDA kernels %s", reason and "did not load: " .. reason or "loaded")
  end
  for _, kind in ipairs(device.ALL_TYPES) do
    if facts.missing_devices[kind] then
      row(kind, "not available: %s", facts.missing_devices[kind])
    end
  end
  heading("backends", facts.backend)
  for _, name in ipairs(backend.NAMES) do
    local info = facts.backends[name]
    local parts = {}
    if info.version then
      table.insert(parts, "version " .. info.version)
    end
    if info.library then
      table.insert(parts, info.library)
    end
    if info.reason then
      table.insert(parts, "not available: " .. info.reason)
    end
    row(name, "%s", table.concat(parts, ", "))
  end
end

---@param line distrun.CommandLine
---@return integer? status
---@return string? err
return function(line)
  if line.rest[1] then
    return nil, ("info takes no arguments, but got '%s'"):format(line.rest[1])
  end
  local kind, err = backend.choose_device(line.options)
  if not kind and not backend.is_automatic(line.options) then
    return nil, err
  end
  local facts = collect_facts(line.options, kind)
  if line.flags.json then
    print(json.encode(facts, { indent = 2 }))
  else
    show(facts)
  end
  return 0
end
