-- The public module `distrun.check`, which tests the hosts, devices and links of a world. It is an
-- ordinary script that every rank runs. Any rank may die or hang at any
-- point. So the ranks share their results through the store, and use collectives only to test them.
local Hardware = require "distrun.check.hardware"
local Session = require "distrun.check.session"
local defaults = require "distrun.check.defaults"
local dist = require "distrun"
local lazy = require "distrun.util.lazy"
local site_tests = require "distrun.check.site_tests"
local size = require "distrun.util.size"
local test_collectives = require "distrun.check.collectives"
local test_compute = require "distrun.check.compute"
local test_config = require "distrun.check.config"
local test_environment = require "distrun.check.environment"
local test_links = require "distrun.check.links"
local test_memory = require "distrun.check.memory"
local test_scale = require "distrun.check.scale"
local transport = require "distrun.check.transport"
local validate = require "distrun.util.validate"

local check_hosts = lazy "distrun.check.hosts"

local check = {}

---@class distrun.CheckOptions
---@field timeout? distrun.Duration a rank that is silent for this long counts as hung
---@field rounds? integer the most rounds of pairs in the link test
---@field slowdown? number a time is a finding if it is this many times the typical time
---@field memory? distrun.Size how much memory to test on each device
---@field message? distrun.Size how much data to send over each link
---@field level? "quick"|"full"
---@field fill? distrun.Size how much memory the full level fills on each device
---@field python? string|true the interpreter for the `environment` test
---@field tests? table<string, function> a site's own
---@field host? string the name of this rank's host in the report
---@field on_step? fun(title: string, test: string, so_far: distrun.Finding[], extra_seconds: number?) called on one rank as each step begins

---Something that is wrong.
---@class distrun.Finding
---@field ranks integer[]
---@field host string the hosts of those ranks, joined by commas
---@field test string
---@field message string
---@field device? string the name and id of the device, if the finding has only one rank
---@field measured? number GB/s
---@field typical? number GB/s
---@field is_lost? boolean the rank has died or hangs

---@class distrun.CheckedRank
---@field rank integer
---@field host? string
---@field node? integer
---@field device? string
---@field id? string
---@field memory_gbps? number
---@field memory_tested? number bytes, at the full level
---@field gflops? number
---@field network? string the one that NCCL has chosen

---@class distrun.CheckReport
---@field ok boolean
---@field findings distrun.Finding[]
---@field ranks distrun.CheckedRank[]
---@field links {ranks: integer[], gbps: number}[]
---@field scale distrun.ScaleResult[]
---@field skipped {test: string, reason: string}[]
---@field message_bytes? integer
---@field date? string
---@field baseline? {path: string, date: string?, compared: distrun.CheckComparison[]}
---@field survivors integer[] the ranks that took part until the end
---@field healthy? string[] from `check.hosts`, the entries of the hosts without findings

-- Between nodes, a smaller message would travel with the gate's own traffic, and not over the link.
local LEAST_ON_A_NETWORK = 2 ^ 16
local ENDLESS_SECONDS = 1e6
local FULL_ROUNDS = 127
-- stylua: ignore
local OPTIONS = {
  "timeout", "rounds", "slowdown", "memory", "message", "level", "fill", "python", "tests", "host", "on_step",
}

---Checks the options, and fills in the defaults for this rank's kind of device.
---@param given table
---@return distrun.CheckOptions
local function read_options(given)
  local options, usual = {}, defaults.for_device(dist.device_type())
  for _, name in ipairs(OPTIONS) do
    options[name] = given[name] or usual[name]
  end
  options.level = options.level or "quick"
  validate.name("check.run", "level", options.level, { "quick", "full" })
  options.rounds = given.rounds or options.level == "full" and FULL_ROUNDS or options.rounds
  options.python = options.python == true and (os.getenv "PYTHON_EXEC" or "python3")
    or options.python
  validate.type("check.run", "python", options.python or "", "string")
  local err = options.tests and site_tests.validate(options.tests)
  if err then
    validate.fail("check.run: tests: %s", err)
  end
  options.timeout = validate.duration("check.run", "timeout", options.timeout)
  if options.timeout == 0 then
    options.timeout = ENDLESS_SECONDS
  end
  validate.whole("check.run", "rounds", options.rounds, 1, 2 ^ 53)
  validate.type("check.run", "slowdown", options.slowdown, "number")
  for _, name in ipairs { "memory", "message", options.fill and "fill" } do
    local bytes, expected = size.parse(options[name])
    if not bytes then
      validate.fail("check.run: %s must be %s", name, expected)
    end
    options[name] = math.max(assert(bytes), 64)
  end
  if dist.node_count() > 1 and dist.device_type() == "cpu" then
    options.message = math.max(options.message --[[@as integer]], LEAST_ON_A_NETWORK)
  end
  return options
end

---Runs the check. All ranks must call this function. It returns nil on a rank that answered so late
---that the other ranks went on without it.
---@param options? distrun.CheckOptions
---@return distrun.CheckReport?
function check.run(options)
  options = read_options(validate.options("check.run", options, OPTIONS))
  transport.watch()
  local session = Session.start(options)
  test_config(session)
  local hardware = Hardware.start(session)
  test_memory(session)
  test_compute(session)
  hardware:after_load()
  test_links(session)
  test_collectives(session)
  test_scale(session)
  hardware:finish()
  if options.python then
    test_environment(session)
  end
  for name, body in pairs(options.tests or {}) do
    site_tests.run(session, name, body)
  end
  return session:report()
end

---Runs the check as a job of fresh ranks, from a script that runs by itself. A host that cannot be
---reached is a finding.
---@param options? table those of a job and of `distrun check`
---@return distrun.CheckReport
function check.hosts(options)
  return (check_hosts(options or {}))
end

return check
