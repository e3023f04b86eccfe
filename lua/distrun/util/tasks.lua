-- Tasks are coroutines that run whenever the script waits in distrun. Each job of dist.start is one, and
-- so are the hooks of a policy. Any wait here may return early, so callers wait in a loop.
local native = require "distrun.native"

local tasks = {}

---@class distrun.Task
---@field thread thread
---@field links distrun.Link[] it waits until one of these can be read
---@field deadline number or until then
---@field is_users? boolean it runs the user's code, which may never end
---@field busy_since number by the CPU's clock
---@field is_done? boolean

-- The user's code may compute for this many seconds without waiting.
tasks.BUSY_LIMIT = 5
tasks.TOO_BUSY = setmetatable({}, {
  __tostring = function()
    return ("it has computed for %d s without returning"):format(tasks.BUSY_LIMIT)
  end,
})
local INSTRUCTIONS_PER_CHECK = 100000

local all = {} ---@type distrun.Task[]
local current ---@type distrun.Task?
local open_waits = 0

---@param body function which must raise no error
---@param is_users? boolean
---@return distrun.Task
function tasks.start(body, is_users)
  all[#all + 1] = {
    thread = coroutine.create(body),
    links = {},
    deadline = 0,
    is_users = is_users,
    busy_since = 0,
  }
  return all[#all]
end

---@return boolean
function tasks.exist()
  return all[1] ~= nil
end

---@return distrun.Task? task the one that is calling
function tasks.current()
  return current
end

---Whether the script itself is running, outside any task and any wait.
---@return boolean
function tasks.is_script_busy()
  return not current and open_waits == 0
end

---@param task distrun.Task which never runs again
function tasks.cancel(task)
  task.is_done = true
  for i = #all, 1, -1 do
    if all[i] == task then
      table.remove(all, i)
    end
  end
end

---Compiled code ignores debug hooks, so nothing is compiled while the limit holds.
---@param task distrun.Task
---@return fun() lift
local function limit_busy_time(task)
  local was_compiling, hook, mask, count = jit.status(), debug.gethook()
  local function check()
    local is_in_ours = debug.getinfo(2, "S").source:find "^.%[distrun%]"
    if current == task and os.clock() - task.busy_since > tasks.BUSY_LIMIT then
      debug.sethook(check, "", 1) -- The user's code cannot get on by catching the error.
      if not is_in_ours then
        error(tasks.TOO_BUSY, 0)
      end
    end
  end
  task.busy_since = os.clock()
  jit.off()
  debug.sethook(check, "", INSTRUCTIONS_PER_CHECK)
  return function()
    if type(hook) == "function" then
      debug.sethook(hook, mask, count)
    else
      debug.sethook()
    end
    if was_compiling then
      jit.on()
    end
  end
end

---Lets every task that is waiting go on until its next wait.
function tasks.step()
  for _, task in ipairs { unpack(all) } do
    if not task.is_done and coroutine.status(task.thread) == "suspended" then
      local outer, lift = current, task.is_users and limit_busy_time(task)
      current, task.links, task.deadline = task, {}, 0
      local ok, err = coroutine.resume(task.thread)
      current = outer
      if lift then
        lift()
      end
      if coroutine.status(task.thread) == "dead" then
        tasks.cancel(task)
        for _, other in ipairs(all) do -- It may be awaited.
          other.deadline = 0
        end
      end
      assert(ok, err)
    end
  end
end

---Returns once one of the links can be read, at the deadline, or earlier. Tasks run meanwhile.
---@param links distrun.Link[]
---@param deadline number
function tasks.wait(links, deadline)
  ---@diagnostic disable-next-line: deprecated (LuaJIT 2.1 has this function of Lua 5.3.)
  if current and current.thread == coroutine.running() and coroutine.isyieldable() then
    current.links, current.deadline = links, deadline
    coroutine.yield()
    return
  elseif not all[1] then
    return native.wait_for_links(links, deadline)
  end
  local watched = table.move(links, 1, #links, 1, {})
  for _, task in ipairs(all) do
    if coroutine.status(task.thread) == "suspended" then
      table.move(task.links, 1, #task.links, #watched + 1, watched)
      deadline = math.min(deadline, task.deadline)
    end
  end
  open_waits = open_waits + 1
  local ok, err = pcall(native.wait_for_links, watched, deadline)
  open_waits = open_waits - 1
  if not ok then
    error(err, 0)
  end
  tasks.step()
end

---@param is_done fun(): any
---@param deadline? number
---@return boolean is_done false at the deadline
function tasks.wait_until(is_done, deadline)
  deadline = deadline or math.huge
  while not is_done() do
    if native.now() >= deadline then
      return false
    end
    tasks.wait({}, deadline)
  end
  return true
end

---@param seconds number
function tasks.sleep(seconds)
  local deadline = native.now() + seconds
  repeat
    tasks.wait({}, deadline)
  until native.now() >= deadline
end

return tasks
