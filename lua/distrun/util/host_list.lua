-- Parses host lists and host files, as MPI libraries, DeepSpeed, schedulers and people write them.
-- Examples are "a:2,b:2", "node[01-04]", "a slots=2" and "a 2".
local lazy = require "distrun.util.lazy"
local ranks = require "distrun.util.ranks"
local validate = require "distrun.util.validate"

local file = lazy "distrun.util.file"
local lists = lazy "distrun.util.lists"

local host_list = {}

---@class distrun.Host
---@field name string
---@field slots? integer how many ranks the host takes; nil means any number
---@field port? integer of its sshd
---@field entries? string[] what a host file says of it, a line each
---@field component? integer of a heterogeneous Slurm job

local LIMIT = ranks.WORLD_LIMIT

-- The field of an item that each setting of Open MPI and Hydra gives. Those that are false are theirs alone.
-- stylua: ignore
local SETTINGS = {
  slots = "slots", cpu = "slots", count = "slots", user = "user", username = "user", port = "port",
  max_slots = false, ["max-slots"] = false, ifhn = false, binding = false, boards = false,
  sockets = false, cores = false,
}

-- Stands in for the commas inside brackets while a line is split at its other commas.
local HIDDEN_COMMA = "\1"

---Ends the parsing. `host_list.parse` catches the error, and returns the message.
---@param format string
---@param ... any
local function reject(format, ...)
  error({ syntax_error = format:format(...) }, 0)
end

