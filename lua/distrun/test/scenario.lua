-- Reads the options of `with_comms` into scenarios. A scenario is one run of a test's body. Some options
-- take lists, and each combination of their values is a scenario. For example,
-- {world_size = {2, 4}, backend = {"shm", "gloo"}} gives four scenarios.
local backend = require "distrun.process.backend"
local device = require "distrun.process.device"
local identity = require "distrun.process.identity"
local native = require "distrun.native"
local options = require "distrun.plan.options"
local settings = require "distrun.process.settings"
local validate = require "distrun.util.validate"

local scenario = {}

---The failure that a test's job must end with.
---@class distrun.Expectation
---@field kind string
---@field ranks? integer[]

---@class distrun.TestOptions: distrun.JobOptions
---@field world_size? integer|integer[]
---@field backend? string|string[]
---@field device? string|string[]
---@field seed? integer
---@field faults? table
---@field expect? distrun.Expectation|string

---@class distrun.Scenario
---@field body function
---@field label string like "[world_size=4]"; empty if no option is a list
---@field location string the file and line of the `with_comms` call
---@field world_size? integer
---@field options distrun.JobOptions
---@field timeout? number
---@field seed integer
---@field expect? distrun.Expectation

local CALL = "with_comms"
local DEFAULT_TIMEOUT = 60
-- The options that may be lists.
local AXES = { "world_size", "backend", "device" }
-- The options that only `with_comms` has. All others are job options.
local OWN_KEYS = { "world_size", "seed", "faults", "expect" }
local KINDS = {
  "mismatch",
  "peer_exited",
  "peer_failed",
  "deadlock",
  "timeout",
  "guard",
  "backend",
  "interrupted",
  "error",
  "exit",
  "signal",
  "time_limit",
}

---For each function that `with_comms` has returned, a function for each of its scenarios. harness.lua
---registers those with busted as separate tests.
---@type table<function, {label: string, run: function}[]>
scenario.tests = setmetatable({}, { __mode = "k" })

---@param expect any
---@return distrun.Expectation?
local function read_expectation(expect)
  if expect == nil then
    return nil
  end
  if type(expect) == "string" then
    expect = { kind = expect }
  end
  validate.options(CALL, expect, { "kind", "ranks" })
  validate.name(CALL, "kind of failure", expect.kind, KINDS)
  if expect.ranks == nil then
    return { kind = expect.kind }
  end
  local given = type(expect.ranks) == "table" and expect.ranks or { expect.ranks }
  local ranks = {}
  for i, rank in ipairs(given) do
    ranks[i] = validate.whole(CALL, "an expected rank", rank, 0, 2 ^ 31)
  end
  table.sort(ranks)
  return { kind = expect.kind, ranks = ranks }
end

---One value for each of the AXES that is given.
---@class distrun.Combination
---@field labels string[] like "world_size=4", for each value that comes from a list
---@field world_size? any
---@field backend? any
---@field device? any

---Combines each of the combinations with each value of one more list.
---@param combinations distrun.Combination[]
---@param axis string
---@param values any[]
---@return distrun.Combination[]
local function multiply(combinations, axis, values)
  if #values == 0 then
    validate.fail("%s: the list %s is empty", CALL, axis)
  end
  local product = {}
  for _, base in ipairs(combinations) do
    for _, value in ipairs(values) do
      local combination = { labels = { unpack(base.labels) } }
      for _, name in ipairs(AXES) do
        combination[name] = base[name]
      end
      combination[axis] = value or nil
      table.insert(combination.labels, ("%s=%s"):format(axis, tostring(value)))
      table.insert(product, combination)
    end
  end
  return product
end

---@param given table
---@return distrun.Combination[]
local function list_combinations(given)
  local combinations = { { labels = {} } }
  for _, axis in ipairs(AXES) do
    if type(given[axis]) == "table" then
      combinations = multiply(combinations, axis, given[axis])
    elseif given[axis] then
      for _, combination in ipairs(combinations) do
        combination[axis] = given[axis]
      end
    end
  end
  return combinations
end

---@param given table
---@param combination distrun.Combination
---@param body function
---@return distrun.Scenario
local function make_scenario(given, combination, body)
  local values = {}
  for key, value in next, given do
    values[key] = value
  end
  values.backend = combination.backend
  values.device = combination.device
  values.inject = given.faults or given.inject
  local job = options.from_script(CALL, values, OWN_KEYS)
  if job.nproc or job.nproc_per_node then
    validate.fail("%s: the number of ranks is called world_size here", CALL)
  end
  local timeout = job.timeout -- here it limits the whole test, and not each collective
  job.timeout = nil
  local label = ""
  if #combination.labels > 0 then
    label = "[" .. table.concat(combination.labels, ", ") .. "]"
  end
  return {
    body = body,
    label = label,
    location = native.locate(),
    world_size = combination.world_size
      and validate.whole(CALL, "world_size", combination.world_size, 1, native.node_rank_limit),
    options = job,
    timeout = timeout,
    seed = validate.whole(CALL, "seed", given.seed or 0, 0, 2 ^ 53),
    expect = read_expectation(given.expect),
  }
end

---The seconds that a test may take; 0 for no limit.
---@param own? number the test's own timeout
---@return number
function scenario.timeout(own)
  return own or settings.options.timeout or DEFAULT_TIMEOUT
end

---Checks that this node has the device and the backend for a test's job.
---@param chosen distrun.JobOptions
---@param size integer the world size
---@return string? reason why the job cannot run here
---@return string? kind the device type, unless there is none or it has too few devices
function scenario.find_skip_reason(chosen, size)
  local kind, err = backend.choose_device(chosen)
  if kind and kind ~= "cpu" and not chosen.share_devices then
    local count = #device.discover(kind, chosen.env)
    if count < size then
      return ("needs %d %s devices, and has %d"):format(size, kind, count)
    end
  end
  if not err and not identity.launcher then
    err = backend.check_world(chosen.backend, size, 1, false)
  end
  return err, kind
end

---@param given? table the options of `with_comms`
---@param body function
---@return distrun.Scenario[]
function scenario.list(given, body)
  given = given or {}
  validate.type(CALL, "the options", given, "table")
  local scenarios = {}
  for i, combination in ipairs(list_combinations(given)) do
    scenarios[i] = make_scenario(given, combination, body)
  end
  return scenarios
end

return scenario
