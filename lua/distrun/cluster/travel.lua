-- The modules beside a script, which go with it to hosts that may not have its folder.
local runtime = require "distrun.runtime"
local script = require "distrun.launch.script"

---Those that this process has loaded, and those that `require` names in the script or in them.
---@param source? distrun.Script
---@param folder? string
---@return table<string, {name: string, text: string}> by module
return function(source, folder)
  local modules, tried = {}, {}
  local scan
  local function add(module)
    local path = folder and not tried[module] and script.find_module(folder, module)
    tried[module] = true
    local read = path and script.read(path, {})
    if read then
      modules[module] = { name = read.name, text = read.text }
      scan(read.text)
    end
  end
  function scan(text)
    for module in text:gmatch "require[%s(,]*[\"']([%w_./-]+)[\"']" do
      add(module)
    end
  end
  scan(source and source.text or runtime.script_text or "")
  for module in next, package.loaded do
    add(tostring(module))
  end
  return modules
end
