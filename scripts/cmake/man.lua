-- Writes the man page from the program's own help, so that the two cannot differ.
-- Usage: man.lua OUTPUT
local dist = require "distrun"

local lines = {}

local function escape(text)
  return (text:gsub("\\", "\\e"):gsub("%-", "\\-"):gsub("^[.']", "\\&%0"))
end

local function add(macro, text)
  lines[#lines + 1] = macro
  lines[#lines + 1] = text and escape(text)
end

local function add_item(term, text)
  add(".TP\n\\fB" .. escape(term) .. "\\fR", text)
end

local function help_of(...)
  local run = dist.run { require("luv").exepath(), ... }
  assert(run.code == 0, run.stderr)
  return run.stdout
end

-- An option's line starts with its flags, and its text may go on in lines that are further in.
local function add_options(help)
  for term, text in help:gsub("\n" .. (" "):rep(10) .. " *", "  "):gmatch "\n +(%-.-)  +([^\n]*)" do
    add_item(term, (text:gsub("  +", " ")))
  end
end

local help = help_of "--help"
add(('.TH DISTRUN 1 "" "distrun %s"'):format(dist.version))
add(".SH NAME", "distrun - run a Lua script or a program as a job of ranks")
add ".SH SYNOPSIS\n.nf"
for usage in help:match("^.-\n\n"):gmatch "distrun[^\n]*" do
  lines[#lines + 1] = escape(usage)
end
add(".fi\n.SH DESCRIPTION", help:match "\n\n([^\n]*)")
for name, text in help:gmatch "\n  (%l+)  +([^\n]*)" do
  add_item(name, text)
end
add(".SH OPTIONS", help:match "([^\n]*)\n$")
add_options(help)
for _, command in ipairs { "bench", "check" } do
  local own = help_of(command, "--help")
  add(".SH " .. command:upper(), (own:match("\n\n(.-)\n\n"):gsub("\n *", " ")))
  add_options(own)
end
add ".SH EXIT STATUS"
for status, meaning in
  require("distrun.manual")["command-line.md"]
    :match("## Exit status.-%-|\n(.*)")
    :gmatch "| (.-) | (.-) |\n"
do
  add_item(status, (meaning:gsub("%[(.-)%]%b()", "%1"):gsub("`", "")))
end
add(".SH SEE ALSO", "The manual is share/doc/distrun/README.md, below where distrun is installed.")

local file = assert(io.open(arg[1], "w"))
assert(file:write(table.concat(lines, "\n"), "\n"))
assert(file:close())
