-- Which hosts answer a command differently. One rank on each runs it.
--   distrun --hosts node[1-8] examples/drift.lua 'uname -r' 'ulimit -l'
local dist = require "distrun"

local leaders = dist.split(dist.local_rank() == 0 or nil)
for _, command in ipairs(leaders and arg or {}) do
  local result = dist.run({ "sh", "-c", command }, { timeout = "10s" })
  local answer = (result.code == 0 and result.stdout or "status " .. result.code):gsub("%s+$", "")
  local all, hosts = leaders:gather_object { dist.hostname(), answer }, {}
  for _, each in ipairs(all or {}) do
    hosts[each[2]] = hosts[each[2]] or {}
    table.insert(hosts[each[2]], each[1])
  end
  for text, names in pairs(hosts) do
    local who = #names > #all / 2 and ("%d of %d hosts"):format(#names, #all)
      or table.concat(names, " ")
    print(("%s: %s on %s"):format(command, text, who))
  end
end
