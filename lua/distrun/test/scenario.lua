-- What `with_comms` is asked for: its options, and one scenario for each combination of their lists.
local backend = require "distrun.process.backend"
local device = require "distrun.process.device"
local identity = require "distrun.process.identity"
local native = require "distrun.native"
local options = require "distrun.plan.options"
local settings = require "distrun.process.settings"
local validate = require "distrun.util.validate"

local scenario = {}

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
---@field label string like "[world_size=4]"; empty without lists
---@field location string where it was defined
---@field world_size? integer
---@field options distrun.JobOptions
---@field timeout? number
---@field seed integer
---@field expect? distrun.Expectation

local CALL = "with_comms"
local DEFAULT_TIMEOUT = 60
local AXES = { "world_size", "backend", "device" }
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

---The scenarios behind each function that `define` has given, so that busted can list them singly.
---@type table<function, distrun.Scenario[]>
scenario.defined = setmetatable({}, { __mode = "k" })

---@param expect any
---@return distrun.Expectation?
local function read_expectation(expect)
  if expect == nil then
    return nil
  end
  expect = validate.options(
    CALL,
    type(expect) == "string" and { kind = expect } or expect,
    { "kind", "ranks" }
  )
  validate.name(CALL, "kind of failure", expect.kind, KINDS)
  local ranks = expect.ranks and {}
  for i, rank in ipairs(type(expect.ranks) == "table" and expect.ranks or { expect.ranks }) do
    ranks[i] = validate.whole(CALL, "an expected rank", rank, 0, 2 ^ 31)
  end
  table.sort(ranks or {})
  return { kind = expect.kind, ranks = ranks }
end

---@param given table
---@return table[] choices each with a value for the axes that are given, and `names`
local function combine(given)
  local choices = { { names = {} } }
  for _, axis in ipairs(AXES) do
    local is_list, longer = type(given[axis]) == "table", {}
    if is_list and #given[axis] == 0 then
      validate.fail("%s: the list %s is empty", CALL, axis)
    end
    for _, choice in ipairs(choices) do
      for _, value in ipairs(is_list and given[axis] or { given[axis] or false }) do
        local names = { unpack(choice.names) }
        names[#names + 1] = is_list and ("%s=%s"):format(axis, tostring(value)) or nil
        longer[#longer + 1] = setmetatable(
          { names = names, [axis] = value or nil },
          { __index = choice }
        )
      end
    end
    choices = longer
  end
  return choices
end

---@param given table
---@param choice table
---@param body function
---@return distrun.Scenario
local function read(given, choice, body)
  local values = {}
  for key, value in next, given do
    values[key] = value
  end
  values.backend, values.device, values.inject =
    choice.backend, choice.device, given.faults or given.inject
  local job = options.from_script(CALL, values, OWN_KEYS)
  if job.nproc or job.nproc_per_node then
    validate.fail("%s: the number of ranks is called world_size here", CALL)
  end
  local timeout = job.timeout
  job.timeout = nil
  return {
    body = body,
    label = choice.names[1] and "[" .. table.concat(choice.names, ", ") .. "]" or "",
    location = native.locate(),
    world_size = choice.world_size
      and validate.whole(CALL, "world_size", choice.world_size, 1, native.node_rank_limit),
    options = job,
    timeout = timeout,
    seed = validate.whole(CALL, "seed", given.seed or 0, 0, 2 ^ 53),
    expect = read_expectation(given.expect),
  }
end

---The seconds that a test may take; 0 for no limit.
---@param own? number
---@return number
function scenario.timeout(own)
  return own or settings.options.timeout or DEFAULT_TIMEOUT
end

---Why the scenario cannot have the device or backend that it names.
---@param chosen distrun.JobOptions
---@param size integer
---@return string? reason
---@return string? kind the device type, if it can
function scenario.find_obstacle(chosen, size)
  local kind, refusal = backend.choose_device(chosen)
  local count = kind
    and kind ~= "cpu"
    and not chosen.share_devices
    and #device.discover(kind, chosen.env)
  if count and count < size then
    return ("needs %d %s devices, and has %d"):format(size, kind, count)
  end
  return refusal or not identity.launcher and backend.refuse_for_world(
    chosen.backend,
    size,
    1,
    false
  ) or nil,
    kind
end

---@param each distrun.Scenario
function scenario.run(each)
  require(identity.launcher and "distrun.test.on_world" or "distrun.test.on_fresh_ranks")(each)
end

---@param given? table
---@param body function
---@return function test runs every scenario in turn
function scenario.define(given, body)
  validate.type(CALL, "the options", given or {}, "table")
  local scenarios = {}
  for i, choice in ipairs(combine(given or {})) do
    scenarios[i] = read(given or {}, choice, body)
  end
  local function test()
    for _, each in ipairs(scenarios) do
      scenario.run(each)
    end
  end
  scenario.defined[test] = scenarios
  return test
end

return scenario
