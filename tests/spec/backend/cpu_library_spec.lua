-- What the backends for CPU libraries do beyond right results, on Gloo: cancelling, connecting, and
-- moving objects. conformance_spec.lua checks the results.
local helper = require "support.helper"
local nodes = require "support.nodes"

local ON_GLOO = { "-n", "2", "--backend", "gloo" }

-- Functions for the scripts below. Each rank's other sockets stay the same while a script runs.
local PRELUDE = [[
  local uv = require "luv"
  local function count_sockets()
    local count, folder = 0, uv.fs_scandir "/proc/self/fd"
    for name in uv.fs_scandir_next, folder do
      if (uv.fs_readlink("/proc/self/fd/" .. name) or ""):find "^socket" then
        count = count + 1
      end
    end
    return count
  end
  local function has_loaded_gloo()
    local maps = assert(io.open "/proc/self/maps")
    local text = maps:read "*a"
    maps:close()
    return text:find "distrun_gloo" ~= nil
  end
  -- The text is different at every offset and for every seed, and a few segments long.
  local function make_text(seed, count)
    local numbers = {}
    for i = 1, count or 150000 do
      numbers[i] = seed * 1000000 + i
    end
    return table.concat(numbers, " ")
  end
]]

local function succeeds(options, code)
  return helper.expect(helper.run_script(PRELUDE .. code, options), 0)
end

describe("a cancelled transfer on Gloo", function()
  -- Without a grace period, a rank would end at once if it had to wait for Gloo.
  local options = helper.join(ON_GLOO, { "--grace", "0" })

  for name, count in pairs { ["400 KB"] = 100000, ["16 MB"] = 4000000 } do
    it("of " .. name .. " ends no rank, and leaves its tensor alone", function()
      succeeds(options, "local count = " .. count .. [[
        local tensor, small = dist.ones(count), dist.ones(100)
        for round = 1, 25 do
          assert(dist.all_reduce(small:fill(1)):max() == 2)
          dist.all_reduce(tensor:fill(1), { async = true })
          dist.sleep(round % 5 * count * 1e-9)
          pcall(function() dist.all_reduce(small, { timeout = 1e-6 }) end)
          dist.world():reset()
          tensor:fill(-1)
          dist.barrier()
          assert(tensor:min() == -1 and tensor:max() == -1)
        end
      ]])
    end)
  end

  it("ends no rank while the ranks are connecting", function()
    succeeds(
      { "-n", "3", "--backend", "gloo", "--grace", "0" },
      [[
        local tensor = dist.ones(1000)
        for round = 1, 100 do
          dist.all_reduce(tensor, { async = true })
          dist.sleep((round + dist.rank()) % 10 * 5e-4)
          dist.world():reset()
        end
        assert(dist.all_reduce(tensor:fill(1)):min() == 3)
      ]]
    )
  end)

  it("ends no rank while its peer is stopped in the middle of it", function()
    succeeds(
      options,
      [[
      local pids = dist.all_gather_object(uv.os_getpid())
      local tensor, copy = dist.ones(2 ^ 24), dist.zeros(2 ^ 24)
      dist.all_reduce(dist.ones(100))
      if dist.rank() == 1 then
        local work = dist.all_reduce(tensor, { out = copy, async = true })
        -- This is the first element that rank 1 reduces.
        repeat until copy:get(2 ^ 23 + 1) ~= 0 or work:done()
        uv.kill(pids[2], "sigstop")
        pcall(work.wait, work)
      else
        local ok, err = pcall(dist.all_reduce, tensor, { out = copy, timeout = 1 })
        assert(ok or err.kind == "timeout", tostring(err))
        local stat = "/proc/" .. pids[2] .. "/stat"
        repeat
          local file = assert(io.open(stat))
          local state = file:read("*a"):match "%) (.)"
          file:close()
        until state == "T"
        uv.kill(pids[2], "sigcont")
      end
      dist.world():reset()
      assert(dist.all_reduce(tensor:fill(1)):min() == 2)
    ]]
    )
  end)
end)

