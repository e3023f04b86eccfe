local dist = require "distrun"
local helper = require "support.helper"
local nodes = require "support.nodes"
local terminal = require "support.terminal"

-- Starts a job on a pseudo-terminal.
local function on_terminal(code)
  local env = { BINARY = helper.binary, CODE = code, SHELL = "/bin/sh" }
  return helper.start(
    { "-qec", 'exec "$BINARY" -n 2 -e "$CODE"', "/dev/null" },
    { program = "script", env = env }
  )
end

describe("output", function()
  it(
    "arrives in whole lines, in each rank's order, and so does a last one with no newline",
    function()
      local run = helper.run_code(
        8,
        [[
      io.stdout:setvbuf "no"
      for i = 1, 1000 do io.write("rank " .. dist.rank()) io.write(" line " .. i .. "\n") end
      io.write("rank " .. dist.rank() .. " line 1001")]]
      )
      local last = {}
      for line in run.stdout:gmatch "[^\n]+" do
        local rank, number = line:match "^rank (%d) line (%d+)$"
        assert.equal((last[rank] or 0) + 1, tonumber(number), line)
        last[rank] = tonumber(number)
      end
      assert.equal(8, helper.count(run.stdout, "line 1001"))
    end
  )

  it("is tagged on standard error, and on standard output when asked", function()
    local code = "if dist.rank() == 1 then print 'out' io.stderr:write 'err' end"
    local function both(...)
      local run = helper.run_code(2, code, ...)
      return run.stdout .. run.stderr
    end
    assert.equal("out\n[1] err\n", both())
    assert.equal("[1] out\n[1] err\n", both "--tag")
    assert.equal("out\nerr\n", both "--no-tag")
    assert.equal("", both("--show", "0"))
  end)

  it("of one rank passes unchanged", function()
    local run = helper.run_code(1, [[io.write "a\0\r\255" io.stderr:write "b"]])
    assert.same({ "a\0\r\255", "b" }, { run.stdout, run.stderr })
  end)

  it("keeps a very long line", function()
    assert.equal(
      ("x"):rep(3e6) .. "\n",
      helper.run_code(2, "if dist.rank() == 0 then print(('x'):rep(3e6)) end").stdout
    )
  end)

  it("waits for a slow reader and loses nothing", function()
    local run =
      helper.shell [[$0 -n 2 -e 'for i = 1, 1e4 do print(("x"):rep(999)) end' | (sleep 0.3; wc -c)]]
    assert.equal(2e7, tonumber(run.stdout))
  end)

  it("is not lost when a rank is killed", function()
    local code = "print 'last words' require('luv').kill(require('luv').os_getpid(), 'sigkill')"
    assert.equal("last words\n", helper.run_code(2, code, "--show", "0").stdout)
  end)

  it("ends the job when its reader has gone", function()
    for _, ranks in ipairs { "", "-n 1", "-n 2" } do
      local run = helper.shell(
        "set -o pipefail; $0 " .. ranks .. " -e 'while true do print(1) end' | head -1"
      )
      helper.expect(run, 141, "cannot write standard output: Broken pipe")
    end
  end)

  it("fails the job when it cannot be written", function()
    for _, ranks in ipairs { "", "-n 2" } do
      helper.expect(
        helper.shell("$0 " .. ranks .. " -e 'print(1)' >/dev/full"),
        1,
        "cannot write standard output"
      )
    end
  end)

  it("goes to --log-dir too, also for ranks that are not shown", function()
    helper.in_folder(function(folder)
      local run =
        helper.run_code(2, "print(dist.rank())", "--show", "0", "--log-dir", folder .. "/new/logs")
      assert.equal("0\n", run.stdout)
      assert.equal("1\n", helper.read(folder .. "/new/logs/main/attempt-0/rank-1.log"))
    end)
    helper.expect(
      helper.run_code(2, "", "--log-dir", "/dev/null/logs"),
      1,
      "cannot make the log folder"
    )
  end)

  it("shows tags, prompts and progress bars on a terminal", function()
    local job =
      on_terminal [[if dist.rank() == 1 then print "line" io.write "10%\r20%\rname? " end dist.sleep(100)]]
    job:expect "%[1%] line\r\n%[1%] 10%%\r%[1%] 20%%\r%[1%] name%? "
    job:signal("sigkill"):finish(5)
  end)

  it("shows a progress bar on a pipe while it runs", function()
    local code =
      "io.stdout:setvbuf 'no' if dist.rank() == 1 then io.write '\\r10%' io.stderr:write 'wait' end dist.sleep(100)"
    for _, place in ipairs { { "-n2" }, nodes.on "a,b" } do
      local job = helper.start(helper.join(place, { "-e", code }))
      job:expect("\r10%%"):expect("%[1%] wait", 1, "stderr"):signal("sigterm"):finish()
    end
  end)

  it("gets the time on each line, once, with --timestamps", function()
    local TIME = "%d%d%d%d%-%d%d%-%d%d %d%d:%d%d:%d%d%.%d%d%d "
    local code = "dist.spawn(function() print 'a' end, { nprocs = 2 })"
    assert.matches(
      "^" .. (TIME .. "a\n"):rep(2) .. "$",
      helper.run_code(nil, code, "--timestamps").stdout
    )
    helper.in_folder(function(folder)
      local run = helper.run_code(2, "print 'a'", "--timestamps", "--tag", "--log-dir", folder)
      assert.matches("^" .. (TIME .. "%[%d%] a\n"):rep(2) .. "$", run.stdout)
      assert.matches("^" .. TIME .. "a\n$", helper.read(folder .. "/main/attempt-0/rank-1.log"))
    end)
  end)

  it("of earlier runs moves to a folder for each, and nothing else moves", function()
    helper.in_folder(function(folder)
      dist.run { "mkdir", "-p", folder .. "/main/attempt-3", folder .. "/mine/notes" }
      helper.write(folder .. "/main/attempt-3/rank-0.log", "0\n")
      for run, place in ipairs { { "-n2" }, nodes.on "a,b", {} } do
        helper.expect(
          helper.run(helper.join(place, { "--log-dir", folder, "-e", "print(...)", run })),
          0
        )
      end
      local listed = helper.shell(
        "grep -r . [em]*/ | sed 's|/2[^/]*/|/T/|'; ls mine; ls earlier | wc -l",
        { cwd = folder }
      )
      assert.same({
        "3",
        "earlier/T/main/attempt-0/rank-0.log:1",
        "earlier/T/main/attempt-0/rank-0.log:2",
        "earlier/T/main/attempt-0/rank-1.log:1",
        "earlier/T/main/attempt-0/rank-1.log:2",
        "earlier/T/main/attempt-3/rank-0.log:0",
        "main/attempt-0/rank-0.log:3",
        "notes",
      }, helper.sorted_lines(listed.stdout))
    end)
  end)

  it("of earlier runs moves too if a role has the name of that folder", function()
    helper.in_folder(function(folder)
      local code =
        [[dist.launch { log_dir = ".", { name = "earlier", command = { "echo", ... } } }]]
      for run = 1, 3 do
        helper.expect(helper.run({ "-e", code, run }, { cwd = folder }), 0)
      end
      local listed = helper.shell("grep -r . earlier | sed 's|/2[^/]*/|/T/|'", { cwd = folder })
      assert.same({
        "earlier/T/earlier/attempt-0/rank-0.log:1",
        "earlier/T/earlier/attempt-0/rank-0.log:2",
        "earlier/attempt-0/rank-0.log:3",
      }, helper.sorted_lines(listed.stdout))
    end)
  end)

  for name, place in pairs { here = { "-n2" }, ["on other hosts"] = nodes.on "a,b" } do
    it("of programs " .. name .. " goes to a terminal that leaves room for the tag", function()
      local code = [[
import os, signal, time
def tell(*_): os.write(1, b"%d %d\n" % (*os.get_terminal_size(2),))
if os.environ["RANK"] == "1":
    signal.signal(signal.SIGWINCH, tell)
    tell()
    print("not flushed")
time.sleep(100)]]
      terminal(helper.join(place, { "exec", "python3", "-c", code }), function(screen)
        screen:shows "[1] 66 40\n[1] not flushed"
        screen:tmux("resize-window", "-x50", "-y30")
        screen:shows("[1] 46 30"):press("C-c"):ends_with(130)
      end)
    end)

    it("lets the debuggers of ranks " .. name .. " take turns at the terminal", function()
      local code = "import os\nrank = int(os.environ['RANK'])\nbreakpoint()\nprint('done', rank)"
      terminal(
        helper.join(place, { "--stall-timeout=5", "exec", "python3", "-c", code }),
        function(screen)
          local first = screen:shows("(Pdb)"):screen():match "%[(%d)%] %(Pdb%)$"
          screen:enter("p 100 + rank"):shows("10" .. first, true):shows("(Pdb)"):enter "c"
          screen:shows(("[%d] (Pdb)"):format(1 - first))
          screen
            :enter("p 200 + rank")
            :shows("20" .. 1 - first, true)
            :shows("(Pdb)")
            :enter("c")
            :ends_with(0)
        end
      )
    end)
  end
end)

