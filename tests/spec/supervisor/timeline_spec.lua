-- --trace
local dist = require "distrun"
local helper = require "support.helper"

-- Gives the events by phase.
local function trace(status, count, code, ...)
  local arguments, events = { ... }, { X = {}, b = {}, e = {}, M = {} }
  helper.in_folder(function(folder)
    local script =
      helper.write(folder .. '/"odd\\\255.lua', 'local dist = require "distrun" ' .. code)
    table.insert(arguments, "--trace=" .. folder .. "/trace.json")
    table.insert(arguments, count and "--nproc=" .. count or "--")
    table.insert(arguments, script)
    helper.expect(helper.run(arguments), status)
    for _, event in ipairs(dist.json.decode(helper.read(folder .. "/trace.json")).traceEvents) do
      table.insert(events[event.ph], event)
    end
  end)
  return events
end

describe("--trace", function()
  it("has every call of every rank, in order, however many", function()
    local events, seen, ends = trace(0, 3, "for _ = 1, 10000 do dist.all_reduce(1) end"), {}, {}
    for _, event in ipairs(events.X) do
      seen[event.pid] = (seen[event.pid] or 0) + 1
      assert(event.args.number == seen[event.pid] and event.ts >= (ends[event.pid] or 0) - 0.01)
      ends[event.pid] = event.ts + event.dur
    end
    assert.same({ [0] = 10000, 10000, 10000 }, seen)
    local first = events.X[1]
    assert.same(
      { "all_reduce", "all_reduce(1 x f64, sum)", "world" },
      { first.name, first.args.call, first.args.group }
    )
    assert.matches('/"odd\\?.lua:1', first.args.location, 1, true)
  end)

  it("shows who waited, and async work from its start to its end", function()
    local events = trace(
      0,
      2,
      [[
      dist.barrier()
      local work = dist.all_reduce(dist.ones(4), { async = true })
      repeat dist.sleep(0.01) until work:done()]],
      "--inject=rank=1,call=2,action=delay,seconds=0.3"
    )
    assert.same({ 2, 2, 2 }, { #events.X, #events.b, #events.e })
    local latest_start = math.max(events.b[1].ts, events.b[2].ts)
    for i, last in ipairs(events.e) do
      assert.is_true(last.id == events.b[i].id and last.ts >= latest_start)
    end
  end)

  it("is whole after a kill, with the calls that failed or never ended", function()
    local code = [[
      dist.barrier()
      if dist.rank() == 2 then dist.sleep(0.1) os.exit(3) end
      if dist.rank() == 1 then dist.recv(dist.ones(1), 3) elseif dist.rank() == 3 then dist.sleep(100) end
      dist.barrier()]]
    local failures = {}
    for _, event in ipairs(trace(3, 4, code).X) do
      failures[event.pid] = event.args.failure
    end
    assert.same({ [0] = "peer_failed", "unfinished" }, failures)
  end)

  it("takes in restarts, and a singleton's spawns", function()
    assert.equal(4, #trace(1, 2, "dist.barrier() error 'no'", "--max-restarts=1").X)
    local code = "dist.barrier() for _ = 1, 2 do dist.spawn(dist.barrier, { nprocs = 3 }) end"
    assert.equal(7, #trace(0, nil, code).X)
  end)

  it("fails when it cannot be written", function()
    helper.expect(helper.run_code(2, "", "--trace=/dev/full"), 2, "cannot write /dev/full")
  end)
end)
