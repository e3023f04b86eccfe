-- The public module `distrun.check`, which tests the hosts, devices and links of a world. It is an
-- ordinary script that every rank runs, and it uses only the public API. Any rank may die or hang at any
-- point. So the ranks share their results through the store, and use collectives only to test them.
local Session = require "distrun.check.session"
local dist = require "distrun"
local size = require "distrun.util.size"
local test_collectives = require "distrun.check.collectives"
local test_config = require "distrun.check.config"
local test_links = require "distrun.check.links"
local test_memory = require "distrun.check.memory"
local validate = require "distrun.util.validate"

local check = {}

---@class distrun.CheckOptions
---@field timeout? distrun.Duration a rank that is silent for this long counts as hung
---@field rounds? integer the most rounds of pairs in the link test
---@field slowdown? number a time is a finding if it is this many times the typical time
---@field memory? distrun.Size how much memory to test on each device
---@field message? distrun.Size how much data to send over each link
---@field host? string the name of this rank's host in the report
---@field on_step? fun(title: string, test: string, so_far: distrun.Finding[]) called on one rank as each step begins

---Something that is wrong.
---@class distrun.Finding
---@field ranks integer[]
---@field host string the hosts of those ranks, joined by commas
---@field test "join"|"config"|"memory"|"link"|"collectives"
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

---@class distrun.CheckReport
---@field ok boolean
---@field findings distrun.Finding[]
---@field ranks distrun.CheckedRank[]
---@field links {ranks: integer[], gbps: number}[]
---@field survivors integer[] the ranks that took part until the end

check.DEFAULTS = {
  cpu = { timeout = 5, rounds = 15, slowdown = 3, memory = 2 ^ 24, message = 2 ^ 20 },
  accelerator = { timeout = 60, rounds = 15, slowdown = 1.8, memory = 2 ^ 28, message = 2 ^ 26 },
}

-- Between nodes, a smaller message would travel with the gate's own traffic, and not over the link.
local LEAST_ON_A_NETWORK = 2 ^ 16
local ENDLESS_SECONDS = 1e6
local OPTIONS = { "timeout", "rounds", "slowdown", "memory", "message", "host", "on_step" }

---Checks the options, and fills in the defaults for this rank's kind of device.
---@param given table
---@return distrun.CheckOptions
local function read_options(given)
  local options = { host = given.host, on_step = given.on_step }
  local defaults = check.DEFAULTS[dist.device_type() == "cpu" and "cpu" or "accelerator"]
  for name, default in pairs(defaults) do
    options[name] = given[name] or default
  end
  options.timeout = validate.duration("check.run", "timeout", options.timeout)
  if options.timeout == 0 then
    options.timeout = ENDLESS_SECONDS
  end
  validate.whole("check.run", "rounds", options.rounds, 1, 2 ^ 53)
  validate.type("check.run", "slowdown", options.slowdown, "number")
  for _, name in ipairs { "memory", "message" } do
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
  local session = Session.start(read_options(validate.options("check.run", options, OPTIONS)))
  test_config(session)
  test_memory(session)
  test_links(session)
  test_collectives(session)
  return session:report()
end

return check
