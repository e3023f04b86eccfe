-- The `config` test of a check: all hosts must have the same kernel, driver, library and devices.
local dist = require "distrun"
local ranks = require "distrun.util.ranks"

local DRIVER_FILES = {
  cuda = "/proc/driver/nvidia/version",
  rocm = "/sys/module/amdgpu/version",
  npu = "/usr/local/Ascend/driver/version.info",
}

---@param path? string
---@param pattern string
---@return string? match nil if the file cannot be read, or nothing in it matches
local function match_in_file(path, pattern)
  local file = path and io.open(path)
  if not file then
    return nil
  end
  local text = file:read "*a" or ""
  file:close()
  return text:match(pattern)
end

---Every rank describes its device, and the first rank of each host also describes the host.
---@return table<string, string> facts by name
local function describe()
  local facts = { ["device model"] = dist.device_info().name }
  if dist.local_rank() == 0 then
    facts.kernel = match_in_file("/proc/sys/kernel/osrelease", "%S+")
    facts.driver = match_in_file(DRIVER_FILES[dist.device_type()], "%d+%.%d[%w.]*") or "unknown"
    facts[dist.backend() .. " version"] = dist.backends()[dist.backend()].version or "unknown"
    facts["device count"] = tostring(dist.device_count())
  end
  return facts
end

---@param session distrun.CheckSession
return function(session)
  local by_fact = {}
  for rank, facts in pairs(session:step("config", "comparing the hosts", describe)) do
    for name, value in pairs(facts) do
      by_fact[name] = by_fact[name] or {}
      by_fact[name][rank] = value
    end
  end
  for name, values in pairs(by_fact) do
    local minority, usual = ranks.find_minority(values)
    for _, rank in ipairs(minority) do
      local others = usual and "most have " .. usual or "no value is the most common"
      local message = ("the %s is %s, where %s"):format(name, values[rank], others)
      if name == "device model" then
        session:add_finding({ rank }, "config", "%s", message)
      else
        session:add_host_finding(rank, "config", nil, "%s", message)
      end
    end
  end
end
