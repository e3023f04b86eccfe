-- How calls on a device overlap, are ordered, and recover, on the doubles.
local doubles = require "support.doubles"
local helper = require "support.helper"
local nodes = require "support.nodes"

-- `set` changes what the doubles do from now on, on this rank.
local PRELUDE = [[
  local rank, async, t, u = dist.rank(), { async = true }, dist.ones(16), dist.ones(16)
  local function set(name, value) require("luv").os_setenv("DOUBLE_" .. name, value) end
]]

local function run(count, faults, code, ...)
  local arguments = helper.join({ "-n", count, "--timeout=20", ... }, { "-e", PRELUDE .. code })
  return helper.run(arguments, { env = doubles.env(count, faults) })
end

-- An operation that holds its stream for an hour shows what can happen beside it.
describe("while a collective runs on the device,", function()
  it("work that was queued after its call does not hold it up", function()
    doubles.need_kernels()
    local code = [[
      dist.all_reduce(t)
      u:add(1):sum()
      if rank == 1 then dist.store:get "queued" end
      local work = dist.all_reduce(t, async)
      if rank == 0 then
        set("FAULTS", "slow_stream=hang")
        u:add(1)
        dist.store:set("queued", true)
      end
      work:wait()
      dist.all_reduce(0)
      os.exit(7)]]
    helper.expect(run(2, nil, code), 7)
  end)

  local BESIDE = [[
    local first, second = dist.new_group { 0, 1 }, dist.new_group { 0, 1 }
    first:all_reduce(t) second:all_reduce(u) u:fill(1)
    set("FAULTS", "device_hangs=1")
    first:all_reduce(t, async)
    dist.sleep(0.2)
    set("FAULTS", "%s")
    print(pcall(function() return second:all_reduce(u, { timeout = 0.5 }):sum() end))
    dist.all_reduce(0)
    os.exit(7)]]

  it("another group's can finish", function()
    assert.equal(("true\t32\n"):rep(2), helper.expect(run(2, nil, BESIDE:format ""), 7).stdout)
  end)

  it("another group's waits behind it, if NCCL cannot order the two", function()
    local job = run(2, "version=22500", BESIDE:format "version=22500", "--grace=0.2")
    assert.equal(2, helper.count(helper.expect(job, 7).stdout, "call 2 of group {0%-1}, timed out"))
  end)
end)

describe("launches", function()
  it("of a ring step all run at once", function()
    local code = [[
      local function step() return dist.sendrecv(t, (rank + 1) % 4, u, (rank - 1) % 4, async) end
      step():wait()
      set("FAULTS", "in_flight=hang")
      step()
      local ffi = require "ffi"
      ffi.cdef "int fabric_count_running(void);"
      local library = ffi.load(os.getenv("DISTRUN_NCCL_LIBRARY"):gsub("libnccl.*", "libdouble.so") .. "")
      while library.fabric_count_running() < 2 do dist.sleep(0.001) end
      dist.all_reduce(0)
      os.exit(7)]]
    helper.expect(run(4, nil, code), 7)
  end)

  it("pass over a call whose other member waits for them", function()
    local code = [[
      local first, second = dist.new_group { 0, 1 }, dist.new_group { 0, 1 }
      local work = rank == 0 and first:all_reduce(t, async)
      assert(second:all_reduce(u):sum() == 32)
      assert((work and work:wait() or first:all_reduce(t)):sum() == 32)]]
    helper.expect(run(2, nil, code), 0)
  end)

  it("in different orders break a rule of the double", function()
    local code = [[
      local groups = { dist.new_group { 0, 1 }, dist.new_group { 0, 1 } }
      for _, group in ipairs(groups) do group:all_reduce(t) end
      groups[rank + 1]:all_reduce(t, async)
      groups[2 - rank]:all_reduce(u, async):wait()]]
    helper.expect(run(2, nil, code), 0)
    helper.expect(run(2, nil, code, "--checks=behind"), 70, "in different orders")
  end)

  it("wait while another communicator is being destroyed", function()
    local code = [[
      local group = dist.new_group { 0, 1 }
      group:all_reduce(t)
      group:free()
      dist.sleep(0.05)
      dist.all_reduce(t)]]
    helper.expect(run(2, "slow_destroy=150", code), 0)
  end)

  it("find memory to connect with, though the cache had it all", function()
    helper.expect(run(2, nil, "dist.empty(2 ^ 28 - 2 ^ 12):free() dist.all_reduce(t)"), 0)
  end)

  it("between nodes follow one exchange, or none with checks behind", function()
    local code = PRELUDE
      .. [[
      local function count_messages()
        for line in io.popen(("ss -tinHp | grep -A1 'pid=%d,'"):format(require("luv").os_getpid())):lines() do
          if line:find "data_segs_out" then return line:match "data_segs_out:(%d+)" end
        end
      end
      dist.all_reduce(t)
      local before = count_messages()
      for _ = 1, 100 do dist.all_reduce(t) end
      dist.synchronize()
      print(math.floor((count_messages() - before) / 100 + 0.5))
      dist.store:add("counted", 1) -- The socket closes once either rank ends.
      repeat dist.sleep(0.01) until dist.store:add("counted", 0) == 2]]
    for checks, each in pairs { before = "2\n", behind = "0\n" } do -- The other follows the call.
      local start, jobs = nodes.meeting(2), {}
      for node = 0, 1 do
        local env = doubles.env(2, nil, { CUDA_VISIBLE_DEVICES = node })
        jobs[node] = start(node, { "--checks", checks, "-e", code }, { env = env })
      end
      assert.same(
        { each, each },
        { helper.expect(jobs[0]:finish(), 0).stdout, jobs[1]:finish().stdout }
      )
    end
  end)
end)

