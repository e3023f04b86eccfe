-- Reads a host's InfiniBand ports, network interfaces and limits. DISTRUN_SYSFS names the folder that is
-- read in place of /sys, as where a container has the host's mounted elsewhere.
local file = require "distrun.util.file"
local uv = require "luv"

local host_state = {}

---@class distrun.PortState
---@field state string like ACTIVE, INIT or DOWN
---@field rate? number in Gb/s
---@field counters table<string, number>

---@class distrun.HostState
---@field ports table<string, distrun.PortState> by a name like "mlx5_0 port 1"
---@field narrow_links table<string, string> by adapter, what `describe_narrow_link` gives
---@field mtus table<string, string> of the interfaces that are up
---@field locked_memory? number the bytes that a rank may lock; nil for any amount
---@field missing? string the folder of sysfs, if it is not there

local ERROR_COUNTERS = {
  "excessive_buffer_overrun_errors",
  "link_downed",
  "link_error_recovery",
  "local_link_integrity_errors",
  "port_rcv_errors",
  "symbol_error",
}
local CAP_IPC_LOCK = 0x4000

---@param path string
---@return string
local function in_sysfs(path)
  return (os.getenv "DISTRUN_SYSFS" or "/sys") .. path
end

---@param path string
---@param pattern string
---@return string?
local function read(path, pattern)
  return (file.read_text(path) or ""):match(pattern)
end

---@param folder string
---@return fun(): string? names
local function each_entry(folder)
  local entries = uv.fs_scandir(folder)
  return function()
    return entries and uv.fs_scandir_next(entries)
  end
end

---A slot that has fewer lanes than the card is no fault.
---@param folder string a PCI device's
---@return string? text like "x8, of x16"; nil unless the link is narrower than it could be
local function describe_narrow_link(folder)
  local width = tonumber(read(folder .. "/current_link_width", "%d+")) or 0
  local most = math.min(
    tonumber(read(folder .. "/max_link_width", "%d+")) or 0,
    tonumber(read(folder .. "/../max_link_width", "%d+")) or math.huge
  )
  -- A virtual function has no link of its own, and gives 0.
  return width > 0 and width < most and ("x%d, of x%d"):format(width, most) or nil
end

---@param address string
---@return string? text
function host_state.describe_narrow_link(address)
  return describe_narrow_link(in_sysfs("/bus/pci/devices/" .. address:lower()))
end

---@param folder string
---@return distrun.PortState
local function read_port(folder)
  local port = {
    state = read(folder .. "/state", "%u+") or "unknown",
    rate = tonumber(read(folder .. "/rate", "[%d.]+")),
    counters = {},
  }
  for _, name in ipairs(ERROR_COUNTERS) do
    port.counters[name] = tonumber(read(folder .. "/counters/" .. name, "^%d+"))
  end
  return port
end

---@return number? bytes
local function read_locked_memory()
  local capabilities = read("/proc/self/status", "CapEff:%s*%x-(%x%x%x%x)\n") or "0"
  if bit.band(tonumber(capabilities, 16), CAP_IPC_LOCK) ~= 0 then
    return nil
  end
  return tonumber(read("/proc/self/limits", "Max locked memory%s+(%d+)"))
end

---@return distrun.HostState
function host_state.read()
  local state = { ports = {}, narrow_links = {}, mtus = {}, locked_memory = read_locked_memory() }
  state.missing = not uv.fs_stat(in_sysfs "/class") and in_sysfs "/class" or nil
  for adapter in each_entry(in_sysfs "/class/infiniband") do
    local folder = in_sysfs("/class/infiniband/" .. adapter)
    state.narrow_links[adapter] = describe_narrow_link(folder .. "/device")
    for number in each_entry(folder .. "/ports") do
      state.ports[adapter .. " port " .. number] = read_port(folder .. "/ports/" .. number)
    end
  end
  for name in each_entry(in_sysfs "/class/net") do
    local folder = in_sysfs("/class/net/" .. name)
    if read(folder .. "/operstate", "^up%s") then
      state.mtus[name] = read(folder .. "/mtu", "%d+")
    end
  end
  return state
end

return host_state
