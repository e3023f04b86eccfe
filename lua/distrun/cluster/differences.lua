-- The one warning about hosts whose ranks get another folder or another Python than the caller has.
local file = require "distrun.util.file"
local uv = require "luv"

local differences = {}

-- A restart or a further spawn does not repeat a warning.
local is_given = {} ---@type table<string, true>

---@param inventory distrun.Inventory
---@param roles distrun.Role[] of that node
---@param own_paths table<string, string|false> where programs are here, as far as that is known yet
---@return string[]
local function list_differences(inventory, roles, own_paths)
  local found, folder = {}, uv.cwd()
  local is_same_folder = inventory.folder == folder or inventory.has_callers_folder
  if folder and not is_same_folder then
    found[1] = ("%s is missing, so ranks start in %s"):format(folder, inventory.folder)
  end
  for _, role in ipairs(roles) do
    local command, path = role.command, inventory.programs[role.name]
    if path and command and command:find "^python[%d.]*$" then
      if own_paths[command] == nil then
        own_paths[command] = file.find_program(command) or false
      end
      if own_paths[command] and own_paths[command] ~= path then
        found[#found + 1] = ("%s is missing, so ranks run %s"):format(own_paths[command], path)
      end
    end
  end
  return found
end

---@param cluster distrun.Cluster
---@param targets distrun.DiscoveryTargets
---@param inventories table<string, distrun.Inventory>
function differences.warn(cluster, targets, inventories)
  local texts, names_of_text, own_paths = {}, {}, {}
  for _, name in ipairs(targets.names) do
    local text =
      table.concat(list_differences(inventories[name], targets.roles[name], own_paths), ", and ")
    if text ~= "" and not names_of_text[text] then
      texts[#texts + 1], names_of_text[text] = text, { name }
    elseif text ~= "" then
      table.insert(names_of_text[text], name)
    end
  end
  for i, text in ipairs(texts) do
    texts[i] = ("on %s, %s"):format(cluster:describe(names_of_text[text]), text)
  end
  local warning = table.concat(texts, "; ")
  if warning ~= "" and not is_given[warning] then
    is_given[warning] = true
    io.stderr:write("distrun: warning: ", warning, "\n")
  end
end

return differences
