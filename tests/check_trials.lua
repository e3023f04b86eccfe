-- Runs `distrun check` with each kind of fault on a random rank, and without any. Prints how many
-- runs named exactly the right ranks, and exits with 1 unless all did.
-- Usage: check_trials.lua RUNS SEED RANKS [options of distrun]
local dist = require "distrun"

local runs, size = tonumber(arg[1]), tonumber(arg[3])
math.randomseed(tonumber(arg[2]))

-- A check makes at least 2 calls for each partner, and then 5.
local FAULTS = {
  healthy = false,
  slow = "action=delay,seconds=0.02",
  corrupting = "action=corrupt",
  ["corrupting once"] = "action=corrupt,call=%d",
  hung = "action=hang,call=%d",
  killed = "action=kill,call=%d",
}

local function is_right(fault)
  local command =
    { require("luv").exepath(), "check", "--json=-", "--timeout=2", "-n", size, unpack(arg, 4) }
  local culprit = math.random(0, size - 1)
  if fault then
    local spec = fault:format(math.random(2 * (size - 1) + 5))
    table.insert(command, ("--inject=rank=%d,%s"):format(culprit, spec))
  end
  local run, named = dist.run(command, { timeout = 120 }), {}
  for _, finding in ipairs(run.stdout ~= "" and dist.json.decode(run.stdout).findings or {}) do
    named[#named + 1] = table.concat(finding.ranks, ",")
  end
  local right = run.code == (fault and 3 or 0)
    and table.concat(named, " ") == (fault and tostring(culprit) or "")
  io.stderr:write(right and "" or ("%s\n%s"):format(table.concat(command, " "), run.stderr))
  return right
end

local status = 0
for name, fault in pairs(FAULTS) do
  local right = 0
  for _ = 1, runs do
    right = right + (is_right(fault) and 1 or 0)
  end
  print(("%s: %d of %d"):format(name, right, runs))
  status = right == runs and status or 1
end
os.exit(status)
