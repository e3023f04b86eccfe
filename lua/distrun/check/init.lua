-- The public module `distrun.check`, which tests the hosts, devices and links of a world. It is an
-- ordinary script that every rank runs. Any rank may die or hang at any
-- point. So the ranks share their results through the store, and use collectives only to test them.
local Hardware = require "distrun.check.hardware"
local Session = require "distrun.check.session"
local dist = require "distrun"
local lazy = require "distrun.util.lazy"
local read_options = require "distrun.check.options"
local site_tests = require "distrun.check.site_tests"
local test_collectives = require "distrun.check.collectives"
local test_compute = require "distrun.check.compute"
local test_config = require "distrun.check.config"
local test_environment = require "distrun.check.environment"
local test_links = require "distrun.check.links"
local test_memory = require "distrun.check.memory"
local test_scale = require "distrun.check.scale"
local transport = require "distrun.check.transport"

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
---One rank calls this as each step begins.
---@field on_step? fun(title: string, test: string, so_far: distrun.Finding[], extra_seconds: number?)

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

---Runs the check. All ranks must call this function. It returns nil on a rank that answered so late
---that the other ranks went on without it.
---@param options? distrun.CheckOptions
---@return distrun.CheckReport?
function check.run(options)
  options = read_options("check.run", options, dist.device_type())
  if dist.node_count() > 1 and dist.device_type() == "cpu" then
    options.message = math.max(options.message --[[@as integer]], LEAST_ON_A_NETWORK)
  end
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
