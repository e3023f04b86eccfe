-- The user's hooks. They run in a task of their own, one after another, so the job's events are still
-- read while a hook waits. A hook that fails is reported, and counts as one that has returned nothing.
local defaults = require "distrun.util.defaults"
local duration = require "distrun.util.duration"
local environment = require "distrun.util.environment"
local failure = require "distrun.util.failure"
local lists = require "distrun.util.lists"
local native = require "distrun.native"
local tasks = require "distrun.util.tasks"
local validate = require "distrun.util.validate"

---@alias distrun.Hooks table<string, fun(job: distrun.JobHandle, event: table): any>

---@class distrun.Answer
---@field action? "restart"|"stop"
---@field exclude string[]
---@field env table<string, string|false>
---@field delay? number

---@class distrun.HookCall
---@field name string
---@field event table
---@field answer? distrun.Answer once all hooks have returned

---@class distrun.Policy
---@field hooks distrun.Hooks[] the site's first
---@field job distrun.JobHandle
---@field queue table<integer, distrun.HookCall>
---@field first integer the index of the oldest call there
---@field last integer
---@field tick_interval number
---@field answer_timeout number
---@field is_reported table<string, true> the hooks that have failed
---@field task? distrun.Task
local Policy = {}
Policy.__index = Policy

local NAMES = { "start", "output", "notice", "tick", "failure", "finish" }
local ANSWER_KEYS =
  { start = { "exclude", "env" }, failure = { "action", "exclude", "env", "delay" } }
local TICK_INTERVAL = 10
-- Further lines are dropped while so many calls are waiting.
local QUEUE_LIMIT = 100000

---@param hooks any
---@return distrun.Hooks? copy
---@return string? err
function Policy.check_hooks(hooks)
  if type(hooks) ~= "table" then
    return nil, ("the hooks must be a table of functions, not %s"):format(validate.describe(hooks))
  end
  local copy = {}
  for name, hook in next, hooks do
    if not lists.index_of(NAMES, name) then
      return nil, validate.unknown("hook", name, NAMES)
    elseif type(hook) ~= "function" then
      return nil, ("the hook %s must be a function, not %s"):format(name, validate.describe(hook))
    end
    copy[name] = hook
  end
  return copy
end

---@param path string
---@return distrun.Hooks? hooks
---@return string? err
local function load_file(path)
  local chunk, err = loadfile(path, "t")
  local ok, hooks = chunk ~= nil, err ---@type boolean, any
  if chunk then
    local task = tasks.start(function()
      ok, hooks = pcall(chunk)
    end, true)
    tasks.wait_until(function()
      return task.is_done
    end)
  end
  if ok then
    hooks, err = Policy.check_hooks(hooks)
  else
    hooks, err = nil, failure.text(hooks)
  end
  return hooks, err and ("the policy %s: %s"):format(path, err)
end