---Expands the text in one pair of brackets: "1,09-10" gives "1", "09" and "10".
---@param group string
---@param name string the whole host name, for messages
---@return string[]
local function expand_group(group, name)
  local numbers = {}
  for run in (group .. ","):gmatch "(.-)," do
    local from, to = run:match "^(%d+)%-(%d+)$"
    if not from then
      from, to = run:match "^%d+$", run
    end
    if not from or #from > 15 or #to > 15 or tonumber(to) < tonumber(from) then
      reject("%s has the malformed range %s", validate.describe(name), validate.describe(run))
    elseif #numbers + (to - from) >= LIMIT then
      reject("%s is over the limit of %d hosts", validate.describe(name), LIMIT)
    end
    for number = tonumber(from), tonumber(to) do
      numbers[#numbers + 1] = ("%0" .. #from .. "d"):format(number)
    end
  end
  return numbers
end

---Expands all the brackets of a name: "r[0-1]_b[0-1]" gives "r0_b0", "r0_b1", "r1_b0" and "r1_b1".
---Brackets around an IPv6 address, as in "user@[::1]", are only removed.
---@param name string
---@return string[]
local function expand(name)
  local user, address = name:match "^([%w_.@-]-)%[(%x*:[%x:.]*)%]$"
  if address and (user == "" or user:find "^[%w_][%w_.@-]*@$") then
    return { user .. address }
  elseif #name > 4096 or not name:gsub("%[[^][]*%]", "0"):find "^[%w_][%w_.@-]*$" then
    reject("%s is not a host name", validate.describe(name))
  end
  local names = { name:match "^[^[]*" }
  for group, after in name:gmatch "%[(.-)%]([^[]*)" do
    local numbers, longer = expand_group(group, name), {}
    if #names * #numbers > LIMIT or #names[1] > 255 then
      reject("%s is over the limit of %d hosts, or too long", validate.describe(name), LIMIT)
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
local function parse_slots(text)
  local slots = validate.to_whole(text, 1, LIMIT)
  if not slots then
    reject("the slots must be a whole number from 1, not %s", validate.describe(text))
  end
  return slots --[[@as integer]]
end

---@param name string
---@return string name with brackets around an IPv6 address
local function bracket_address(name)
  return name:find ":" and name:gsub("[^@]*$", "[%0]", 1) or name
end

---The opposite of `expand_group`.
---@param numbers string[] which are sorted
---@return string
local function fold_numbers(numbers)
  table.sort(numbers, function(a, b)
    return #a < #b or #a == #b and a < b
  end)
  local runs, first = {}, numbers[1]
  for i, number in ipairs(numbers) do
    if numbers[i + 1] ~= ("%0" .. #first .. "d"):format(number + 1) then
      runs[#runs + 1] = first == number and number or first .. "-" .. number
      first = numbers[i + 1]
    end
  end
  return table.concat(runs, ",")
end

---Adds the hosts of one item. A repeated name adds to that host's slots, so "a,a" equals "a:2".
---@param list distrun.Host[]|table<string, distrun.Host> the hosts in order, and also by name
---@param item table<string, string> its settings, as `text` a name that may end in ":slots", and as `rest`
---the words after that
---@param is_file? boolean
local function add_item(list, item, is_file)
  if item.text:find "^%x*:%x*:[%x:]*$" then
    reject("%s needs brackets, if it is an IPv6 address", validate.describe(item.text))
  elseif item.slots == "0" then -- That is how people take a host out.
    return
  end
  local name, count = item.text:match "^(%b[]):(.*)$"
  if not name and not item.text:find "%]$" then
    name, count = item.text:match "^(.*):([^:]*)$"
  end
  local slots = (count or item.slots) and parse_slots(count or item.slots)
  local port = item.port and validate.to_whole(item.port, 1, 65535)
  if item.port and not port then
    reject("%s is not a port", validate.describe(item.port))
  end
  local user = item.user and item.user .. "@" or ""
  for _, each in ipairs(expand(user .. (name or item.text))) do
    if list[each] then
      list[each].slots = (list[each].slots or 1) + (slots or 1)
    elseif #list == LIMIT then
      reject("it is over the limit of %d hosts", LIMIT)
    else
      list[each] = { name = each, slots = slots, port = port }
      list[#list + 1] = list[each]
    end
    if is_file then
      local host = bracket_address(each:sub(#user + 1))
      list[each].entries = list[each].entries or {}
      table.insert(list[each].entries, host .. (count and ":" .. count or "") .. item.rest)
    end
  end
end

---Grid Engine writes "HOST SLOTS QUEUE@HOST PROCESSORS".
---@param line string
---@return string line without the last two
local function drop_grid_engine_columns(line)
  local start, host, queue_host = line:match "^(%s*([%w_-]+)%S*%s+%d+)%s+%S+@([%w_-]+)%S*%s*%S*%s*$"
  return host and host == queue_host and start or line
end

---@param list table
---@param line string items separated by commas or spaces; a count or settings may follow each item
---@param is_file? boolean
local function add_line(list, line, is_file)
  if line:find "[%z\1-\8\14-\31]" then
    reject("%s has a control character", validate.describe(line))
  end
  local items = {}
  line = drop_grid_engine_columns(line):gsub("%[[^][]*%]", function(group)
    return (group:gsub(",", HIDDEN_COMMA))
  end)
  line = line:gsub("%f[%s]%s+=", "="):gsub("=%s+", "="):gsub("binding=%S+", function(binding)
    return (binding:gsub(",", HIDDEN_COMMA))
  end)
  for gap, word in line:gmatch "([,%s]*)([^,%s]+)" do
    local key, value = word:match "^([%a_-]+)=(.*)$"
    if items[1] and word:find "^%d+$" and not gap:find "," then
      key, value = "slots", word
    end
    if not key then
      items[#items + 1] = { rest = "", text = word:gsub(HIDDEN_COMMA, ",") }
    elseif not items[1] then
      reject("%s needs a host before it", validate.describe(word))
    elseif SETTINGS[key] == nil then
      reject("%s", validate.unknown("setting", key, { "slots", "max_slots", "user", "port" }))
    elseif SETTINGS[key] then
      items[#items][SETTINGS[key]] = value
    end
    if key then
      items[#items].rest = items[#items].rest .. " " .. word:gsub(HIDDEN_COMMA, ",")
    end
  end
  for _, item in ipairs(items) do
    add_item(list, item, is_file)
  end
end

---@param text string
---@param is_file? boolean an error message then names the line
---@return distrun.Host[]? list
---@return string? err
function host_list.parse(text, is_file)
  local list, line_number = {}, 0
  for line in (text:gsub("\r\n?", "\n") .. "\n"):gmatch "(.-)\n" do
    line_number = line_number + 1
    local ok, raised = pcall(add_line, list, line:match "^[^#]*", is_file)
    if not ok then
      local err = type(raised) == "table" and raised.syntax_error
      if not err then
        error(raised, 0)
      elseif is_file then
        return nil, ("line %d: "):format(line_number) .. err
      end
      return nil, err
    end
  end
  if #list == 0 then
    return nil, "it names no host"
  end
  return table.move(list, 1, #list, 1, {}) -- without the entries by name
end

---Reads a host file.
---@param path string
---@return distrun.Host[]? list
---@return string? err
function host_list.read(path)
  local text, read_err = file.read_text(path)
  if not text then
    return nil, read_err
  end
  local list, err = host_list.parse(text, true)
  if not list then
    return nil, path .. ": " .. err
  end
  return list
end

---A host as lines of a host file: those that it came from, if it came from one.
---@param host distrun.Host
---@return string
function host_list.format_entry(host)
  return host.entries and table.concat(host.entries, "\n")
    or bracket_address(host.name)
      .. (host.slots and " slots=" .. host.slots or "")
      .. (host.port and " port=" .. host.port or "")
end

---Joins names that differ in their last number, like "gpu7,node[01-03,09]".
---@param names string[]
---@return string
function host_list.fold(names)
  local groups, group_of_shape = {}, {}
  for _, name in ipairs(lists.union { names }) do
    local prefix, digits, suffix = name:match "^(.-)(%d+)(%D*)$"
    local shape = digits and #digits <= 15 and prefix .. "[]" .. suffix or name
    if not group_of_shape[shape] then
      groups[#groups + 1] = { name = name, prefix = prefix, suffix = suffix }
      group_of_shape[shape] = groups[#groups]
    end
    table.insert(group_of_shape[shape], digits or "")
  end
  for i, group in ipairs(groups) do
    groups[i] = #group == 1 and group.name
      or ("%s[%s]%s"):format(group.prefix, fold_numbers(group), group.suffix)
  end
  return table.concat(groups, ",")
end

return host_list
