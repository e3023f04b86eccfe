-- Running the binary on the doubles of the vendors' libraries.
local helper = require "support.helper"

local doubles = {}

doubles.folder = helper.build .. "/tests/doubles"

-- Without nvcc the build has no kernels. Local operations then wait for the device, after a warning.
doubles.has_kernels = helper.read(helper.build .. "/kernels.ptx") ~= nil

function doubles.need_kernels()
  if not doubles.has_kernels then
    require("distrun.test").skip "this build had no nvcc, so local operations are not queued"
  end
end

-- Gives a run's standard error, less the warning of a build without kernels.
function doubles.stderr_of(run)
  local warning = "[^\n]*the cuda kernels did not load[^\n]*this build had no nvcc\n"
  return (run.stderr:gsub(warning, ""))
end

local LIBRARIES = {
  cuda = {
    CUDA = "libcuda.so.1",
    NCCL = "libnccl.so.2",
    CUBLAS = "libcublas.so.12",
    NVML = "libnvidia-ml.so.1",
  },
  rocm = { HIP = "libamdhip64.so.6", RCCL = "librccl.so.1" },
  npu = { ACL = "libascendcl.so", HCCL = "libhccl.so" },
  xpu = { ZE = "libze_loader.so.1" },
}

-- The variables for a machine with that many devices of each kind in a text like "cuda npu".
-- tests/doubles/double.h explains `faults`.
function doubles.env_for(kinds, devices, faults, more)
  local env = { DOUBLE_DEVICES = devices, DOUBLE_FAULTS = faults }
  env.CUDA_VISIBLE_DEVICES, env.ASCEND_RT_VISIBLE_DEVICES = false, false
  for kind in kinds:gmatch "%S+" do
    for name, file in pairs(LIBRARIES[kind]) do
      env[("DISTRUN_%s_LIBRARY"):format(name)] = doubles.folder .. "/" .. file
    end
  end
  for name, value in pairs(more or {}) do
    env[name] = value
  end
  return env
end

function doubles.env(...)
  return doubles.env_for("cuda", ...)
end

-- Runs a function with one rank for each device, and gives their results.
function doubles.on_ranks(devices, body, faults, options)
  options = options or {}
  options.env = doubles.env(devices, faults, options.env)
  return helper.on_ranks(options.nprocs or devices, body, options)
end

return doubles
