-- What the examples of release 0.1.0 must do. Both examples/ and their released copies are held to it.
local helper = require "support.helper"
local nodes = require "support.nodes"

local function output_of(...)
  return helper.expect(helper.run { ... }, 0).stdout
end

-- Declares the tests of the examples in a folder.
return function(examples)
  local it, assert = require("busted").it, require "luassert"
  it("hello runs alone and on ranks", function()
    assert.matches("rank 0 of 1 .* the sum is 1\n", output_of(examples .. "/hello.lua"))
    assert.equal(4, helper.count(output_of("-n", "4", examples .. "/hello.lua"), "the sum is 10\n"))
  end)

  it("suite passes, on fresh ranks and on one world", function()
    assert.matches(
      "6 successes / 0 failures / 0 errors / 1 pending",
      output_of("test", "-C", examples)
    )
    assert.matches(
      "4 successes / 0 failures / 0 errors / 3 pending",
      output_of("test", "-C", examples, "-n", "4")
    )
  end)

  it("sweep measures, and saves its report", function()
    helper.in_folder(function(folder)
      assert.matches(
        "half of its best bandwidth",
        output_of("-n", "2", examples .. "/sweep.lua", folder .. "/sweep")
      )
      assert.matches("^<svg", helper.read(folder .. "/sweep.svg"))
    end)
  end)

  it("bucket_size chooses one", function()
    assert.matches(
      "\nthe best bucket is %d+ KiB\n",
      output_of("-n", "2", examples .. "/bucket_size.lua")
    )
  end)

  it("workload names the rank with more to do", function()
    assert.matches("rank 2 arrives last", output_of("-n", "3", examples .. "/workload.lua"))
  end)

  it("fsdp_tp times three phases", function()
    assert.equal(3, helper.count(output_of("-n", "4", examples .. "/fsdp_tp.lua"), "%d us\n"))
  end)

  it("experts routes all tokens", function()
    local a, b = output_of("-n", "2", examples .. "/experts.lua"):match "(%d+) (%d+)\n"
    assert.equal(2000, a + b)
  end)

  it("resume ends with the same weights after a kill", function()
    helper.in_folder(function(folder)
      local calm = output_of("-n4", examples .. "/resume.lua", folder .. "/calm")
      local kill = "--inject=rank=2,call=25,action=kill"
      local killed =
        output_of("-n4", "--max-restarts=1", kill, examples .. "/resume.lua", folder .. "/killed")
      assert.equal("resuming after step 20\n" .. calm, killed)
      assert.equal(helper.read(folder .. "/calm"), helper.read(folder .. "/killed"))
    end)
  end)

  it("smoke lists the ranks", function()
    assert.matches("rank 2: .*\nall ok on shm", output_of("-n3", examples .. "/smoke.lua"))
  end)

  it("hunt finds the slow rank", function()
    local output =
      output_of("-n4", "--inject=rank=2,action=delay,seconds=100ms", examples .. "/hunt.lua")
    assert.equal("rank 2 was slow with both partners\n", output)
  end)

  it("rails measures each rail and each pair", function()
    local output = output_of(unpack(nodes.on("a:2,b:2", examples .. "/rails.lua")))
    assert.same({ 2, 14 }, { helper.count(output, "GB/s"), helper.count(output, "%d%.%d%d") })
  end)

  it("straggler rates every rank", function()
    assert.equal(3, helper.count(output_of("-n3", examples .. "/straggler.lua"), "of typical"))
  end)

  it("drift names the host that differs", function()
    local output =
      output_of(unpack(nodes.on("a,b,c", examples .. "/drift.lua", "test $RANK -lt 2 && echo ok")))
    assert.matches(": ok on 2 of 3 hosts\n.*: status 1 on ", output)
  end)

  it("soak checks its data, and gives a total on Ctrl-C", function()
    local job = helper.start({ "-n3", examples .. "/soak.lua", "600" }):expect "step 100"
    assert.matches("steps, all correct\n$", job:signal("sigint"):finish().stdout)
    helper.expect(
      helper.run { "-n2", "--inject=rank=1,action=corrupt", examples .. "/soak.lua" },
      1,
      "wrong data"
    )
  end)

  it("roles trains its server", function()
    assert.equal("the server has learned 7.00\n", output_of(examples .. "/roles.lua"))
  end)

  it("guard prepares its data once", function()
    local output = output_of("-n", "3", examples .. "/guard.lua")
    assert.same(
      { 1, 1 },
      { helper.count(output, "preparing"), helper.count(output, "the ranks read 500500") }
    )
  end)

  it("spawn gives the same answer alone and in a launched world", function()
    assert.matches("^pi is about 3%.14", output_of(examples .. "/spawn.lua"))
    assert.equal(
      output_of(examples .. "/spawn.lua"),
      output_of("-n", "4", examples .. "/spawn.lua")
    )
  end)

  it("gradient_descent converges on the true weights", function()
    for _, ranks in ipairs { "1", "4" } do
      assert.matches(
        "weights 2.000 -3.000 0.500\n",
        output_of("-n", ranks, examples .. "/gradient_descent.lua"),
        1,
        true
      )
    end
  end)
end
