-- What users get outside the checkout, and the README's own commands.
local dist = require "distrun"
local helper = require "support.helper"

local function shell(command, folder, env)
  return helper.expect(helper.shell(command, { cwd = folder, env = env }), 0).stdout
end

describe("an installation #unsanitized", function()
  local prefix

  setup(function()
    prefix = shell("mktemp -d"):match "%S+" .. "/my tools"
    assert.equal(0, dist.run({ "cmake", "--install", helper.build, "--prefix", prefix }).code)
  end)

  teardown(function()
    dist.run { "rm", "-r", prefix:match "(.*)/" }
  end)

  it("runs a job, a spec, a benchmark, a check and the REPL", function()
    local output = shell(
      [[set -e; PATH=$PWD/bin:$PATH; cd share/doc/distrun/examples
      distrun -n 2 --backend gloo hello.lua
      distrun test
      distrun bench -b 8 -e 8
      distrun check
      echo 'dist.all_reduce(21)' | distrun repl -n 2]],
      prefix
    )
    assert.matches("sum is 3.*6 successes.*all_reduce.*no findings.*%[0%-1%] 42\n$", output)
  end)

  it("has a man page with every option", function()
    local page = helper.read(prefix .. "/share/man/man1/distrun.1"):gsub("\\%-", "-")
    for flag in shell("$0 --help; $0 bench --help; $0 check --help"):gmatch "%-%-[%l-]+" do
      assert.matches("\n\\fB[^\n]*" .. flag:gsub("%-", "%%-") .. "[ ,\\]", page)
    end
    assert.matches("\\fB-n, --nproc N\\fR\nRanks in all", page, 1, true)
    assert.matches("\\fB124\\fR\n--time-limit", page, 1, true)
  end)

  it("has the definitions for editors", function()
    assert.matches(
      "@class distrun.Tensor",
      helper.read(prefix .. "/share/distrun/types/meta/tensor.lua")
    )
    assert.matches(
      "@class distrun:",
      helper.read(prefix .. "/share/distrun/types/distrun/init.lua")
    )
  end)

  for typed, completed in pairs {
    ["che"] = "check",
    ["--time"] = "--time-limit --timeout --timestamps",
    ["--backend g"] = "gloo",
    ["--device = n"] = "npu",
    ["-n 4 check --heal"] = "--healthy",
    ["bench all_r"] = "all_reduce",
    ["bench --stepf"] = "--stepfactor",
    ["--report c"] = "",
    ["job.lua --ti"] = "",
  } do
    it("completes " .. typed, function()
      local command = [[source share/bash-completion/completions/distrun
        COMP_WORDS=(distrun $TYPED) && COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
        _distrun bin/distrun; echo -n "${COMPREPLY[*]}"]]
      assert.equal(completed, shell(command, prefix, { TYPED = typed, LC_ALL = "C" }))
    end)
  end
end)

describe("the manual", function()
  it("lists every example and every variable that names a library", function()
    for path in shell("cd examples && ls *.lua */*.lua"):gmatch "%S+" do
      assert.matches("(" .. path .. ")", helper.read "examples/README.md", 1, true)
    end
    for name in shell("grep -rhoE 'DISTRUN_[A-Z]+_LIBRARY' src"):gmatch "%S+" do
      assert.matches(name, helper.read "docs/reference/variables.md", 1, true)
    end
  end)

  -- An example that can run anywhere has its command in its first line.
  for page in shell("ls docs/reference/*.md"):gmatch "%S+" do
    it("has an example in " .. page .. ", and those with a command work", function()
      local text = helper.read(page)
      assert.matches("\n```", text)
      for script, flags in text:gmatch "```lua\n(%-%- distrun ([^\n]-) ?example%.lua\n.-)```" do
        helper.in_folder(function(folder)
          local path = helper.write(folder .. "/example.lua", script)
          helper.expect(helper.run(helper.join(helper.words(flags), { path }), { cwd = folder }), 0)
        end)
      end
    end)
  end

  it("has no broken link", function()
    for page in shell("ls *.md docs/*/*.md examples/*.md"):gmatch "%S+" do
      for target, anchor in helper.read(page):gmatch "%]%(([%w./_-]*)#?([%w_-]*)%)" do
        local path = target == "" and page or (page:match ".*/" or "") .. target
        assert(require("luv").fs_stat(path), page .. " links to " .. target)
        local found = anchor == ""
        for heading in (not found and "\n" .. helper.read(path) or ""):gmatch "\n#+ ([^\n]*)" do
          found = found or heading:lower():gsub("[^%w _-]", ""):gsub(" ", "-") == anchor
        end
        assert(found, page .. " links to " .. target .. "#" .. anchor)
      end
    end
  end)
end)
