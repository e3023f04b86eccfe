-- Hosts should agree on their kernel, driver, library and devices.
local dist = require "distrun"
local ranks = require "distrun.util.ranks"

local DRIVER_FILES = {
  cuda = "/proc/driver/nvidia/version",
  rocm = "/sys/module/amdgpu/version",
  npu = "/usr/local/Ascend/driver/version.info",
}

---@param path? string
---@param pattern string
---@return string?
local function read(path, pattern)
  local file = path and io.open(path)
  local text = file and file:read "*a" or ""
  return file and file:close() and text:match(pattern) or nil
end

---@return table<string, string>
local function describe()
  local facts = { ["device model"] = dist.device_info().name }
  if dist.local_rank() == 0 then
    facts.kernel = read("/proc/sys/kernel/osrelease", "%S+")
    facts.driver = read(DRIVER_FILES[dist.device_type()], "%d+%.%d[%w.]*") or "unknown"
    facts[dist.backend() .. " version"] = dist.backends()[dist.backend()].version or "unknown"
    facts["device count"] = tostring(dist.device_count())
  end
  return facts
end

---@param exam distrun.Examination
return function(exam)
  local by_fact = {}
  for rank, facts in pairs(exam:step("config", "comparing the hosts", describe)) do
    for name, value in pairs(facts) do
      by_fact[name] = by_fact[name] or {}
      by_fact[name][rank] = value
    end
  end
  for name, values in pairs(by_fact) do
    local odd, usual = ranks.find_minority(values)
    for _, rank in ipairs(odd) do
      local concerned = {}
      for _, each in ipairs(exam.ranks) do
        local shares = each.rank == rank
          or name ~= "device model" and each.node == exam.ranks[rank + 1].node
        concerned[#concerned + 1] = shares and each.rank or nil
      end
      local others = usual and "most have " .. usual or "no value is the most common"
      exam:find(concerned, "config", "the %s is %s, where %s", name, values[rank], others)
    end
  end
end
