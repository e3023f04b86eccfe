-- Judges the hosts, devices and links of a world. It is an ordinary script that every rank runs, and
-- uses only the public API. Any rank may die or hang at any point, so the ranks never rely on a
-- collective to agree: they meet in the store, and use collectives only as what is tested.
local Examination = require "distrun.check.session"
local dist = require "distrun"
local lazy = require "distrun.util.lazy"
local validate = require "distrun.util.validate"

local size = lazy "distrun.util.size"

local check = {}

---@class distrun.CheckOptions
---@field timeout? distrun.Duration after which a rank counts as hung
---@field rounds? integer of pairs, at most
---@field slowdown? number how many times slower than typical is too slow
---@field memory? distrun.Size to test on each device
---@field message? distrun.Size to send over each link
---@field host? string what to call this rank's
---@field on_step? fun(title: string, test: string, so_far: distrun.Finding[]) called on one rank as each step begins

---@class distrun.Finding
---@field ranks integer[]
---@field host string several are joined by commas
---@field test "join"|"config"|"memory"|"link"|"collectives"
---@field message string
---@field device? string its name, and its id
---@field measured? number GB/s
---@field typical? number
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
---@field survivors integer[]

check.DEFAULTS = {
  cpu = { timeout = 5, rounds = 15, slowdown = 3, memory = 2 ^ 24, message = 2 ^ 20 },
  accelerator = { timeout = 60, rounds = 15, slowdown = 1.8, memory = 2 ^ 28, message = 2 ^ 26 },
}

-- Less would travel with the gate, and not over the link.
local LEAST_ON_A_NETWORK = 2 ^ 16
local OPTIONS = { "timeout", "rounds", "slowdown", "memory", "message", "host", "on_step" }

---@param given table
---@return distrun.CheckOptions
local function settle(given)
  local options = { host = given.host, on_step = given.on_step }
  for name, default in pairs(check.DEFAULTS[dist.device_type() == "cpu" and "cpu" or "accelerator"]) do
    options[name] = given[name] or default
  end
  options.timeout = validate.duration("check.run", "timeout", options.timeout)
  options.timeout = options.timeout > 0 and options.timeout or 1e6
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

---All ranks call it. It gives nil on a rank that the others have given up on.
---@param options? distrun.CheckOptions
---@return distrun.CheckReport?
function check.run(options)
  local exam = Examination.begin(settle(validate.options("check.run", options, OPTIONS)))
  for _, test in ipairs { "config", "memory", "links", "collectives" } do
    require("distrun.check." .. test)(exam)
  end
  return exam:conclude()
end

return check
