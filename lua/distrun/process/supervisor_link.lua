-- This process's link to the supervisor of its node. A script that runs by itself usually has none.
local supervisor_link = {}

---Finishes joining another launcher's job. It is set only while that is still to be done.
---@type fun()?
local pending_join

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
