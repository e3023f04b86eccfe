-- Tests that the groups of shrink and split match on all members, whatever each has done before.
local helper = require "support.helper"
local nodes = require "support.nodes"

local PRELUDE = [[
  local rank, world, store = dist.rank(), dist.world(), dist.store
  if rank == 3 then os.exit(9) end
]]

-- The ranks that are left must each print the sum of the group `g` and of a group split from it.
local CHECK = " print(g:all_reduce(1), g:split(0):all_reduce(1), g:shrink():all_reduce(1))"

local LAYOUTS = {
  ["one node"] = { "-n", "4" },
  ["two nodes"] = nodes.on "a:2,b:2",
}

local SHRINKS = {
  ["only some have made a group of the survivors"] = [[
    if rank > 0 then dist.new_group { 0, 1, 2 } end
    local g = world:shrink()]],
  ["they have reset different numbers of times"] = [[
    for _ = 1, rank do pcall(world.reset, world) end
    local g = world:shrink()]],
  ["one has timed out on the others several times"] = [[
    if rank == 0 then
      for _ = 1, 3 do
        assert(select(2, pcall(world.shrink, world, { timeout = "10ms" })).kind == "timeout")
      end
      store:set("gave up", true)
    end
    store:get "gave up"
    local g = world:shrink()]],
  ["timeouts race with their arrivals"] = [[
    local g = world
    for round = 1, 100 do
      local ok, result
      repeat
        ok, result = pcall(g.shrink, g, { timeout = 1e-5 * (round + rank) })
        assert(ok or result.kind == "timeout", result)
      until ok
      g = result
      assert(g:all_reduce(1) == 3)
    end]],
  ["one has called it wrongly"] = [[
    if rank == 0 then assert(not pcall(world.shrink, world, { timeout = "soon" })) end
    local g = world:shrink()]],
  ["one is blocked in a call that needs another"] = [[
    if rank == 1 then assert(select(2, pcall(dist.recv_object, 0)).kind == "deadlock") end
    local g = world:shrink()]],
}

describe("shrink", function()
  for layout, options in pairs(LAYOUTS) do
    for history, code in pairs(SHRINKS) do
      it(("gives the survivors on %s one group when %s"):format(layout, history), function()
        local script = PRELUDE .. code .. CHECK
        local run = helper.run(helper.join(options, { "--keep-going", "-e", script }))
        assert.equal(("3\t3\t3\n"):rep(3), run.stdout, run.stderr)
      end)
    end
  end

  it("fails if the ranks shrink different groups", function()
    local code = "(dist.rank() == 0 and dist.world() or dist.new_group { 0, 1 }):shrink()"
    helper.expect(helper.run_code(2, code), 1, "deadlock: ranks 0-1")
  end)
end)

describe("split", function()
  helper.it_on(2, "gives matching groups, whatever groups each member has made", function()
    local dist = require "distrun"
    local alone = dist.new_group { dist.rank() }
    if dist.rank() == 0 then
      dist.new_group { 0, 1 }
      alone:split(0)
    end
    local first, second = dist.split(0), dist.split(0)
    local groups = dist.rank() == 0 and { first, second } or { second, first }
    local works = {}
    for i, group in ipairs(groups) do
      works[i] = group:all_reduce(dist.full(1, group == first and 1 or 10), { async = true })
    end
    assert.same(
      dist.rank() == 0 and { 2, 20 } or { 20, 2 },
      { works[1]:wait():item(), works[2]:wait():item() }
    )
  end)
end)

it("groups that are dropped give their descriptors back in time", function()
  if not require("distrun").backends().gloo.available then
    pending "this build lacks Gloo"
  end
  local code = [[
    local t = dist.ones(1e5)
    for _ = 1, 200 do dist.new_group({ 0, 1, 2 }):all_reduce(t, { op = "max" }) end]]
  local command = 'ulimit -n 256 && exec "$0" -n 3 --backend gloo -e "$CODE"'
  helper.expect(helper.shell(command, { env = { CODE = code } }), 0)
end)
