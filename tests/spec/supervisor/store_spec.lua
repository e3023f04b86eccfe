-- Tests the gets of the job's store: large values, polling, and keys that nobody can set any more.
local helper = require "support.helper"
local nodes = require "support.nodes"

local LAYOUTS = {
  ["one node"] = { "-n", "3" },
  ["two nodes"] = nodes.on "a:1,b:2",
}

for layout, options in pairs(LAYOUTS) do
  local function run(code, ...)
    local script = "local rank, store = dist.rank(), dist.store " .. code
    return helper.run(helper.join(options, { ... }, { "-e", script }))
  end

  describe("a get on " .. layout, function()
    it("gives one whole version of a large value that is being replaced", function()
      local job = run [[
        local function version(n) return ("%d."):format(n % 10):rep(300000 + n % 10) end
        for n = 1, 30 do
          if rank == 0 then store:set("large", version(n)) end
          local value = store:get "large"
          assert(value == version(tonumber(value:sub(1, 1))))
        end]]
      helper.expect(job, 0)
    end)

    it("can poll with a timeout that is shorter than a round trip", function()
      local job = run [[
        for _ = 1, 200 do
          assert(select(2, pcall(store.get, store, "key", { timeout = 1e-9 })).kind == "timeout")
        end
        dist.barrier()
        dist.run_on_rank0(store.set, store, "key", ("x"):rep(1e6))
        assert(#store:get("key", { timeout = 1e-9 }) == 1e6)]]
      helper.expect(job, 0)
    end)

    for kind, status in pairs { peer_exited = 0, peer_failed = 9 } do
      it("fails with " .. kind .. " once no rank is left to set its key", function()
        local code = [[
          if rank == 2 then os.exit(%d) end
          local _, failure = pcall(store.get, store, "key " .. rank)
          print(failure.kind, unpack(failure.ranks))]]
        local job = run(code:format(status), "--keep-going")
        assert.equal((kind .. "\t2\n"):rep(2), job.stdout, job.stderr)
      end)
    end

    it("goes on while a rank with a timeout of its own may still set the key", function()
      local job = run [[
        if rank == 1 then
          assert(select(2, pcall(store.get, store, "other", { timeout = 0.4 })).kind == "timeout")
          store:set("key", 7)
        elseif rank == 0 then
          assert(store:get "key" == 7)
        end]]
      helper.expect(job, 0)
    end)
  end)
end

it("a signal handler of the last rank can set the key that it waits for", function()
  local code = [[
    if dist.rank() == 0 then
      dist.on_signal("USR1", function() dist.store:set("key", 7) end)
      print(dist.store:get "key")
    end]]
  local job = helper.start_code(2, code, "--notice=400ms"):expect("store:get has", 1, "stderr")
  assert.equal("7\n", helper.expect(job:signal("sigusr1"):finish(), 0).stdout)
end)
