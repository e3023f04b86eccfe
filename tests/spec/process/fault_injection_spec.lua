-- --inject
local dist = require "distrun"
local doubles = require "support.doubles"
local helper = require "support.helper"

local THREE_CALLS = "dist.barrier()\ndist.barrier()\ndist.barrier()"

local function run(spec, ...)
  return helper.run_script(
    THREE_CALLS,
    { "-n", "3", "--report=report.json", "--inject", spec, ... }
  )
end

describe("--inject", function()
  for action, expected in pairs {
    kill = { 137, "signal", "rank 1 was killed by SIGKILL, as injected" },
    exit = { 1, "peer_exited", "call 2 of group world, needs rank 1" },
    error = { 1, "error", "job.lua:2: injected error at call 2" },
    hang = { 1, "timeout", "call 2 of group world, timed out" },
  } do
    it("can " .. action .. " at a call", function()
      local job = helper.expect(
        run("rank=1,call=2,action=" .. action, "--timeout=1"),
        expected[1],
        expected[3]
      )
      assert.same({ expected[2], { 1 } }, { job.report.cause.kind, job.report.cause.ranks })
      assert.equal("job.lua:2", job.report.ranks[2].location)
    end)
  end

  it("delays every call, without one named", function()
    local seconds = helper.on_ranks(2, function()
      local started = dist.now()
      dist.barrier()
      dist.barrier()
      return dist.now() - started
    end, { inject = { rank = 1, action = "delay", seconds = "100ms" } })
    assert.is_true(seconds[2] >= 0.2)
  end)

  for name, env in pairs { cpu = {}, cuda = doubles.env(2) } do
    it("flips one bit of one rank's result on " .. name, function()
      local results = helper.on_ranks(2, function()
        local function ones()
          return dist.ones(2, { dtype = "u8" })
        end
        return {
          dist.all_reduce(ones()):tolist(),
          dist.all_reduce(ones()):tolist(),
          dist.all_gather(ones(), { async = true }):wait():tolist(),
          dist.broadcast_object "whole",
        }
      end, {
        env = env,
        inject = {
          "rank=1,call=2,action=corrupt",
          "rank=0, call=3, action=corrupt",
          "rank=1,call=4,action=corrupt",
        },
      })
      assert.same({ { 2, 2 }, { 2, 2 }, { 0, 1, 1, 1 }, "whole" }, results[1])
      assert.same({ { 2, 2 }, { 3, 2 }, { 1, 1, 1, 1 }, "whole" }, results[2])
    end)
  end

  it("strikes in attempt 0 unless told", function()
    local job =
      run("rank=0,action=kill", "--inject=rank=2,action=error,attempt=1", "--max-restarts=5")
    assert.equal(2, helper.expect(job, 0).report.restarts)
  end)

  it("reaches the ranks of a singleton's spawn", function()
    local job = helper.run_code(
      nil,
      "dist.spawn(dist.barrier, { nprocs = 3 })",
      "--inject=rank=2,action=kill"
    )
    helper.expect(job, 137, "rank 2 was killed")
  end)

  for spec, complaint in pairs {
    ["rank=1"] = "it needs a rank and an action",
    ["rank=1,action=kil"] = "did you mean 'kill'?",
    ["rank=1,action=kill,cal=2"] = "did you mean 'call'?",
    ["rank=1,action=kill,call=0"] = "call is a whole number from 1",
    ["rank=1,rank=2,action=kill"] = "rank is given twice",
    ["rank=1,action=delay,seconds=soon"] = "seconds must be",
    ["kill"] = "'kill' is not KEY=VALUE",
    ["rank=3,action=kill"] = "the last rank is 2",
  } do
    it("refuses " .. spec, function()
      helper.expect(helper.run_code(3, "", "--inject", spec), 2, complaint)
    end)
  end

  it("counts a shrink as one call", function()
    local code = "dist.world():shrink()\ndist.barrier()"
    local job = helper.run_code(2, code, "--inject=rank=1,call=2,action=error")
    helper.expect(job, 1, "(command line):2: injected error at call 2")
  end)

  it("warns that it cannot reach a program whose calls are not seen", function()
    local result = helper.run { "-n", "2", "--inject=rank=1,action=kill", "exec", "true" }
    assert.equal(1, helper.count(helper.expect(result, 0, "no effect on rank 1").stderr, "\n"))
  end)

  it("refuses what it cannot do to a program", function()
    local corrupt = helper.run { "--inject=rank=0,action=corrupt", "exec", "true" }
    helper.expect(corrupt, 2, "needs a Lua script")
    local blind = helper.run { "--inject=rank=0,action=kill", "--observe=stacks", "exec", "true" }
    helper.expect(blind, 2, "needs --observe calls")
  end)
end)
