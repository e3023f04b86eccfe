-- In busted's formats for programs, a line of a rank would break the report. So there the ranks' output is
-- collected, and attached to the test that is running.
local OutputLines = require "distrun.job.output_lines"
local markup = require "distrun.util.markup"

local attachments = {}

local BYTES_LIMIT = 2 ^ 20
-- It stands for the specs themselves, which also print.
local OWN_PROCESS = { rank = -1, role = { name = "" } } ---@type any

local plain_print = print
local is_collecting = false
local lines, bytes = {}, 0 ---@type string[], integer

---@param line string
local function add_line(line)
  if bytes <= BYTES_LIMIT then
    bytes = bytes + #line + 1
    table.insert(lines, bytes <= BYTES_LIMIT and markup.clean(line) or "(the rest is left out)")
  end
end

local splitter = OutputLines.new(function(event)
  add_line(event.rank < 0 and event.line or ("[%d] %s"):format(event.rank, event.line))
end)

---It is a function of this module, so that a closure which names `print` finds the plain one on its ranks.
---@param ... any
function attachments.print(...)
  if not is_collecting then
    return plain_print(...)
  end
  local texts = {}
  for i = 1, select("#", ...) do
    texts[i] = tostring((select(i, ...)))
  end
  splitter:add(OWN_PROCESS, { kind = "rank_output", bytes = table.concat(texts, "\t") .. "\n" })
end

---Keeps a job's standard output off ours, if it is to be collected.
---@param plan distrun.Plan
function attachments.prepare(plan)
  plan.layout.reports_output, plan.layout.hides_stdout = is_collecting, is_collecting
end

---@param plan distrun.Plan
---@param event distrun.Event
function attachments.watch(plan, event)
  if event.kind == "rank_output" and is_collecting then
    splitter:add(plan.ranks[event.rank + 1], event)
  end
end

---@param on fun(channel: string[], action: function)
local function collect(on)
  is_collecting = true
  local write = io.write
  rawset(io, "write", function(...)
    if io.output() ~= io.stdout then
      return write(...)
    end
    splitter:add(OWN_PROCESS, { kind = "rank_output", bytes = table.concat { ... } })
    return io.stdout
  end)
  rawset(_G, "print", attachments.print)
  local function attach(element)
    splitter:finish()
    element.output = lines[1] and table.concat(lines, "\n") .. "\n" or nil
  end
  local function clean_name(element)
    element.name = element.name and markup.clean(tostring(element.name)):gsub("%c", " ")
  end
  on({ "describe", "start" }, clean_name)
  on({ "test", "start" }, clean_name)
  on({ "failure", "it" }, attach)
  on({ "error", "it" }, attach)
  on({ "pending" }, attach)
  on({ "test", "end" }, function(element)
    attach(element)
    lines, bytes = {}, 0
  end)
end

---The JSON handler needs nothing more, since it writes all of a test's fields.
---@type table<string, fun(): fun(output: string)>
local WRITERS = {
  json = function()
    return function() end
  end,
  TAP = function()
    return function(output)
      io.stdout:write((output:gsub("[^\n]*\n", "# %0")))
    end
  end,
  -- busted's handler keeps its nodes to itself, and lets through bytes that XML forbids.
  junit = function()
    local xml, test_case = require "pl.xml", nil
    local new, format = xml.new, xml.tostring
    function xml.new(tag, ...)
      local node = new(tag, ...)
      test_case = tag == "testcase" and node or test_case
      return node
    end
    function xml.tostring(...)
      return markup.clean(format(...))
    end
    return function(output)
      assert(test_case):add_direct_child(new("system-out"):text(output))
    end
  end,
}

---It must be called before busted loads its output handler.
---@param on fun(channel: string[], action: function) subscribes ahead of that handler
function attachments.install(on)
  local name = "busted.modules.output_handler_loader"
  local load_handler = require(name)()
  package.loaded[name] = function()
    return function(busted, format, options)
      local write = WRITERS[format] and WRITERS[format]()
      load_handler(busted, format, options)
      if write then
        collect(on)
      end
      busted.subscribe({ "test", "end" }, function(element)
        if write and element.output then
          write(element.output)
        end
        return nil, true
      end)
    end
  end
end

return attachments
