-- A short run of scripts/stress, and jobs that are long, large or short of something.
local dist = require "distrun"
local helper = require "support.helper"

describe("the stress test", function()
  for name, case in pairs { ["one node"] = { 30 }, ["several nodes"] = { 15, "nodes" } } do
    it("finds nothing in a short run on " .. name, function()
      local count = os.getenv "ASAN_OPTIONS" and 6 or case[1]
      local run = helper.run(
        helper.join(
          helper.words "--timeout=0 --notice=0 -n 3 tests/stress.lua",
          { count, 1, case[2] }
        )
      )
      assert.equal(
        ("%d faulty and %d healthy jobs, of which 0 ended wrongly\n"):format(count, count),
        run.stdout
      )
    end)
  end
end)

describe("a long job #unsanitized", function()
  local function grows_nothing(rounds, round)
    helper.on_ranks(2, function()
      local uv = require "luv"
      local function measure()
        collectgarbage()
        local descriptors = 0
        for _ in uv.fs_scandir_next, uv.fs_scandir "/proc/self/fd" do
          descriptors = descriptors + 1
        end
        return uv.resident_set_memory(), descriptors
      end
      local memory, descriptors
      for i = 1, rounds * 1.1 do
        round(i)
        if i == rounds / 10 then
          memory, descriptors = measure()
        end
      end
      local memory_after, descriptors_after = measure()
      assert(descriptors_after == descriptors, "descriptors have leaked")
      assert(memory_after - memory < 2 ^ 20, ("%d bytes have leaked"):format(memory_after - memory))
    end)
  end

  it("grows nothing in a million collectives", function()
    local t
    grows_nothing(1e6, function(i)
      t = t or dist.zeros(64)
      local work = dist.all_reduce(t, { async = i % 100 == 0 })
      return work ~= t and work:wait()
    end)
  end)

  it("grows nothing in 10,000 groups", function()
    grows_nothing(1e4, function(i)
      local group = i % 2 == 0 and dist.new_group { 0, 1 } or dist.split(0)
      group:barrier()
      group:sendrecv(dist.ones(1), 1 - dist.rank(), dist.ones(1), 1 - dist.rank())
      group:free()
    end)
  end)
end)

describe("a job #unsanitized", function()
  it("runs 256 ranks under a soft limit of 1,024 descriptors", function()
    local run =
      helper.shell [[ulimit -Sn 1024; "$0" -n 256 -e 'print(dist.all_reduce(dist.ones(4096)):max())']]
    assert.equal(("256\n"):rep(256), helper.expect(run, 0).stdout)
  end)

  for name, code in pairs {
    tensors = "local all = {} while true do all[#all + 1] = dist.ones(2 ^ 22) end",
    strings = "local all = {} while true do all[#all + 1] = ('x'):rep(2 ^ 24 + #all) end",
  } do
    it("names memory as the cause when its " .. name .. " meet a cap", function()
      local run =
        helper.shell([[ulimit -v 500000; "$0" -n 2 -e "$CODE"]], { env = { CODE = code } })
      assert.matches("^distrun: job failed: [^\n]*memory", helper.expect(run, 1).stderr)
    end)
  end

  it("warns once, and goes on, when the disk of --log-dir fills", function()
    helper.need_namespaces()
    helper.in_folder(function(folder)
      local command = [[unshare -Urm sh -c 'mount -t tmpfs -o size=64k none "$1" &&
        for run in 1 2; do "$0" -n 2 --log-dir "$1/$run" -e "for i = 1, 1e5 do print(1) end" || exit; done
        ' "$0" "$FOLDER"]]
      local run = helper.expect(helper.shell(command, { env = { FOLDER = folder } }), 0)
      assert.equal(4e5, helper.count(run.stdout, "1\n"))
      local warning =
        "distrun: warning: cannot write [^\n]*/rank%-%d.log: No space left on device; [^\n]*\n"
      assert.matches("^" .. warning:rep(2) .. "$", run.stderr)
    end)
  end)
end)
