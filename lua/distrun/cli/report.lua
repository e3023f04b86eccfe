-- distrun report: writes one HTML page from the JSON files of checks, benchmarks and jobs.
local file = require "distrun.util.file"
local native = require "distrun.native"
local page = require "distrun.page"
local subcommand = require "distrun.cli.command_options"

local OPTIONS = {
  { "-o --output", "PAGE", subcommand.path, "The file to write. A PAGE of - is standard output." },
  { "--title", "TEXT", subcommand.text, "The page's heading (Cluster report)." },
}

local HELP = [[
Usage: distrun report FILE.json... -o PAGE.html

Joins the --json of check and bench, and the --report of jobs, into one page that needs no network.
Runs of one benchmark are drawn over each other.
]]

---@type distrun.CommandFunction
return function(line)
  local values, err = subcommand.parse(line, OPTIONS, HELP)
  if not values then
    return not err and 0 or nil, err
  elseif not values.arguments[1] or not values.output then
    return nil, "report needs JSON files, and -o with the page to write"
  end
  for _, path in ipairs(values.arguments) do
    if (native.real_path(path) or path) == native.real_path(values.output) then
      return nil,
        ("%s is one of the files to read, so the page must have another name"):format(path)
    end
  end
  local document
  document, err = page.render(values.arguments, values.title or "Cluster report")
  err = err or file.write(values.output, assert(document))
  return not err and 0 or nil, err
end
