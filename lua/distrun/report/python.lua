-- What a Python program has said about its own end.
local python = {}

local START = "Traceback (most recent call last):"
local LOST_PEER = { "Connection closed by peer", "Connection reset by peer", "ncclRemoteError" }

---The last traceback in a program's standard error. PyTorch starts each of its lines with the rank.
---@param output string
---@return string? traceback
---@return string? exception its line
function python.find_traceback(output)
  local lines, exception
  for line in output:gmatch "[^\n]+" do
    line = line:gsub("^%[rank%d+%]: ", "")
    if line:sub(-#START) == START then
      lines, exception = { START }, nil
    elseif lines and not exception then
      lines[#lines + 1] = line
      exception = line:match "^%S.*"
    end
  end
  return exception and table.concat(lines, "\n"), exception
end

---Such a failure follows from that of another rank, which may take longer to exit.
---@param message string
---@return boolean
function python.has_lost_a_peer(message)
  for _, words in ipairs(LOST_PEER) do
    if message:find(words, 1, true) then
      return true
    end
  end
  return false
end

return python
