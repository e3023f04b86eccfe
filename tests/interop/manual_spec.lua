-- Runs every code block of the README and the tutorial. A block of Lua or Python is saved under the name
-- in its first line, and a console's commands must print what it shows.
local helper = require "support.helper"
local hosts = require "support.hosts"

-- PyTorch warns that the simulated hosts have no name service.
local function normalise(text)
  return helper.sorted_lines(
    (text:gsub("on %S+, pid %d+", ""):gsub("[^\n]*%[c10d%] The hostname[^\n]*\n", ""))
  )
end

for _, page in ipairs { "README.md", "docs/guides/tutorial.md" } do
  it(page .. " has only blocks that work as shown", function()
    helper.in_folder(function(folder)
      hosts.must {
        "ln",
        "-s",
        helper.root .. "/scripts",
        helper.root .. "/examples",
        helper.build,
        folder,
      }
      local path = page == "README.md" and helper.build or folder .. "/venv/bin"
      local env = {
        PATH = path .. ":" .. os.getenv "PATH",
        DISTRUN_BUILD_DIR = helper.build,
        PYTHON_EXEC = hosts.python,
      }
      local options, blocks = { cwd = folder, env = env, patience = 5 }, 0
      for kind, text in helper.read(page):gmatch "```(%a*)\n(.-)```" do
        if kind == "lua" or kind == "python" then
          helper.write(folder .. "/" .. text:match "^%S+ ([%w_.]+)", text)
        elseif kind == "sh" then -- CI has just run these two itself.
          assert.matches("\nscripts/test\n", helper.read ".ci/run")
          assert.matches('"$root/scripts/package"', helper.read "scripts/test", 1, true)
          local rest = ("set -e\n" .. text)
            :gsub("\nscripts/test\n", "\n")
            :gsub("\nscripts/package\n", "\n")
          helper.expect(helper.shell(rest, options), 0)
        else
          assert.equal("console", kind)
          for command, shown in (text .. "$"):gmatch " ([^\n]*)\n([^$]*)%$" do
            assert.same(
              normalise(shown),
              normalise(helper.shell("exec 2>&1; " .. command, options).stdout)
            )
          end
        end
        blocks = blocks + 1
      end
      assert.equal(helper.count(helper.read(page), "```") / 2, blocks)
    end)
  end)
end
