-- Finds out which network NCCL has chosen. Only its log says so, and so that is sent to a file.
local dist = require "distrun"
local file = require "distrun.util.file"
local uv = require "luv"

local transport = {}

local log_path ---@type string?
local shows_warnings = false

---Must be called before NCCL starts. It leaves a log alone that the user has asked for.
function transport.watch()
  local level = (os.getenv "NCCL_DEBUG" or ""):upper()
  local is_users = os.getenv "NCCL_DEBUG_FILE" or level == "INFO" or level == "TRACE"
  if is_users or dist.node_count() == 1 or not dist.backend():find "^[nr]ccl$" then
    return
  end
  local descriptor, path = uv.fs_mkstemp(uv.os_tmpdir() .. "/distrun-nccl-XXXXXX")
  if descriptor then
    uv.fs_unlink(path)
    log_path, shows_warnings = "/proc/self/fd/" .. descriptor, level == "WARN"
    uv.os_setenv("NCCL_DEBUG", "INFO")
    uv.os_setenv("NCCL_DEBUG_SUBSYS", "INIT,NET")
    uv.os_setenv("NCCL_DEBUG_FILE", log_path)
  end
end

---@return string? network like "IB" or "Socket"
function transport.read()
  local log = log_path and file.read_text(log_path) or ""
  for line in log:gmatch "[^\n]+" do
    if shows_warnings and line:find "NCCL WARN" then
      io.stderr:write(line, "\n")
    end
  end
  return log:match "Using network ([^\n]+)"
end

return transport
