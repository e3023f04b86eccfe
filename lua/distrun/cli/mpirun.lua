-- Command lines under the names mpirun and mpiexec. The flags of Open MPI and of MPICH's Hydra are
-- translated into ours, and any other flag is left for our own parser.
local native = require "distrun.native"
local uv = require "luv"

local mpirun = {}

---Our words for a flag. "%1" and "%2" stand for the words after it, and the highest says how many it takes.
---@type table<string, string[]>
local TRANSLATIONS = {}

-- stylua: ignore
for names, words in next, {
  ["n np c"] = { "--nproc=%1" },
  ["N npernode ppn perhost"] = { "--nproc-per-node=%1" },
  ["pernode"] = { "--nproc-per-node=1" },
  ["npersocket"] = { "--map-by=ppr:%1:socket" },
  ["H host hosts"] = { "--hosts=%1" },
  ["f hostfile machinefile"] = { "--hostfile=%1" },
  ["x"] = { "--env=%1" },
  ["env genv"] = { "--env=%1=%2" },
  ["mca gmca omca"] = { "--env=OMPI_MCA_%1=%2" },
  ["map-by"] = { "--map-by=%1" },
  ["bynode"] = { "--map-by=node" },
  ["bind-to"] = { "--bind=%1" },
  ["oversubscribe"] = { "--oversubscribe" },
  ["report-bindings display-map"] = { "--report-bindings" },
  ["l prepend-rank tag-output"] = { "--tag" },
  ["timestamp-output"] = { "--timestamps" },
  ["output-filename"] = { "--log-dir=%1" },
  ["timeout"] = { "--time-limit=%1" },
  ["stdin"] = { "--stdin=%1" },
  ["iface"] = { "--iface=%1" },
  ["launcher-exec"] = { "--ssh=%1" },
  ["enable-recovery disable-auto-cleanup"] = { "--keep-going" },
  ["V version"] = { "--version" },
  ["allow-run-as-root q quiet use-hwthread-cpus nooversubscribe envall genvall"] = {},
} do
  for name in names:gmatch "%S+" do
    TRANSLATIONS[name] = words
  end
end

---@param arguments string[]
---@param at integer the flag's index
---@param count integer
---@return string[]? values
---@return integer last the index of the last word that the flag has taken
local function take_values(arguments, at, count)
  local values = { arguments[at]:match "=(.*)" }
  while #values < count do
    if #values == 1 and values[1]:find "=" then -- Hydra also takes NAME=VALUE as one word.
      return { values[1]:match "^(.-)=(.*)$" }, at
    end
    at = at + 1
    if not arguments[at] then
      return nil, at
    end
    values[#values + 1] = arguments[at]
  end
  return values, at
end

---Appends our words for one flag of mpirun.
---@param arguments string[]
---@param at integer the flag's index
---@param words string[]
---@param line distrun.CommandLine
---@return integer? last the index of its last word; nil if the flag is not mpirun's, or on an error
---@return string? err
function mpirun.translate(arguments, at, words, line)
  local name = arguments[at]:match "^%-%-?([^=]*)"
  local translation = TRANSLATIONS[name]
  local is_special = name == "wdir" or name == "wd" or name == "genvlist" or name == "envlist"
  if not translation and not is_special then
    return nil
  end
  local count = is_special and 1 or tonumber((translation[1] or ""):match ".*%%(%d)" or 0)
  local values, last = take_values(arguments, at, count --[[@as integer]])
  if not values then
    return nil,
      ("option '%s' needs %s"):format(arguments[at], count == 1 and "a value" or "two values")
  elseif name:find "^wd" then
    line.folder = values[1]
    return last
  elseif name:find "^genv" or name:find "mca$" then
    words = line.for_all_apps or words
  end
  for variable in (is_special and values[1] or ""):gmatch "[^,]+" do
    words[#words + 1] = "--env=" .. variable
  end
  for _, word in ipairs(translation or {}) do
    words[#words + 1] = word:gsub("%%(%d)", function(index)
      return values[tonumber(index)]
    end)
  end
  return last
end

---@param arguments string[]
---@return string[][] apps the words between the colons
function mpirun.split_apps(arguments)
  local apps = { {} }
  for _, word in ipairs(arguments) do
    if word == ":" then
      apps[#apps + 1] = {}
    else
      table.insert(apps[#apps], word)
    end
  end
  return apps
end

---Ranks start in our own folder, on all hosts.
---@param apps distrun.CommandLine[]
---@return string? err
local function enter_folder(apps)
  local folder = apps[1].folder
  for _, app in ipairs(apps) do
    if app.folder and app.folder ~= folder then
      return "-wdir holds for all programs, so give it only once, before the first"
    end
  end
  local _, err = uv.chdir(folder or ".")
  if folder and not err then
    native.set_variable("PWD", uv.cwd() or folder)
  end
  return folder and err and ("-wdir %s: %s"):format(folder, err)
end

---Joins the command lines of the apps, and gives them mpirun's defaults. The ranks of several apps are
---roles of one world. The first app's options hold for all, but for its number of ranks and its hosts.
---@param apps distrun.CommandLine[]
---@return distrun.CommandLine? line
---@return string? err
function mpirun.join_apps(apps)
  local line, options = apps[1], apps[1].options
  local err = enter_folder(apps)
  if err then
    return nil, err
  end
  line.roles = #apps > 1 and {} or nil
  for index = 1, line.roles and #apps or 0 do
    local app = apps[index]
    local own = { nproc = app.options.nproc or not app.options.nproc_per_node and 1 or nil }
    for name, value in next, app.options do
      if name == "nproc_per_node" or name == "hosts" or name == "env" then
        own[name] = value
      elseif name ~= "nproc" and options[name] == nil then
        options[name] = value
      end
    end
    if not app.rest[1] then
      return nil, "each side of a ':' needs a program"
    end
    line.roles[index] = { name = "app" .. index - 1, options = own, arguments = app.rest }
  end
  if line.roles then
    options.nproc, options.nproc_per_node = nil, nil
  elseif not (options.nproc or options.nproc_per_node or (options.map_by or {}).count) then
    local has_slots = options.hosts and options.hosts[1].slots
    options.nproc = not has_slots and (options.hosts and #options.hosts or "auto") or nil
  end
  -- An MPI program chooses its own GPU, and often shares it.
  options.is_named_mpirun, options.device = true, options.device or "cpu"
  options.tag, options.stdin = options.tag or false, options.stdin or 0
  return line
end

return mpirun