---@param options distrun.JobOptions
---@param job distrun.JobHandle
---@param own? distrun.Hooks those that the script has given
---@return distrun.Policy? policy
---@return string? err
function Policy.new(options, job, own)
  local all = {}
  for _, path in ipairs { os.getenv "DISTRUN_POLICY" or "", options.policy or "" } do
    if path ~= "" then
      local hooks, err = load_file(path)
      if not hooks then
        return nil, err
      end
      all[#all + 1] = hooks
    end
  end
  all[#all + 1] = own
  local self = setmetatable({
    hooks = all,
    job = job,
    queue = {},
    first = 1,
    last = 0,
    tick_interval = options.tick_interval or TICK_INTERVAL,
    answer_timeout = (options.timeout or 0) > 0 and options.timeout or defaults.TIMEOUT,
    is_reported = {},
  }, Policy)
  return self
end

---@param name string
---@return boolean
function Policy:has(name)
  for _, hooks in ipairs(self.hooks) do
    if hooks[name] then
      return true
    end
  end
  return false
end

---A hook that runs often is reported only the first time.
---@param name string
---@param reason string
function Policy:complain(name, reason)
  if ANSWER_KEYS[name] or not self.is_reported[name] then
    io.stderr:write(
      ("distrun: the hook %s has failed, and the job goes on as without it: %s\n"):format(
        name,
        reason
      )
    )
  end
  self.is_reported[name] = true
end

---Adds what one hook has returned to the answer, or raises an error and adds nothing.
---@param answer distrun.Answer
---@param name string
---@param given any
local function add_answer(answer, name, given)
  if given == nil or not ANSWER_KEYS[name] then
    return
  end
  validate.type("its answer", "the value", given, "table")
  validate.options("its answer", given, ANSWER_KEYS[name])
  if given.action ~= nil then
    validate.name("its answer", "action", given.action, { "restart", "stop" })
  end
  local exclude = type(given.exclude) == "string" and { given.exclude } or given.exclude or {}
  validate.type("its answer", "exclude", exclude, "table")
  for key, host in next, exclude do
    validate.type("its answer", "a key of the list exclude", key, "number")
    validate.type("its answer", "a host to exclude", host, "string")
  end
  local env, expected = environment.parse(given.env or {})
  if not env then
    validate.fail("its answer: env must be %s", expected)
  end
  answer.delay = given.delay and validate.duration("its answer", "delay", given.delay)
    or answer.delay
  answer.action = given.action or answer.action
  table.move(exclude, 1, #exclude, #answer.exclude + 1, answer.exclude)
  for variable, value in next, env do
    answer.env[variable] = value
  end
end

---@param call distrun.HookCall
function Policy:run_hooks(call)
  local answer = { exclude = {}, env = {} }
  for _, hooks in ipairs(self.hooks) do
    if hooks[call.name] then
      self.task.busy_since = os.clock()
      local ok, result = pcall(hooks[call.name], self.job, call.event)
      self.task.busy_since = os.clock()
      if ok then
        ok, result = pcall(add_answer, answer, call.name, result)
      end
      if not ok then
        hooks[call.name] = result ~= tasks.TOO_BUSY and hooks[call.name] or nil
        self:complain(call.name, failure.text(result))
      end
    end
  end
  call.answer = answer
end

---The body of the task. It lets the job's own task run after each call.
function Policy:serve()
  local next_tick = self:has "tick" and native.now() + self.tick_interval or math.huge
  while true do
    local call = self.queue[self.first]
    if call then
      self.queue[self.first], self.first = nil, self.first + 1
      self:run_hooks(call)
    elseif native.now() >= next_tick then
      self:run_hooks { name = "tick", event = {} }
      next_tick = native.now() + self.tick_interval
    end
    local has_answered = call ~= nil and call.name ~= "output"
    if has_answered or not self.queue[self.first] or self.first % 100 == 0 then
      tasks.wait({}, (call or self.queue[self.first]) and 0 or next_tick)
    end
  end
end

---@param name string
---@param event table
---@return distrun.HookCall
function Policy:enqueue(name, event)
  self.task = self.task or tasks.start(function()
    self:serve()
  end, true)
  self.last = self.last + 1
  self.queue[self.last], self.task.deadline = { name = name, event = event }, 0
  return self.queue[self.last]
end

---Queues an event for the hooks of that name.
---@param name string
---@param event table
function Policy:notify(name, event)
  if self:has(name) and (name ~= "output" or self.last - self.first < QUEUE_LIMIT) then
    self:enqueue(name, event)
  end
end

---Waits for all earlier calls, and then for the answer to this one. A later hook's action and delay win.
---@param name string
---@param event table
---@param is_over? fun(): any says that the answer no longer matters
---@return distrun.Answer
function Policy:ask(name, event, is_over)
  local call = self:enqueue(name, event)
  local is_in_time = tasks.wait_until(function()
    return call.answer or is_over and is_over()
  end, native.now() + self.answer_timeout)
  if not is_in_time then
    self:complain(
      name,
      ("it, or a hook before it, has not returned within %s"):format(
        duration.format(self.answer_timeout)
      )
    )
    self:close()
  end
  return call.answer or { exclude = {}, env = {} }
end

---Gives up the hook that is running, and all that are queued.
function Policy:close()
  if self.task then
    tasks.cancel(self.task)
  end
  self.task, self.queue, self.first, self.last = nil, {}, 1, 0
end

return Policy
