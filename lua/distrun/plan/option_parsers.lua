-- The parsers of the values of a job's options.
local duration = require "distrun.util.duration"
local lazy = require "distrun.util.lazy"
local lists = require "distrun.util.lists"
local native = require "distrun.native"
local ranks = require "distrun.util.ranks"
local validate = require "distrun.util.validate"

local fault = lazy "distrun.process.fault_injection"
local host_list = lazy "distrun.util.host_list"
local net_address = lazy "distrun.net.address"

local parsers = {}

---Takes text or a Lua value, and gives the parsed value. If it gives nil, its second result says what
---was expected, or its third is a whole error message.
---@alias distrun.OptionParser fun(value: any): any, string?, string?

---@type distrun.OptionParser
function parsers.rank_count(value)
  return value == "auto" and value or validate.to_whole(value, 1, ranks.WORLD_LIMIT),
    ("auto, or a number of ranks from 1 to %d, the limit of a world"):format(ranks.WORLD_LIMIT)
end

---Also accepts torchrun's words: `cpu` for a rank on each core, and those for a rank on each device.
---@type distrun.OptionParser
function parsers.count_per_node(value)
  local limit = native.node_rank_limit
  if value == "gpu" or value == "xpu" or value == "npu" then
    value = "auto"
  elseif value == "cpu" then
    value = math.min(native.usable_cores(), limit)
  end
  return value == "auto" and value or validate.to_whole(value, 1, limit),
    ("auto, or a number of ranks from 1 to %d, the limit on one node"):format(limit)
end

---Gives the MAX of MIN:MAX.
---@type distrun.OptionParser
function parsers.node_count(value)
  local least, most = tostring(value):match "^(%d+):(%d+)$"
  local count = validate.to_whole(most or value, 1, ranks.WORLD_LIMIT)
  return count and (not least or validate.to_whole(least, 1, count)) and count or nil,
    ("a number from 1 to %d, or MIN:MAX"):format(ranks.WORLD_LIMIT)
end

---A script with a syntax error is refused here, before anything starts.
---@type distrun.OptionParser
function parsers.lua_file(value)
  if not parsers.text(value) then
    return nil, "a path"
  end
  local chunk, err = loadfile(value, "t")
  return chunk and value, nil, err
end

---@type distrun.OptionParser
function parsers.interval(value)
  local seconds = duration.parse(value)
  return seconds and seconds > 0 and seconds or nil, "a duration above 0"
end

---@type distrun.OptionParser
function parsers.hosts(value)
  local ok, listed = pcall(table.concat, type(value) == "table" and value or { value }, ",")
  if not ok then
    return nil, "a list of hosts, like a:4,b:4 or node[1-4]"
  end
  local list, err = host_list.parse(listed)
  return list, nil, err
end

---@type distrun.OptionParser
function parsers.host_file(value)
  if type(value) ~= "string" then
    return nil, "a path"
  end
  local list, err = host_list.read(value)
  return list, nil, err
end

---Also accepts a path, for torchrun's store_type=file.
---@type distrun.OptionParser
function parsers.endpoint(value)
  local is_valid = type(value) == "string"
    and (net_address.split_endpoint(value) or value:find "^%.*/%Z*$")
  return is_valid and value or nil, "HOST or HOST:PORT, with an IPv6 address in brackets"
end

---@type distrun.OptionParser
function parsers.heartbeat(value)
  local seconds = duration.parse(value)
  return seconds and seconds >= 0.1 and seconds or nil, "a duration of at least 100ms"
end

---@type distrun.OptionParser
function parsers.port(value)
  return validate.to_whole(value, 1, 65535), "a port from 1 to 65535"
end

---@type distrun.OptionParser
function parsers.text(value)
  return type(value) == "string" and value:match "^%Z+$" or nil, "some text"
end

---@type distrun.OptionParser
function parsers.switch(value)
  if type(value) == "boolean" then
    return value
  end
  return nil, "true or false"
end

---@type distrun.OptionParser
function parsers.rank_set(value)
  local ok, listed = pcall(table.concat, type(value) == "table" and value or { value }, ",")
  return ok and ranks.parse(listed) or nil, "ranks like 0,2-5"
end

---@type distrun.OptionParser
function parsers.count(value)
  return validate.to_whole(value, 0, 1e9), "a whole number from 0"
end

---@type distrun.OptionParser
function parsers.faults(value)
  return fault.parse(value)
end

---@param ... string
---@return distrun.OptionParser
function parsers.one_of(...)
  local names = { ... }
  return function(value)
    return lists.index_of(names, value) and value, "one of " .. table.concat(names, ", ")
  end
end

---@type distrun.OptionParser
function parsers.reader(value)
  return (value == "all" or value == "none") and value or validate.to_whole(
    value,
    0,
    ranks.WORLD_LIMIT - 1
  ),
    "a rank, all or none"
end

---A host's name or address. An IPv6 address may be in brackets, as torchrun wants it.
---@type distrun.OptionParser
function parsers.host(value)
  local host = parsers.text(value)
  return host and (host:match "^%[(.+)%]$" or host), "a host's name or address"
end

---@class distrun.Mapping
---@field unit "slot"|"node"|"hwthread"|"core"|"socket"|"numa" consecutive ranks go to different ones
---@field count? integer ranks for each unit, which then follow each other
---@field cores? integer for each rank

-- Open MPI 5 calls a socket a package.
local UNITS =
  { hwthread = "hwthread", core = "core", socket = "socket", package = "socket", numa = "numa" }

---@type distrun.OptionParser
function parsers.binding(value)
  local unit = type(value) == "string" and value:lower():gsub(":overload%-allowed$", "")
  return (unit == "auto" or unit == "none") and unit or UNITS[unit],
    "one of auto, none, hwthread, core, socket, numa"
end

---Takes Open MPI's forms, like "socket", "node:PE=4" and "ppr:2:socket".
---@type distrun.OptionParser
function parsers.mapping(value)
  local expected = "slot, node, core, socket or numa, perhaps after ppr:N: and before :PE=N"
  local text = type(value) == "string" and value:lower():gsub("[:,]n?o?oversubscribe", "") or ""
  local count, cores = text:match "^ppr:(%d+):", text:match ":pe=(%d+)$"
  local unit = text:gsub("^ppr:%d+:", ""):gsub(":pe=%d+$", "")
  local mapping = {
    unit = (unit == "node" and unit)
      or (unit == "slot" or unit == "" and value ~= "") and "slot"
      or UNITS[unit],
    count = validate.to_whole(count, 1, native.node_rank_limit),
    cores = validate.to_whole(cores, 1, 2 ^ 20),
  }
  local is_valid = mapping.unit and (not count or mapping.count) and (not cores or mapping.cores)
  return is_valid and mapping or nil, expected
end

return parsers
