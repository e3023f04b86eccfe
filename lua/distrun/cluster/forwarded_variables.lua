-- The caller's variables that ranks on other hosts get, since ssh passes none on.
local native = require "distrun.native"
local uv = require "luv"

local forwarded = {}

-- Settings of the communication libraries, which must be the same on all nodes.
local OF_FABRICS =
  { "^NCCL_", "^GLOO_", "^TORCH_NCCL_", "^HCCL_", "^CCL_", "^RCCL_", "^HSA_", "^FI_", "^UCX_" }
-- stylua: ignore
local OF_PROGRAMS = {
  "^PATH$", "^LD_LIBRARY_PATH$", "^PYTHON", "^VIRTUAL_ENV$", "^CONDA_PREFIX$", "^LUA_",
  "^TORCH", "^PYTORCH_", "^TRITON_", "^HF_", "^HUGGINGFACE_", "^TRANSFORMERS_", "^TOKENIZERS_",
  "^CUDA_", "^CUBLAS_", "^CUDNN_", "^NVTE_", "^NVSHMEM_", "^HIP_",
  "^OMP_", "^KMP_", "^MKL_", "^OPENBLAS_", "^OMPI_MCA_", "^MPIR_CVAR_", "^MPICH_", "^I_MPI_",
  "^DISTRUN_",
}
-- These describe one host or one process, or are credentials. They travel only with --env.
-- stylua: ignore
local EXCEPTIONS = {
  "VISIBLE_DEVICES$", "^CUDA_MPS_", "^DISTRUN_KERNELS$", "^DISTRUN_OBSERVER$", "^DISTRUN_INSIDE_JOB$",
  "^DISTRUN_FAULTS$", "^DISTRUN_SPARE_HOSTID$", "^TORCHELASTIC_ERROR_FILE$", "^TORCHELASTIC_RUN_ID$",
  "_TOKEN%f[%A]", "SECRET", "PASSW", "_KEY$", "CREDENTIAL",
}
-- The caller's folders go ahead of the host's own.
local IS_SEARCH_PATH = { PATH = true, LD_LIBRARY_PATH = true }

---@param name string
---@param patterns string[]
---@return boolean
local function matches_any(name, patterns)
  for _, pattern in ipairs(patterns) do
    if name:find(pattern) then
      return true
    end
  end
  return false
end

---@return table<string, string>
function forwarded.collect()
  local variables = {}
  for name, value in next, uv.os_environ() do
    local is_programs = matches_any(name, OF_PROGRAMS) and not matches_any(name, EXCEPTIONS)
    if is_programs or matches_any(name, OF_FABRICS) then
      variables[name] = value
    end
  end
  return variables
end

---Sets the caller's variables in this process, which is an agent.
---@param variables table<string, string>
function forwarded.apply(variables)
  for name, value in next, variables do
    local own = IS_SEARCH_PATH[name] and os.getenv(name) or ""
    if own ~= "" and own ~= value then
      value = value ~= "" and value .. ":" .. own or own
    end
    native.set_variable(name, value)
  end
end

return forwarded