describe("with checks behind, a call on a device", function()
  local function behind(count, code, ...)
    return run(count, nil, "dist.all_reduce(t) t:fill(1) " .. code, "--checks=behind", ...)
  end

  it("is only queued", function()
    doubles.need_kernels()
    local code = [[
      if rank == 1 then dist.store:get "queued" end
      local works = {}
      for i = 1, 100 do
        works[i] = dist.all_reduce(i % 2 == 0 and t or u, { async = i % 2 == 1 })
        t:mul(i % 2 == 0 and 0.5 or 1)
      end
      dist.store:set("queued", true)
      assert(t:sum() == 16 and works[99]:wait():max() == 2 ^ 50)]]
    helper.expect(behind(2, code), 0)
  end)

  it("that differs ends the job, and nothing is saved", function()
    helper.in_folder(function(folder)
      local code = "pcall(dist.save, '%s/x', { t = dist.all_reduce(dist.ones(8 + rank)) })"
      helper.expect(behind(2, code:format(folder)), 1, "disagree on call 2 of group world")
      assert.is_nil(helper.read(folder .. "/x"))
    end)
  end)

  it("fails the read that waits for it, and names its line", function()
    local code = [[
      if rank == 1 then dist.store:get "failed" dist.reset() return end
      dist.all_reduce(t, { timeout = 0.2 })
      local _, failure = pcall(t.sum, t)
      print(failure.kind, failure.ranks[1], failure.location)
      dist.store:set("failed", true)
      dist.reset()]]
    assert.equal("timeout\t1\t(command line):4\n", helper.expect(behind(2, code), 0).stdout)
  end)

  it("fails a handler's save too, if that runs while a read waits", function()
    helper.in_folder(function(folder)
      local code = [[
        local pid = dist.broadcast_object(require("luv").os_getpid())
        dist.on_signal("USR1", function() dist.save("%s/x", { t = t }) end)
        if rank == 0 then dist.all_reduce(t, { timeout = 0.4 }):sum() end
        dist.sleep(0.1)
        require("luv").kill(pid, "sigusr1")
        dist.sleep(60)]]
      helper.expect(behind(2, code:format(folder)), 1, "waiting for rank 1")
      assert.is_nil(helper.read(folder .. "/x"))
    end)
  end)

  -- Rank 0 is in both groups.
  local TWO_GROUPS = [[
    local first, second = dist.new_group { 0, 1 }, dist.new_group { 0, 2 }
    local function step()
      t:fill(1)
      if first then first:all_reduce(t) end
      if second then second:all_reduce(t) end
      return t:max()
    end
    step()
    dist.barrier()
  ]]

  it("fails for all members if it follows one that has failed", function()
    local code = TWO_GROUPS
      .. [[
      if rank == 1 then dist.sleep(0.2) os.exit(9) end
      local _, failure = pcall(step)
      print(failure.kind, failure.ranks[1], dist.shrink():all_reduce(u):max())]]
    assert.equal(
      ("peer_failed\t1\t2\n"):rep(2),
      helper.expect(behind(3, code, "--keep-going"), 9).stdout
    )
  end)

  it("is not aborted while it is behind a call that is only late", function()
    local code = TWO_GROUPS
      .. [[
      if rank == 2 then dist.sleep(0.1) os.exit(9) end
      dist.sleep(rank * 0.7)
      print(rank, (pcall(step)), dist.shrink():all_reduce(u):max())]]
    local job = helper.expect(behind(3, code, "--keep-going", "--grace=0.3"), 9)
    assert.same({ "0\tfalse\t2", "1\ttrue\t2" }, helper.sorted_lines(job.stdout))
  end)

  it("that fails behind an async one does not hide that one's deadlock with a shrink", function()
    local code = TWO_GROUPS
      .. [[
      if rank == 2 then dist.sleep(0.3) os.exit(9) end
      if rank == 0 then
        local earlier, later = first:all_reduce(t, async), second:all_reduce(u, async)
        print(select(2, pcall(later.wait, later)).kind, select(2, pcall(earlier.wait, earlier)).kind)
      end
      assert(dist.shrink():all_reduce(u:fill(1)):max() == 2)]]
    local job = helper.expect(behind(3, code, "--keep-going"), 9)
    assert.equal("peer_failed\tdeadlock\n", job.stdout)
  end)

  it("blames the rank that holds up an earlier call of a member", function()
    local code = TWO_GROUPS
      .. [[
      if rank == 1 then dist.sleep(60) elseif rank == 0 then step() end
      second:all_reduce(t, { timeout = 0.5 }):sum()]]
    helper.expect(behind(3, code), 1, "waiting for rank 0, held up by rank 1")
  end)

  it("does not time out because of the calls before it", function()
    local code = [[
      set("COLLECTIVE_MS", "10")
      for _ = 1, 80 do dist.all_reduce(t, { op = "max", timeout = 0.5 }) end
      assert(dist.sendrecv(t, 1 - rank, u, 1 - rank, { timeout = 0.5 }):sum() == 16)]]
    helper.expect(behind(2, code), 0)
  end)

  it("is cancelled by a shrink if it is async, whatever its group", function()
    local code = TWO_GROUPS
      .. [[
      if rank == 2 then os.exit(9) end
      local work = rank == 0 and first:all_reduce(t, async)
      assert(dist.shrink():all_reduce(u):max() == 2)
      if work then print(select(2, pcall(work.wait, work)).kind) end]]
    assert.equal("interrupted\n", helper.expect(behind(3, code, "--keep-going"), 9).stdout)
  end)

  it("still times out while a send to oneself waits for it", function()
    local code =
      "if rank == 1 then dist.sleep(60) end dist.all_reduce(t, { timeout = 0.2 }) dist.sendrecv(t, 0, u, 0)"
    helper.expect(behind(2, code), 1, "waiting for rank 1")
  end)

  it("gets a warning if a reset drops its failure unseen", function()
    local code = [[
      if rank == 0 then dist.all_reduce(t, { timeout = 0.1 }) else dist.sleep(0.4) end
      dist.reset()]]
    helper.expect(behind(2, code), 0, "a queued call has failed", "waiting for rank 1")
  end)

  it("is waited for as the script ends, and can be part of a deadlock", function()
    helper.expect(behind(2, "if rank == 0 then dist.all_reduce(t) end"), 1, "needs rank 1")
    local code = "if rank == 0 then dist.all_reduce(t):sum() else dist.recv_object(0) end"
    helper.expect(behind(2, code), 1, "deadlock: ranks 0-1")
  end)
end)

