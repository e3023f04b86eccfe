-- The modules beside a script, which go with it to hosts that may not have its folder.
local script = require "distrun.rank.script"

---Those that this process has loaded, and those that `require` names in the scripts or in them.
---@param sources {text: string, folder: string?}[]
---@return table<string, {name: string, text: string}> by module
return function(sources)
  local modules, tried, folder = {}, {}, nil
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
  for _, source in ipairs(sources) do
    tried, folder = {}, source.folder or script.current.folder
    scan(source.text)
    for module in next, package.loaded do
      add(tostring(module))
    end
  end
  return modules
end