describe("standard input", function()
  for _, case in ipairs {
    { "1", { "0 0", "1 300000" } },
    { "all", { "0 300000", "1 300000" } },
    { "none", { "0 0", "1 0" } },
  } do
    it("goes to --stdin " .. case[1] .. ", on any host", function()
      for _, place in ipairs { { "-n2" }, nodes.on "a,b" } do
        local arguments =
          helper.join(place, { "--stdin", case[1], "exec", "sh", "-c", "echo $RANK $(wc -c)" })
        assert.same(
          case[2],
          helper.sorted_lines(helper.run(arguments, { input = ("x"):rep(3e5) }).stdout)
        )
      end
    end)
  end

  it("cannot go to a rank that the job lacks", function()
    helper.expect(helper.run_code(2, "", "--stdin=2"), 2, "cannot give standard input to rank 2")
  end)

  it("is rank 0's alone", function()
    local run = helper.run(
      { "-n", "3", "-e", "print(dist.rank(), io.read '*a')" },
      { input = "data" }
    )
    assert.same({ "0\tdata", "1\t", "2\t" }, helper.sorted_lines(run.stdout))
  end)

  it("is not read unasked", function()
    assert.equal(
      "kept",
      helper.shell("$0 -n 2 -e 'dist.barrier()'; cat", { input = "kept" }).stdout
    )
  end)
end)
