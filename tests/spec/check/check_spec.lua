-- Tests the command `distrun check` and the module distrun.check, mostly with injected faults.
local dist = require "distrun"
local doubles = require "support.doubles"
local helper = require "support.helper"
local nodes = require "support.nodes"

-- Runs `distrun check`. The result also has the decoded JSON as `report`, and the findings as
-- `findings`, which has lines like "link 0,1: the message".
local function check(arguments, env)
  local run = helper.start(helper.join(arguments, { "check", "--json=-" }), { env = env }):finish(5)
  local lines = {}
  if run.stdout ~= "" then
    run.report = dist.json.decode(run.stdout)
    for i, each in ipairs(run.report.findings) do
      lines[i] = ("%s %s: %s"):format(each.test, table.concat(each.ranks, ","), each.message)
    end
  end
  run.findings = table.concat(lines, "\n")
  return run
end

describe("check", function()
  for name, flags in pairs { ["one node"] = {}, ["four nodes"] = nodes.on "a,b,c,d" } do
    it(
      "names the rank with each kind of fault on " .. name .. ", and no other #unsanitized",
      function()
        helper.expect(helper.run(helper.join({ "tests/check_trials.lua", 1, 1, 4 }, flags)), 0)
      end
    )
  end

  it("measures every link and every memory of a healthy world", function()
    for count, links in pairs { [1] = 0, [5] = 10 } do
      local run = helper.expect(check { "-n", count }, 0, "no findings among " .. count)
      assert.same({ true, count, links }, { run.report.ok, #run.report.ranks, #run.report.links })
      assert.is_true(run.report.ranks[count].memory_gbps > 0)
    end
  end)

  it("goes on after several ranks are lost, whichever they are", function()
    local faults = { "--inject=rank=0,action=exit", "--inject=rank=3,call=3,action=error" }
    local run = helper.expect(check(helper.join({ "-n5" }, faults)), 3)
    assert.same({
      "link 0: has exited in the middle of the check",
      "link 3: failed: injected error at call 3",
    }, helper.sorted_lines(run.findings))
    assert.equal(
      "collectives 0: was killed by SIGKILL",
      check({ "-n1", "--inject=rank=0,action=kill" }).findings
    )
  end)

  it("names half of the ranks, if they are slow #unsanitized", function()
    local run = check {
      "-n4",
      "--inject=rank=1,action=delay,seconds=0.1",
      "--inject=rank=2,action=delay,seconds=0.1",
    }
    assert.matches("^link 1: its links carry[^\n]*\nlink 2: its links carry[^\n]*$", run.findings)
  end)

  it("keeps wrong data from a partner that dies later", function()
    local run =
      check { "-n2", "--inject=rank=1,call=1,action=corrupt", "--inject=rank=0,call=2,action=kill" }
    assert.matches("^link 0: was killed by SIGKILL\nlink 1: got wrong data", run.findings)
  end)

  it("does not blame the partners that a library takes down with a dead rank", function()
    for call, test in pairs { HcclAllGather = "link", HcclAllReduce = "collectives" } do
      local env = doubles.env_for("npu", 3, call .. "=kill@1")
      local run = helper.run(
        helper.words "check --memory=4K --message=4K --slowdown=1e6 --timeout=2",
        { env = env }
      )
      assert.matches(
        "^rank 1 [^\n]*: " .. test .. ": was killed by SIGKILL\n1 finding ",
        run.stdout
      )
    end
  end)

  it("finds a wrong collective", function()
    local run = check { "-n1", "--inject=rank=0,call=3,action=corrupt" }
    assert.equal("collectives 0: got a wrong result from all_gather", run.findings)
  end)

  it("names a device whose memory is wrong or slow, by its id", function()
    local small = { "-n3", "check", "--memory=64K", "--message=4K" }
    local run = helper.run(small, { env = doubles.env(3, "one_model=1 cuMemcpyDtoDAsync_v2=0@1") })
    assert.matches(
      "^rank 1 on %S+ %(cuda:1 GPU%-1111.*%): memory: its memory does not hold",
      run.stdout
    )
    run = helper.run(small, { env = doubles.env(3, "one_model=1 slow_stream=20000@2") })
    assert.matches(
      "^rank 2 [^\n]*memory copies %S+ GB/s, against a typical",
      helper.expect(run, 3).stdout
    )
  end)

  it("names a device of another model", function()
    local run = helper.run(
      helper.words "check -n3 --memory=4K --message=4K --slowdown=1e6",
      { env = doubles.env(3, "one_model=1@1") }
    )
    assert.matches(
      "^rank 2 [^\n]*the device model is Double 2, where most have Double 0\n1 finding",
      run.stdout
    )
  end)

  it("names a host whose library differs", function()
    local start, jobs = nodes.meeting(3), {}
    for node = 0, 2 do
      local env = doubles.env(
        3,
        "one_model=1" .. (node == 1 and " version=22500" or ""),
        { CUDA_VISIBLE_DEVICES = node }
      )
      jobs[node] =
        start(node, helper.words "check --memory=4K --message=4K --slowdown=1e6", { env = env })
    end
    assert.matches(
      "rank 1 [^\n]*: config: the nccl version is 2.25.0, where most have 2.28.9",
      jobs[0]:finish().stdout
    )
    helper.expect(jobs[1]:finish(), 3, "the nccl version")
    helper.expect(jobs[2]:finish(), 3)
  end)

  it("leaves out a host that does not come, and writes its files", function()
    helper.in_folder(function(folder)
      local files =
        { "check", "-n7", "--healthy", folder .. "/hosts", "--plot", folder .. "/map.svg" }
      local start = nodes.on("a:2,unreachable:2,b:2,c:1", "--inject=rank=4,action=corrupt")
      local run = helper.expect(helper.start(helper.join(start, files)):finish(5), 3)
      assert.matches(
        "^unreachable: join: cannot start.*\nrank 4 on c: link: .*\n2 findings",
        run.stdout
      )
      assert.equal("a slots=2\nb slots=2\n", helper.read(folder .. "/hosts"))
      assert.matches("^<svg.*>c: 4<", helper.read(folder .. "/map.svg"))
    end)
    assert.matches("^join : cannot start", helper.expect(check(nodes.on "unreachable"), 3).findings)
  end)

  it("is a function for scripts too", function()
    local code = "print(require('distrun.check').run({ rounds = 1, memory = '64K' }).ok)"
    assert.equal("true\ntrue\n", helper.expect(helper.run_code(2, code), 0).stdout)
  end)

  it("puts its result in --report, as bench does", function()
    helper.in_folder(function(folder)
      for _, command in ipairs {
        "check --inject=rank=1,action=corrupt",
        "bench -e 8 --min-busbw 1e6",
      } do
        helper.expect(
          helper.run(helper.join({ "-n2", "--report", folder .. "/r" }, helper.words(command))),
          3
        )
        local report = dist.json.decode(helper.read(folder .. "/r"))
        assert.same({ false, 3 }, { report.ok, report.exit_code })
      end
    end)
  end)

  it("keeps each healthy host's entry as it was given", function()
    helper.in_folder(function(folder)
      local text = "a slots=4 max_slots=8\nunreachable\nb:3\nc\nc\nd[1-2] 1\ne\n"
      local flags = { "--hostfile", helper.write(folder .. "/hosts", text), "--nproc-per-node=1" }
      local files = { "check", "--rounds=1", "--slowdown=1e6", "--healthy", folder .. "/good" }
      helper.expect(helper.run(helper.join({ "--ssh", nodes.ssh, "--iface=lo" }, flags, files)), 3)
      assert.equal(
        "a slots=4 max_slots=8\nb:3\nc\nc\nd1 1\nd2 1\ne\n",
        helper.read(folder .. "/good")
      )
    end)
  end)

  it("names a device whose products are wrong or slow", function()
    for fault, message in pairs {
      ["wrong_product=1"] = "products are wrong",
      ["slow_product=50000"] = "GFLOP/s, against a typical",
    } do
      local run = helper.run(
        helper.words "check --memory=64K --message=4K",
        { env = doubles.env(3, "one_model=1 " .. fault .. "@1") }
      )
      assert.matches(
        "rank 1 [^\n]*cuda:1[^\n]*: compute: [^\n]*" .. message,
        helper.expect(run, 3).stdout
      )
    end
  end)

  it("says which test it could not run", function()
    helper.expect(
      check({ "-n1" }, { DISTRUN_BLAS_LIBRARY = "/no/such" }),
      0,
      "compute was not tested in full"
    )
  end)

  it("times the world and each rail", function()
    local report = check(nodes.on("a:2,b:2", "-n4")).report
    assert.same(
      { "world", "rail 0", "rail 1" },
      require("distrun.util.lists").pluck(report.scale, "name")
    )
    assert.same({ 4, 2 }, { report.scale[1].size, report.scale[3].size })
  end)

  it("finds a bit that flips while the full level holds the memory", function()
    local code = [[
      local methods, clone, block = require("distrun.native").tensor_methods, dist.ones(1).clone
      function methods.clone(...) block = clone(...) return block end
      for _, pass in ipairs { "pass 0", "pass 2", "pass 3" } do
        local session = require("distrun.check.session").start {
          level = "full", fill = 2 ^ 26, memory = 64, timeout = 5, slowdown = 3,
          on_step = function(title) return title:find(pass) and block:set(5, block:get(5) + 1) end }
        require "distrun.check.memory"(session)
        print(session.ranks[1].memory_tested or session.findings[1].message)
      end]]
    assert.equal(
      "67108864\n" .. ("its memory does not hold a pattern\n"):rep(2),
      helper.expect(helper.run_code(1, code), 0).stdout
    )
  end)

  it("runs a site's tests, and names a host whose Python fails or differs", function()
    helper.in_folder(function(folder)
      local script = [[return { fine = function() end,
        scratch = function() assert(require("distrun").node_rank() ~= 1, "not mounted") end }]]
      local python = helper.write(
        folder .. "/python",
        [[#!/bin/sh
        [ $GROUP_RANK = 0 ] && echo "No module named 'torch'" >&2 && exit 1
        echo found PyTorch 2.$((GROUP_RANK / 3))]]
      )
      helper.shell("chmod +x " .. python)
      local flags = {
        "check",
        "--rounds=1",
        "--slowdown=1e6",
        "--python",
        python,
        "--script",
        helper.write(folder .. "/site.lua", script),
      }
      local run =
        helper.expect(helper.run(helper.join(nodes.on "a:1,b:2,c:1,d:1", { "-n5" }, flags)), 3)
      assert.matches(
        "^rank 0 on a: environment: %S+ cannot import torch: No module named 'torch'\n"
          .. "rank 4 on d: environment: it has PyTorch 2.1, where most have PyTorch 2.0\n"
          .. "ranks 1%-2 on b: scratch: %S+site.lua:2: not mounted\n3 findings",
        run.stdout
      )
      helper.write(folder .. "/site.lua", "return 1")
      helper.expect(helper.run(flags), 2, "site.lua: it must give a table")
    end)
  end)

  it("blames only the rank that fails or hangs in a site's test", function()
    helper.in_folder(function(folder)
      local script = [[local dist = require "distrun"
        return { a = function() if dist.rank() == 1 then error { code = 1 } end dist.barrier() end,
          b = function() if dist.rank() == 2 then dist.sleep(60) end end }]]
      local path = helper.write(folder .. "/site.lua", script)
      local flags = { "check", "-n3", "--timeout=1", "--slowdown=1e6", "--script", path }
      assert.matches(
        "^rank 1 [^\n]*a: raised {[^\n]*code[^\n]*}\nrank 2 [^\n]*b: hangs[^\n]*\n2 findings",
        helper.expect(helper.run(flags), 3).stdout
      )
    end)
  end)

  it("refuses a script's bad option before it blames any host", function()
    for options, text in pairs { ["level = 'x'"] = "unknown level", ["slowdown = 0.5"] = "above 1" } do
      local code = ("require 'distrun.check'.hosts { %s }"):format(options)
      helper.expect(helper.run { "-e", code }, 1, text)
    end
  end)

  it("sends no code to nodes that may be a stranger's", function()
    helper.expect(nodes.meeting(2)(0, { "check", "--python" }):finish(), 2, "set DISTRUN_SECRET")
  end)

  it("finds what all hosts have lost since a baseline", function()
    helper.in_folder(function(folder)
      local report, path = check({ "-n2" }).report, folder .. "/earlier.json"
      local flags = {
        "-n2",
        "check",
        "--slowdown=1e4",
        "--baseline",
        helper.write(path, dist.json.encode(report)),
      }
      assert.matches(
        "^compared with %S+: compute, links within a host, memory, the whole world\nno findings",
        helper.expect(helper.run(flags), 0).stdout
      )
      report.links[1].gbps = 1e9
      helper.write(path, dist.json.encode(report))
      assert.matches(
        "^all hosts: baseline: links within a host: ",
        helper.expect(helper.run(flags), 3).stdout
      )
      local empty = { version = 1, ok = false, findings = {}, ranks = {}, links = {} }
      helper.write(path, dist.json.encode(empty))
      assert.matches("no figure to compare with", helper.expect(helper.run(flags), 3).stdout)
      report.links[1].gbps = "fast"
      helper.write(path, dist.json.encode(report))
      helper.expect(helper.run(flags), 2, "is damaged: links[0].gbps is not a number")
      flags[#flags] = "tests/release/formats/check-1.json"
      assert.matches("compared with", helper.expect(helper.run(flags), 0).stdout)
    end)
  end)

  it("has a dry run", function()
    assert.matches(
      "^3 ranks of check",
      helper.expect(helper.run { "check", "-n3", "--dry-run" }, 0).stdout
    )
  end)

  it("refuses wrong options before it starts", function()
    helper.expect(helper.run { "check", "--slowdown=1" }, 2, "a number above 1")
    helper.expect(helper.run { "check", "--json=/no/such/file" }, 2, "cannot write /no/such/file")
    helper.expect(helper.run { "check", "links" }, 2, "takes no arguments")
  end)
end)
