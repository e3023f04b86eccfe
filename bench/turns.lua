-- Running the sides of a comparison. Virtual cores move between physical ones, which changes times
-- severalfold, so the sides take turns and each keeps its best round.
local dist = require "distrun"

local turns = {}

-- Runs the words of some lists as a command, and gives its output and its seconds.
function turns.run(env, ...)
  local argv = {}
  for _, words in ipairs { ... } do
    for _, word in ipairs(words) do
      argv[#argv + 1] = word
    end
  end
  local started = dist.now()
  local result = dist.run(argv, { timeout = "10m", env = env })
  assert(result.code == 0, table.concat(argv, " ") .. " failed:\n" .. result.stderr)
  return result.stdout, dist.now() - started
end

function turns.read_times(output, count)
  local times = {}
  for line in output:gmatch "[^\n]+" do
    times[#times + 1] = tonumber(line)
  end
  assert(#times == count, output)
  return times
end

-- `measure` gives a list of times for a side. This gives each side's least, by side.
function turns.best_of(rounds, sides, measure)
  local best = {}
  for _ = 1, rounds do
    for _, side in ipairs(sides) do
      best[side] = best[side] or {}
      for i, seconds in ipairs(measure(side)) do
        best[side][i] = math.min(best[side][i] or seconds, seconds)
      end
    end
  end
  return best
end

function turns.show(seconds)
  local microseconds = seconds * 1e6
  return (microseconds >= 100 and "%.0f" or "%#.3g"):format(microseconds)
end

return turns