describe("Gloo's connections", function()
  it("are only those that the calls so far have needed", function()
    succeeds(
      { "-n", "6", "--backend", "gloo" },
      [[
      local before = count_sockets()
      assert(dist.all_reduce(dist.ones(2 ^ 20)):min() == 6)
      assert(count_sockets() - before == 2, "a ring has two neighbours")
      dist.gather(dist.ones(100))
      local is_beside_root = dist.rank() == 1 or dist.rank() == 5
      assert(count_sockets() - before == (dist.rank() == 0 and 5 or is_beside_root and 2 or 3))
      assert(dist.all_to_all(dist.full(6, dist.rank())):sum() == 15)
      assert(count_sockets() - before == 5)
      dist.barrier() -- A rank that exits would close its peers' sockets.
    ]]
    )
  end)

  it("are made in several rounds if a rank has many peers", function()
    succeeds(
      { "-n", "11", "--backend", "gloo" },
      [[
      assert(dist.all_to_all(dist.full(11, dist.rank())):sum() == 55)
    ]]
    )
  end)

  it("are closed once their group is freed", function()
    succeeds(
      helper.join(ON_GLOO, { "--time-limit", "20" }),
      [[
      local before, group = count_sockets(), dist.new_group { 0, 1 }
      group:all_reduce(dist.ones(100))
      assert(count_sockets() == before + 1)
      dist.barrier()
      group:free()
      while count_sockets() > before do
        dist.sleep(0.001)
      end
      dist.barrier()
    ]]
    )
  end)

  it("do not pile up when groups are dropped", function()
    succeeds(
      ON_GLOO,
      [[
      local before, tensor = count_sockets(), dist.ones(100)
      collectgarbage "stop"
      for _ = 1, 130 do
        dist.new_group({ 0, 1 }):all_reduce(tensor)
        assert(count_sockets() - before <= 100)
      end
    ]]
    )
  end)

  it("use the interface that GLOO_SOCKET_IFNAME names", function()
    local code = "dist.all_reduce(dist.ones(100000))"
    succeeds(nodes.on("a,b", "--env", "GLOO_SOCKET_IFNAME=lo,nowhere0"), code)
    local run = helper.run_script(code, nodes.on("a,b", "--env", "GLOO_SOCKET_IFNAME=nowhere0"))
    assert.matches("GLOO_SOCKET_IFNAME names nowhere0", helper.expect(run, 1).stderr)
  end)
end)

describe("objects between nodes", function()
  local ALL_CALLS = [[
    local rank, last = dist.rank(), dist.world_size() - 1
    local texts = {}
    for member = 0, last do -- of uneven sizes, and one is tiny
      texts[member + 1] = make_text(member, member == 1 and 1 or 80000 * (member + 1))
    end
    local function assert_all(values)
      for index, text in ipairs(texts) do
        assert(values[index] == text)
      end
    end
    assert(dist.broadcast_object(rank == last and texts[1], { root = last }) == texts[1])
    assert_all(dist.all_gather_object(texts[rank + 1]))
    local gathered = dist.gather_object(texts[rank + 1], { root = 2 })
    assert((gathered ~= nil) == (rank == 2))
    assert_all(gathered or texts)
    assert(dist.scatter_object(rank == 1 and texts or nil, { root = 1 }) == texts[rank + 1])
    if rank == 0 then
      dist.send_object(texts[3], last)
    elseif rank == last then
      assert(dist.recv_object(0) == texts[3])
    end
  ]]

  it("move on the library if they are large", function()
    succeeds(nodes.on "a:2,b:1,c:2", [[
      assert(#dist.all_gather_object(("x"):rep(1000)) == 5 and not has_loaded_gloo())
      local before = count_sockets()
      dist.gather_object(make_text(0, 10000))
      assert(count_sockets() - before == (dist.rank() == 0 and 4 or 1))
    ]] .. ALL_CALLS)
  end)

  it("move through the gate if any rank cannot load the library", function()
    succeeds(nodes.on "a:1,b:2", [[
      if dist.rank() == 2 then
        uv.os_setenv("DISTRUN_GLOO_LIBRARY", "/nowhere/gloo.so")
      end
    ]] .. ALL_CALLS .. [[
      assert(has_loaded_gloo() == (rank ~= 2))
    ]])
  end)
end)
