-- What counts as a fault in the state that NVML gives of a GPU.
local gpu = {}

---@class distrun.GpuHealth
---@field loss? string
---@field throttle_reason? string
---@field uncorrected_errors integer since the driver was loaded
---@field pending_remaps integer
---@field failed_remaps integer
---@field active_nvlinks integer
---@field nvlink_recoveries integer
---@field pcie_width integer
---@field max_pcie_width integer what the GPU and its slot both allow
---@field processes integer
---@field xids integer[] since the previous reading

-- This XID says only that the driver has cleaned up after a process that was killed.
local CLEANUP_XID = 45

---The faults that one reading shows.
---@param health distrun.GpuHealth
---@param first distrun.GpuHealth the check's first reading of this GPU
---@return string[] messages
function gpu.list_faults(health, first)
  local faults = {}
  local function add_if(condition, format, ...)
    faults[#faults + 1] = condition and format:format(...) or nil
  end
  local errors, width = health.uncorrected_errors, health.pcie_width
  add_if(health.loss, "NVML cannot use it: %s", health.loss)
  add_if(errors > 0, "its memory has had uncorrected ECC errors")
  add_if(
    health.failed_remaps > 0,
    "it has failed to remap a bad row of memory, and must be replaced"
  )
  add_if(health.pending_remaps > 0, "it has bad memory that only a reset will take out of use")
  add_if(health.throttle_reason, "its clocks are throttled by %s", health.throttle_reason)
  add_if(
    width < health.max_pcie_width,
    "its PCIe link is x%d, of x%d",
    width,
    health.max_pcie_width
  )
  add_if(
    health.nvlink_recoveries > first.nvlink_recoveries,
    "an NVLink had to recover from errors during the check"
  )
  for _, xid in ipairs(health.xids) do
    add_if(xid ~= CLEANUP_XID, "it raised XID %d during the check", xid)
  end
  return faults
end

return gpu
