-- This process's link to the supervisor of its node. A script that runs by itself usually has none.
local identity = require "distrun.process.identity"
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"

local protocol = lazy "distrun.net.protocol"

local supervisor_link = {}

local link ---@type distrun.Link?

---Finishes joining another launcher's job. It is set only while that is still to be done.
---@type fun()?
local pending_join

---@param new? distrun.Link
function supervisor_link.set(new)
  link = new
  native.set_supervisor_link(new)
end

---@return distrun.Link?
function supervisor_link.get()
  return link
end

---Sends a message that has a `rank` field, with this rank in it.
---@param kind string
---@param fields table
function supervisor_link.send(kind, fields)
  fields.rank = identity.rank
  assert(link):send(kind, fields)
end

---Sends the job's owner a rank_event.
---@param topic string
---@param value? any plain data
function supervisor_link.notify(topic, value)
  supervisor_link.send("rank_event", { topic = topic, value = value })
end

---Waits for a message of one kind.
---@param kind string
---@return distrun.Message? message nil if the supervisor has gone
function supervisor_link.expect(kind)
  return (protocol.expect(assert(link), kind))
end

---A rank of another launcher may run its script before the other ranks have come. `join` is then
---called when the script first needs them.
---@param join? fun()
function supervisor_link.defer_join(join)
  pending_join = join
end

---@return boolean
function supervisor_link.is_join_pending()
  return pending_join ~= nil
end

---Waits until this rank has joined its job, unless it has already.
function supervisor_link.finish_join()
  if pending_join then
    pending_join()
  end
end

return supervisor_link
