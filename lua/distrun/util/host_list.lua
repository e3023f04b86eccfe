-- Host lists and host files, as users of Open MPI, Hydra, DeepSpeed and Slurm write them.
local lazy = require "distrun.util.lazy"
local ranks = require "distrun.util.ranks"
local validate = require "distrun.util.validate"

local file = lazy "distrun.util.file"

local hosts = {}

---@class distrun.Host
---@field name string
---@field slots? integer how many ranks it takes; any number without

local LIMIT = ranks.WORLD_LIMIT

---@param format string
---@param ... any
local function refuse(format, ...)
  error({ refusal = format:format(...) }, 0)
end

---@param group string like "1,09-10"
---@param name string
---@return string[]
local function expand_group(group, name)
  local numbers = {}
  for run in (group .. ","):gmatch "(.-)," do
    local from, to = run:match "^(%d+)%-(%d+)$"
    from, to = from or run:match "^%d+$", to or run
    if not from or #from > 15 or #to > 15 or tonumber(to) < tonumber(from) then
      refuse("%s has the malformed range %s", validate.describe(name), validate.describe(run))
    elseif #numbers + (to - from) >= LIMIT then
      refuse("%s is over the limit of %d hosts", validate.describe(name), LIMIT)
    end
    for number = tonumber(from), tonumber(to) do
      numbers[#numbers + 1] = ("%0" .. #from .. "d"):format(number)
    end
  end
  return numbers
end

---@param name string like "r[0-1]_b[0-1]"
---@return string[]
local function expand(name)
  local user, address = name:match "^([%w_.@-]-)%[(%x*:[%x:.]*)%]$"
  if address then
    return { user .. address }
  elseif #name > 4096 or not name:gsub("%[[^][]*%]", "0"):find "^[%w_][%w_.@-]*$" then
    refuse("%s is not a host name", validate.describe(name))
  end
  local names = { name:match "^[^[]*" }
  for group, after in name:gmatch "%[(.-)%]([^[]*)" do
    local numbers, longer = expand_group(group, name), {}
    if #names * #numbers > LIMIT or #names[1] > 255 then
      refuse("%s is over the limit of %d hosts, or too long", validate.describe(name), LIMIT)
    end
    for _, start in ipairs(names) do
      for _, number in ipairs(numbers) do
        longer[#longer + 1] = start .. number .. after
      end
    end
    names = longer
  end
  return names
end

---@param text string
---@return integer
local function read_slots(text)
  return validate.to_whole(text, 1, LIMIT)
    or refuse("the slots must be a whole number from 1, not %s", validate.describe(text)) --[[@as integer]]
end

---A name that is repeated has a slot for each time.
---@param list distrun.Host[]|table<string, distrun.Host>
---@param item string a name, which may have ranges, and perhaps ":slots"
---@param slots? integer
local function add(list, item, slots)
  local name, count = item:match "^(%b[]):(.*)$"
  if not name and not item:find "%]$" then
    name, count = item:match "^(.*):([^:]*)$"
  end
  slots = count and read_slots(count) or slots
  for _, each in ipairs(expand(name or item)) do
    if list[each] then
      list[each].slots = (list[each].slots or 1) + (slots or 1)
    elseif #list == LIMIT then
      refuse("it is over the limit of %d hosts", LIMIT)
    else
      list[each] = { name = each, slots = slots }
      list[#list + 1] = list[each]
    end
  end
end

---@param list table
---@param line string items between commas or spaces, each of which "slots=N" may follow
local function add_line(list, line)
  local items = {}
  line = line:gsub("%[[^][]*%]", function(group)
    return (group:gsub(",", "\1"))
  end)
  for word in line:gsub("%f[%s]%s+=", "="):gsub("=%s+", "="):gmatch "[^,%s]+" do
    local key, value = word:match "^([%a_-]+)=(.*)$"
    if not key then
      items[#items + 1] = { text = word:gsub("\1", ",") }
    elseif not items[1] then
      refuse("%s needs a host before it", validate.describe(word))
    elseif key == "slots" or key == "cpu" or key == "count" then
      items[#items].slots = read_slots(value)
    elseif key ~= "max_slots" and key ~= "max-slots" then
      refuse("%s", validate.unknown("setting", key, { "slots", "max_slots" }))
    end
  end
  for _, item in ipairs(items) do
    add(list, item.text, item.slots)
  end
end

---@param text string
---@param in_lines? boolean a refusal names the line
---@return distrun.Host[]? list
---@return string? refusal
function hosts.parse(text, in_lines)
  local list, number = {}, 0
  for line in (text:gsub("\r\n?", "\n") .. "\n"):gmatch "(.-)\n" do
    number = number + 1
    local ok, problem = pcall(add_line, list, line:match "^[^#]*")
    if not ok then
      local refusal = type(problem) == "table" and problem.refusal or error(problem, 0)
      return nil, (in_lines and ("line %d: "):format(number) or "") .. refusal
    end
  end
  local plain = {}
  for i, host in ipairs(list) do
    plain[i] = host
  end
  return plain[1] and plain, not plain[1] and "it names no host" or nil
end

---@param path string
---@return distrun.Host[]? list
---@return string? refusal
function hosts.read(path)
  local text, problem = file.read_text(path)
  if not text then
    return nil, problem
  end
  local list, refusal = hosts.parse(text, true)
  return list, refusal and path .. ": " .. refusal
end

return hosts
