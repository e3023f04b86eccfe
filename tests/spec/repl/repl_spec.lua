-- distrun repl and dist.breakpoint.
local dist = require "distrun"
local doubles = require "support.doubles"
local helper = require "support.helper"
local on_terminal = require "support.terminal"

local PROMPT = "distrun[0-2]>"

local function piped(input, env)
  return helper.run({ "repl", "-n", "3" }, { input = input, env = env })
end

for backend, env in pairs { shm = {}, nccl = doubles.env(3) } do
  describe("the REPL on " .. backend, function()
    for entry, errors in pairs {
      ["assert(dist.rank() ~= 1, 'boom') dist.all_reduce(t)"] = "^%[0,2%] error: all_reduce[^\n]* needs rank 1,[^\n]*\n%[1%] error: %(entry%):1: boom\n$",
      ["dist.all_reduce(dist.ones(dist.rank() + 1))"] = "^%[0%-2%] error: ranks disagree on call 2",
      ["dist.recv(t, (dist.rank() + 1) % 3)"] = "^%[0%-2%] error: deadlock: ranks 0%-2 wait for each other\n$",
      [":on 0 g:all_reduce(t)"] = "^%[0%] error: all_reduce[^\n]* needs ranks 1%-2, which did not make this call\n$",
      ["if dist.rank() < 2 then dist.sleep(dist.rank()) dist.new_group { dist.rank(), 2 }:barrier() end"] = "^%[0%-1%] error: barrier%(%) needs rank 2",
      [":on 1 pcall(dist.reset, { timeout = 0.01 }) dist.new_group { 0, 1, 2 }:barrier()"] = "^%[1%] error: ",
    } do
      it("recovers from " .. entry, function()
        local job = piped(
          ("local t, g = dist.all_reduce(dist.ones(1)), dist.new_group { 0, 1, 2 }\n%s\n"):format(
            entry
          )
            .. "dist.all_reduce(t):item(), g:all_reduce(t):item(), dist.new_group { 0, 1, 2 }:all_reduce(1), dist.backend()\n",
          env
        )
        assert.matches(errors, doubles.stderr_of(helper.expect(job, 1)))
        assert.equal(('[0-2] 9, 27, 3, "%s"\n'):format(backend), job.stdout)
      end)
    end

    it("recovers from Ctrl-C in a loop, a sleep, a program and a collective", function()
      on_terminal({ "repl", "-n", "3" }, function(terminal)
        terminal:shows(PROMPT):enter "t = dist.ones(1)"
        for i, code in ipairs {
          "while true do end",
          "dist.sleep(100)",
          "dist.run { 'sleep', 100 } dist.sleep(100)",
          "while true do pcall(dist.sleep, 1) end",
        } do
          terminal:enter(
            ("if dist.rank() == 0 then print('up' .. %d) %s end dist.all_reduce(t)"):format(i, code)
          )
          terminal
            :shows("[0] up" .. i)
            :press("C-c")
            :shows("interrupted[^\n]*\ndistrun%[0%-2%]>$", true)
          terminal:enter("dist.all_reduce(t:fill(1)):item()"):shows("[0-2] 3\n" .. PROMPT)
        end
        terminal:press("C-d"):ends_with(0)
      end, { env = env })
    end)
  end)
end

