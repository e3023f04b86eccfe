-- The `environment` test of a check: each host must import the same PyTorch.
local dist = require "distrun"
local ranks = require "distrun.util.ranks"

-- A first import from a network file system can take this many seconds.
local IMPORT_SECONDS = 120
local PROBE = [[
import platform, torch
print("found PyTorch %s on Python %s, which sees %d GPUs"
      % (torch.__version__, platform.python_version(), torch.cuda.device_count()))]]

---@param python string
---@return {found: string?, problem: string?}
local function probe(python)
  local result = dist.run({ python, "-c", PROBE }, { timeout = IMPORT_SECONDS })
  local found = result.code == 0 and result.stdout:match "found (PyTorch [^\n]*)"
  local last_line = result.stderr:match "([^\n]+)%s*$"
  return {
    found = found or nil,
    problem = not found and (last_line or ("status %s"):format(result.code)) or nil,
  }
end

---@param session distrun.CheckSession
return function(session)
  local python, found =
    session.options.python, --[[@as string]]
    {}
  local answers = session:step("environment", "importing PyTorch", function()
    return dist.local_rank() == 0 and probe(python --[[@as string]]) or nil
  end, IMPORT_SECONDS)
  for rank, answer in pairs(answers) do
    found[rank] = answer.found
    if answer.problem then
      local text = "%s cannot import torch: %s"
      session:add_host_finding(rank, "environment", nil, text, python, answer.problem)
    end
  end
  local minority, usual = ranks.find_minority(found)
  for _, rank in ipairs(minority) do
    local others = usual and "most have " .. usual or "other hosts differ"
    session:add_host_finding(rank, "environment", nil, "it has %s, where %s", found[rank], others)
  end
end