describe("a rank that hangs", function()
  it("in a ring is named with its peer, and not the rank that waits for a turn", function()
    local code = "dist.sendrecv(t, (rank + 1) % 3, u, (rank - 1) % 3, { timeout = 0.5 })"
    local job = helper.expect(run(3, "first_use=hang@1", code, "--grace=0.5"), 1)
    local blamed = job.stderr:match "job failed: [^\n]* waiting for ([^\n]*)"
    assert.is_true(blamed == "ranks 0-1" or blamed == "ranks 1-2", job.stderr)
  end)

  it("as it makes a communicator's id still times out", function()
    local code = "print(select(2, pcall(dist.all_reduce, t, { timeout = 0.3 })).ranks[1])"
    assert.equal("0\n0\n", helper.expect(run(2, "ncclGetUniqueId=hang@0", code), 0).stdout)
  end)
end)

describe("the survivors of a rank", function()
  -- For each stage: what all ranks do first, and the fault of rank 1.
  local STAGES = {
    connecting = { "", "ncclCommInitRank" },
    ["at the first use of an algorithm"] = { "dist.all_reduce(t, { op = 'max' })", "first_use" },
    ["in flight"] = { "dist.all_reduce(t)", "in_flight" },
  }
  local CODE = [[
    %s
    if rank == 1 then set("FAULTS", "%s") end
    local _, failure = pcall(function() return dist.all_reduce(t:add(0), { timeout = 1 }):sum() end)
    if rank == 1 then os.exit(9) end
    print(failure.kind, table.concat(failure.ranks, ","), dist.shrink():all_reduce(u):max())]]

  for stage, case in pairs(STAGES) do
    for _, checks in ipairs { "before", "behind" } do
      it(("that is killed %s go on, with checks %s"):format(stage, checks), function()
        local code = CODE:format(case[1], case[2] .. "=kill slow_death=300")
        local job = run(3, nil, code, "--keep-going", "--checks", checks)
        helper.expect(job, 137, "job failed: rank 1 was killed")
        assert.equal(("peer_failed\t1\t2\n"):rep(2), job.stdout)
      end)
    end
  end

  -- A rank that is stuck in a kernel looks like its peers, until it turns out that it cannot abort.
  for stage, case in pairs {
    connecting = { "", "ncclCommInitRank=hang" },
    ["at the first use of an algorithm"] = {
      "dist.all_reduce(t, { op = 'max' })",
      "first_use=hang",
    },
    ["in the kernel before"] = { "dist.all_reduce(t)", "slow_stream=hang" },
    ["in flight"] = { "dist.all_reduce(t)", "in_flight=hang", "0,1,2" },
  } do
    it("that hangs " .. stage .. " go on", function()
      if stage == "in the kernel before" then
        doubles.need_kernels()
      end
      local job = run(3, nil, CODE:format(case[1], case[2]), "--keep-going", "--grace=0.3")
      assert.equal(("timeout\t%s\t2\n"):format(case[3] or 1):rep(2), job.stdout)
      assert.matches(
        case[1] == "" and "rank 1 exited" or "timed out after 1 s waiting for rank 1\n",
        job.stderr
      )
    end)
  end

  it("can catch a timeout in a blocking communicator's first use, and reset", function()
    local code = [[
      dist.all_reduce(t, { op = "max" })
      if rank == 1 then set("FAULTS", "ncclAllReduce=0") end
      assert(select(2, pcall(dist.all_reduce, t, { timeout = 1 })).kind == "timeout")
      set("FAULTS", "")
      dist.reset()
      assert(dist.all_reduce(u):sum() == 32)]]
    helper.expect(run(2, nil, code), 0)
  end)

  it("abort the calls of two groups together", function()
    local code = [[
      local first, second = dist.new_group { 0, 1 }, dist.new_group { 0, 1 }
      first:all_reduce(t) second:all_reduce(u)
      set("FAULTS", "device_hangs=1")
      local works = { first:all_reduce(t, async), second:all_reduce(u, async) }
      dist.sleep(0.1)
      if rank == 1 then os.exit(9) end
      for _, work in ipairs(works) do print(select(2, pcall(work.wait, work)).kind) end]]
    assert.equal(("peer_failed\n"):rep(2), run(2, nil, code, "--keep-going").stdout)
  end)

  for fault, status in pairs { kill = 137, hang = 0 } do
    it("that meets a " .. fault .. " while closing go on", function()
      local code = [[
        local group = dist.new_group { 0, 1, 2 }
        group:all_reduce(t)
        group:free()
        if rank ~= 1 then print(dist.new_group({ 0, 2 }):all_reduce(u):max()) end]]
      local job = run(3, "ncclCommFinalize=" .. fault .. "@1", code, "--keep-going")
      assert.equal("2\n2\n", helper.expect(job, status).stdout)
    end)
  end
end)

describe("an error of NCCL", function()
  it("that a peer may have caused blames no single rank", function()
    local job =
      run(2, "async_error=6@1", "print(unpack(select(2, pcall(dist.all_reduce, t)).ranks))")
    assert.equal(("0\t1\n"):rep(2), job.stdout)
  end)

  it("is not given the text of an earlier one", function()
    local code = [[
      assert(select(2, pcall(dist.all_reduce, t)):find "Duplicate GPU")
      set("FAULTS", "ncclAllReduce=3")
      dist.new_group({ rank }):all_reduce(t)]]
    local job = helper.run(
      { "-n2", "-e", "dist.set_device(0) " .. PRELUDE .. code },
      { env = doubles.env(2) }
    )
    assert.matches("ncclAllReduce failed: an error of the double\n", job.stderr)
  end)
end)

it("a wait for a device that is stuck has the default timeout", function()
  for _, wait in ipairs { "dist.synchronize()", "t:sum()", "dist.barrier()" } do
    local job = run(1, "slow_stream=hang", wait, "--timeout=0.1")
    helper.expect(job, 1, "the device has not finished its work after 0.1 s")
  end
end)
