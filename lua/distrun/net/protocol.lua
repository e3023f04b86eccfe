-- Receiving messages. src/base/message_types.h defines them, and `link:send(kind, fields)` sends one.
-- Every function here gives nil and "timeout" or "closed" if it gets no message.
local protocol = {}

---The one receive loop. It returns the first true value that `accept` gives.
---
---`accept` gets each message. It also gets nil, at the start and after each signal, because a
---signal handler may have read the awaited message from the same link.
---@generic T
---@param link distrun.Link
---@param deadline? number by default there is none; 0 takes only what has already arrived
---@param accept fun(message: distrun.Message?): T?
---@return T? accepted
---@return string? reason
function protocol.wait_for(link, deadline, accept)
  local accepted = accept(nil)
  while not accepted do
    local message, reason = link:receive(deadline)
    if reason and reason ~= "signal" then
      return nil, reason
    end
    accepted = accept(message)
  end
  return accepted
end

---@param message? distrun.Message
---@return distrun.Message?
local function any(message)
  return message
end

---The next message.
---@param link distrun.Link
---@param deadline? number
---@return distrun.Message? message
---@return string? reason
function protocol.receive(link, deadline)
  return protocol.wait_for(link, deadline, any)
end

---The next message of one kind. Those of other kinds are dropped.
---@param link distrun.Link
---@param kind string
---@param deadline? number
---@return distrun.Message? message
---@return string? reason
function protocol.expect(link, kind, deadline)
  return protocol.wait_for(link, deadline, function(message)
    return message and message.kind == kind and message or nil
  end)
end

---Looks, without waiting, at a link on which no message is due.
---@param link distrun.Link
---@return boolean
function protocol.has_closed(link)
  return select(2, protocol.receive(link, 0)) == "closed"
end

---How a job has ended, or why a process may not join it.
---@class distrun.JobResult
---@field status integer
---@field text? string
---@field is_timeout? boolean
---@field is_unreported? boolean the sender has not printed the text, so the receiver should

---Sends the last message on a link, and closes the link.
---@param link distrun.Link
---@param result distrun.JobResult
function protocol.send_result(link, result)
  link:send("job_result", {
    status = result.status,
    text = result.text,
    is_timeout = result.is_timeout == true,
    is_unreported = result.is_unreported == true,
  })
  link:close()
end

return protocol