describe("the REPL, piped,", function()
  it("folds answers, keeps locals, and takes entries of several lines", function()
    local job = piped [[
      local half = dist.rank() % 2 local function twice(x) return 2 * x end -- a comment
      twice(half +
        1)
      local text = [=[a
b]=]
      local nothing
      for i = 1, 2 do
        half = half + i
      end
      half, text, nothing
      :on 1 print "mine"
      :ranks 0,2
      dist.rank()
      :on all 1
      :ranks all
      :time 2^40]]
    assert.equal(
      '[0,2] 2\n[1] 4\n[0,2] 3, "a\\nb", nil\n[1] 4, "a\\nb", nil\nmine\n[0] 0\n[2] 2\n[0-2] 1\n[0-2] 1099511627776\n',
      helper.expect(job, 0).stdout:match "^(.*)time: %d"
    )
  end)

  it("shows values readably, and shortens large ones", function()
    local lines = piped([[
      loop = { 1, print, name = { 1.5, false, "longer" }, ["a b"] = dist.world() } loop.self = loop
      loop
      dist.zeros({ 2, 100 }, { dtype = "bf16" })
      dist.arange(1e5):tolist()
      ("\255"):rep(1e6)
      select(2, pcall(dist.store.get, dist.store, "x", { timeout = 0.01 }))]]).stdout
    assert.matches(
      "[0-2] {\n        1, function,\n"
        .. '        ["a b"] = group world,\n        name = { 1.5, false, "longer" },\n        self = <cycle>,\n      }\n',
      lines,
      1,
      true
    )
    assert.matches(
      "[0-2] tensor({2, 100}, bf16, cpu) [0, 0, 0, 0, 0, 0, 0, 0, ...]\n",
      lines,
      1,
      true
    )
    assert.matches(
      '%(100000 entries%).*\\255"... %(1000000 bytes%)\n%[0%-2%] failure%(timeout%): store:get',
      lines
    )
    assert.is_true(#lines < 10000)
  end)

  it("keeps locals as the variables that closures share", function()
    local job = piped [[
      local n = 0 function next_number() n = n + 1 return n end
      next_number(), n
      n = 10
      for _ = 1, 1000 do next_number() end
      n
      x = 1 function global() return x end
      local x = 2 return x -- no return
      x, global()]]
    assert.equal("[0-2] 1, 1\n[0-2] 1010\n[0-2] 2\n[0-2] 2, 1\n", helper.expect(job, 0).stdout)
  end)

  it("does not fold values that differ where they are shortened", function()
    local job =
      piped "t = dist.zeros(100):set(90, dist.rank() % 2)\nt\nt:tolist()\n('x'):rep(5000) .. t:sum()\n"
    assert.same({ 3, 3 }, {
      helper.count(job.stdout, "%[0,2%] "),
      helper.count(job.stdout, "differs in what is not shown"),
    })
    assert.matches(
      "^%[0%] 0.3\n%[1%-2%] 0.30000000000000004\n",
      piped("dist.rank() == 0 and 0.3 or 0.1 + 0.2").stdout
    )
  end)

  it("lets async work wait for a later entry", function()
    local job =
      piped ":on 0 w = dist.send(dist.full(1, 7), 1, { async = true })\n:on 1 dist.recv(dist.ones(1), 0):item()\n"
    assert.equal("[1] 7\n", helper.expect(job, 0).stdout)
  end)

  it("loads a file as people save them, and keeps its input to itself", function()
    helper.in_folder(function(folder)
      local path =
        helper.write(folder .. "/my file.lua", "\239\187\191#!/bin/distrun\r\nlocal loaded = 5\r\n")
      local job = piped(("\239\187\191:load %s\r\nio.read()\r\nloaded\r\n"):format(path))
      assert.equal("[0-2] nil\n[0-2] 5\n", helper.expect(job, 0).stdout)
    end)
  end)

  it("says when a rank dies, and restarts", function()
    local job =
      piped "x = 1\n:on 1 require('ffi').cast('int *', 8)[0] = 1\nx\n:status\ndist.barrier()\n:restart\nx, dist.all_reduce(1)\n"
    helper.expect(
      job,
      1,
      "rank 1 was killed by SIGSEGV; :restart",
      "[0,2] error: barrier(), call 1 of group world, needs rank 1"
    )
    assert.matches(
      "^%[0,2%] 1\n  rank 0  ready [^\n]*\n  rank 1 [^\n]*SIGSEGV\n.*%[0%-2%] nil, 3\n$",
      job.stdout
    )
    assert.equal("[0-2] 3\n", piped("os.exit(0)\n1\n:restart\ndist.all_reduce(1)").stdout)
  end)

  for entry, complaint in pairs {
    ["x = = 1"] = "unexpected symbol",
    ["for i = 1, 2 do"] = "'end' expected",
    [":stauts"] = "did you mean 'status'?",
    [":on 5 1"] = "the last rank is 2",
    [":ranks some"] = "expected ranks like",
    [":load /no/such.lua"] = "cannot read the script /no/such.lua",
    [":continue"] = "this is no breakpoint",
    [":help al_reduce"] = "did you mean 'all_reduce'?",
  } do
    it("fails on " .. entry, function()
      helper.expect(piped(entry), 1, complaint)
    end)
  end

  for topic, usages in pairs {
    ["t:get"] = "t:get",
    ["dist.store:get"] = "store:get",
    ["mine:get()"] = "store:get t:get",
    ["dist.full"] = "dist.zeros",
    ["d:full"] = "d:full",
    ["json"] = "json.encode json.decode json.object json.null",
    ["ANY"] = "dist.ANY",
    ["dtype"] = "d.shape t.shape",
  } do
    it("has the right rows for :help " .. topic, function()
      local found = {}
      for usage in ("\n" .. piped(":help " .. topic).stdout):gmatch "\n([%w.:]+)" do
        table.insert(found, usage)
      end
      assert.equal(usages, table.concat(found, " "))
    end)
  end

  it("has help for every public function", function()
    local native, missing = require "distrun.native", {}
    local bench = require "distrun.bench"
    for _, functions in ipairs {
      dist,
      dist.json,
      dist.store,
      bench,
      require "distrun.test",
      native.tensor_methods,
      native.group_methods,
      { coordinate = print, slice = print, redistribute = print, to_local = print, offset = print },
    } do
      for name, value in pairs(functions) do
        local is_public = type(value) == "function" or functions == dist
        if is_public and not require("distrun.repl.help").look_up(name) then
          table.insert(missing, name)
        end
      end
    end
    assert.same({}, missing)
    assert.matches(
      "^all_reduce%(t, {op, out}%)\n  Combines the members",
      piped(":help dist.all_reduce").stdout
    )
  end)
end)

describe("the REPL on a terminal", function()
  local function session(body, options)
    on_terminal({ "repl", "-n", "3", "--timeout", "200ms" }, function(terminal)
      body(terminal:shows(PROMPT))
    end, options)
  end

  it("edits lines, and keeps their history for the next session", function()
    helper.in_folder(function(folder)
      local env = { DISTRUN_HISTORY = folder .. "/new/history" }
      session(function(terminal)
        terminal
          :type("'é' .. 13")
          :press("Left", "BSpace")
          :type("2")
          :press("C-a")
          :type("#(")
          :press("C-e")
          :enter ")"
        terminal:shows("#('é' .. 23)\n[0-2] 4\n" .. PROMPT)
        terminal
          :enter("if true then")
          :shows("...>")
          :type("dropped")
          :press("C-c")
          :shows("dropped^C\n" .. PROMPT)
        terminal:enter(":quit"):ends_with(0)
      end, { env = env })
      session(function(terminal)
        terminal:press("Up", "Up", "Up"):shows(PROMPT .. " #('é' .. 23)")
      end, { env = env })
    end)
  end)

  it("completes globals, locals, fields, methods, commands and topics", function()
    session(function(terminal)
      terminal:enter("local weights = dist.ones(3)"):shows("\n" .. PROMPT)
      for typed, completed in pairs {
        coro = "coroutine",
        ["1 + wei"] = "1 + weights",
        ["dist.world_s"] = "dist.world_size",
        ["weights:nu"] = "weights:numel",
        ["weights.dt"] = "weights.dtype",
        [":res"] = ":restart",
        [":help sendr"] = ":help sendrecv",
      } do
        terminal:type(typed):shows(typed):press("Tab"):shows(PROMPT .. " " .. completed):press "C-u"
      end
      terminal:type("dist.all_"):shows("all_"):press "Tab"
      terminal:shows(
        "\nall_gather  all_gather_object  all_reduce  all_to_all\n" .. PROMPT .. " dist.all_"
      )
    end)
  end)

  it("takes a pasted block, with its tabs", function()
    session(function(terminal)
      terminal:paste "local function f(x)\n\treturn x +\t1\nend\nf(1)\nf(2)\n"
      terminal:shows(
        ("%s local function f(x)\n         ...>   return x +  1\n         ...> end\n%s f(1)\n[0-2] 2\n%s f(2)\n[0-2] 3\n%s"):format(
          PROMPT,
          PROMPT,
          PROMPT,
          PROMPT
        )
      )
    end)
  end)

  it("keeps a long line whole while output arrives", function()
    session(function(terminal)
      terminal:enter("dist.on_signal('USR1', function() print 'news' end)"):shows(
        "end)\n" .. PROMPT
      )
      local line = "#'" .. ("x"):rep(100)
      terminal:type(line .. "'"):press("Left"):shows(line .. "'")
      require("luv").kill(terminal:pid(), "sigusr1")
      terminal:shows(
        ("end%%)\n%sdistrun%%[0%%-2%%]> %s'$"):format(("%[%d%] news\n"):rep(3), line),
        true
      )
      terminal:enter("y"):shows("[0-2] 101\n" .. PROMPT)
    end)
  end)

  it("stays usable under a flood of output", function()
    session(function(terminal)
      terminal
        :enter("while true do print 'flood' end")
        :shows("%] flood", true)
        :press("C-c")
        :shows("\n" .. PROMPT)
    end)
  end)

  it("neither wakes nor times out while it is idle", function()
    session(function(terminal)
      terminal:enter(":on 0 w = dist.barrier { async = true }"):shows("}\n" .. PROMPT)
      local function wakeups()
        local supervisor = helper
          .read(("/proc/%d/task/%d/children"):format(terminal:pid(), terminal:pid()))
          :match "%d+"
        return helper
          .read("/proc/" .. supervisor .. "/status")
          :match "\nvoluntary_ctxt_switches:%s*(%d+)" + helper
          .read("/proc/" .. terminal:pid() .. "/status")
          :match "\nvoluntary_ctxt_switches:%s*(%d+)"
      end
      local before = wakeups()
      dist.sleep(0.8) -- four of its timeouts
      assert.is_true(wakeups() - before <= 2)
      terminal:enter("(w or dist.barrier { async = true }):wait()"):shows("[0-2] nil\n" .. PROMPT)
    end)
  end)

  it("kills ranks that no Ctrl-C reaches", function()
    session(function(terminal)
      terminal
        :enter(":on 1 dist.on_signal('INT', function() end) print 'up' while true do end")
        :shows "[1] up"
      terminal
        :press("C-c")
        :shows("kills all ranks")
        :press("C-c")
        :shows("distrun[]>")
        :enter(":restart")
        :shows(PROMPT)
    end)
  end)

  for signal, status in pairs { sigterm = 143, sighup = 129, sigquit = 131 } do
    it("restores the terminal on " .. signal, function()
      session(function(terminal)
        require("luv").kill(terminal:type("half"):shows("half"):pid(), signal)
        terminal:ends_with(status)
      end)
    end)
  end

  it("restores it on Ctrl-Z, and takes the line up again", function()
    session(function(terminal)
      terminal:type("1 +"):shows("1 +"):press("C-z"):shows("status stopped, modes restored"):enter ""
      terminal:shows(PROMPT .. " 1 +"):enter(" 1"):shows("[0-2] 2\n" .. PROMPT)
    end)
  end)

  it("is what bare distrun starts", function()
    on_terminal({}, function(terminal)
      terminal:shows("distrun[0]>"):enter("io.write 'open' and 1"):shows "open\n[0] 1\ndistrun[0]>"
    end)
  end)
end)

describe("a breakpoint", function()
  local SCRIPT = [[
    local dist = require "distrun"
    local scale = 1
    local function step(loss)
      local missing
      if arg[1] ~= "one" or dist.rank() == 1 then dist.breakpoint() end
      return (dist.all_reduce(loss * scale + (missing or 0)))
    end
    local total = step(dist.rank())
    if dist.rank() == 0 then print("total " .. total) end]]
  local files = { files = { ["job.lua"] = SCRIPT } }

  it("shows the stack, and moves to a caller's locals and back", function()
    local code =
      "local function f(x) dist.breakpoint() return x end\nlocal function g(y) return f(1) + y end\nprint(g(2))"
    on_terminal({ "-n2", "-e", code }, function(terminal)
      terminal
        :shows("break[0-1]>")
        :enter(":where")
        :shows("> %(command line%):1 in f\n +%(command line%):2 in g\n.*main chunk", true)
      terminal:enter(":up"):enter("x, y"):shows("[0-1] nil, 2\nbreak[0-1]>"):enter "y = 40"
      terminal
        :enter(":down")
        :enter("x, y")
        :shows("[0-1] 1, nil\nbreak[0-1]>")
        :enter(":continue")
        :shows("%[0%] 41.*status 0", true)
    end)
  end)

  it("has each rank's locals and upvalues to read and write", function()
    on_terminal({ "-n", "2", "job.lua" }, function(terminal)
      terminal:shows("breakpoint at job.lua:5 on ranks 0%-1.*break%[0%-1%]>$", true)
      terminal:enter("loss, scale, dist.all_reduce(1)"):shows "[0] 0, 1, 2\n[1] 1, 1, 2\nbreak[0-1]>"
      terminal:enter(":on 0 dist.barrier()"):shows "did not make this call\nbreak[0-1]>"
      terminal:enter("loss, scale = loss + 1, 10"):enter(":on 1 missing = 5"):enter ":continue"
      terminal:shows "[0] total 35\nstatus 0, modes restored"
    end, files)
  end)

  it("on one rank holds the others without a timeout", function()
    on_terminal(
      { "-n", "2", "--timeout=1", "--time-limit=1.4", "job.lua", "one" },
      function(terminal)
        terminal
          :shows("break[1]>")
          :enter("dist.sleep(0) dist.barrier()")
          :shows "did not stop at the breakpoint\nbreak[1]>"
        terminal:enter(":status"):shows(
          "rank 0  all_reduce[^\n]*job.lua:6\n  rank 1  at the breakpoint  job.lua:5.*>$",
          true
        )
        dist.sleep(1.5) -- past the timeout
        terminal:press("C-d"):shows "[0] total 1\nstatus 0, modes restored"
      end,
      files
    )
  end)

  it("works in a singleton, and in its spawn", function()
    on_terminal({ "job.lua" }, function(terminal)
      terminal
        :shows("break[0]>")
        :type("los")
        :shows("los")
        :press("Tab")
        :shows("loss")
        :enter " = 7 print 'up' while true do end"
      terminal:shows("\nup"):press("C-c"):shows("interrupted at (entry):1\nbreak[0]>"):enter ":c"
      terminal:shows "total 7\nstatus 0, modes restored"
    end, files)
    on_terminal({
      "-e",
      "dist.spawn(function(x) dist.breakpoint() print 'never' end, { nprocs = 2, args = { 4 } })",
    }, function(terminal)
      terminal
        :shows("break[0-1]>")
        :enter("x")
        :shows("[0-1] 4\nbreak[0-1]>")
        :enter(":quit")
        :ends_with(143)
      assert.matches("it was ended at a breakpoint", terminal:screen())
      assert.not_matches("never", terminal:screen())
    end)
  end)

  it("warns once and goes on without a terminal", function()
    for _, count in ipairs { 3, false } do
      local job = helper.expect(
        helper.run_code(count or nil, "for _ = 1, 3 do dist.breakpoint() dist.barrier() end"),
        0
      )
      assert.equal(
        "distrun: warning: (command line):1: there is no terminal, so the breakpoint is skipped\n",
        job.stderr
      )
    end
  end)
end)
