-- Running the binary on the doubles of the CUDA driver and NCCL.
local helper = require "support.helper"

local doubles = {}

doubles.folder = helper.build .. "/tests/doubles"

-- The variables for a machine with that many GPUs. tests/doubles/double.h explains `faults`.
function doubles.env(devices, faults, more)
  local env = {
    DISTRUN_CUDA_LIBRARY = doubles.folder .. "/libcuda.so.1",
    DISTRUN_NCCL_LIBRARY = doubles.folder .. "/libnccl.so.2",
    DOUBLE_DEVICES = devices,
    DOUBLE_FAULTS = faults,
    CUDA_VISIBLE_DEVICES = false,
  }
  for name, value in pairs(more or {}) do
    env[name] = value
  end
  return env
end

-- Runs a function with one rank for each device, and gives their results.
function doubles.on_ranks(devices, body, faults, options)
  options = options or {}
  options.env = doubles.env(devices, faults, options.env)
  return helper.on_ranks(options.nprocs or devices, body, options)
end

return doubles
