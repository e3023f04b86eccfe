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
      helper.words "check -n3 --memory=4K --message=4K",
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
