-- Tests the command `distrun bench` and the module distrun.bench. No test here depends on how fast anything is.
local bench = require "distrun.bench"
local dist = require "distrun"
local doubles = require "support.doubles"
local helper = require "support.helper"
local lists = require "distrun.util.lists"
local native = require "distrun.native"
local nodes = require "support.nodes"
local raises = require "support.raises"

local column = lists.pluck
local words = helper.words

-- Runs `distrun bench`. The result's `report` is the decoded JSON, or false if the command wrote none.
local function run(text, env)
  local job =
    helper.shell(('set -o pipefail; "$0" bench %s --json - | cat'):format(text), { env = env })
  job.report = job.stdout ~= "" and dist.json.decode(job.stdout)
  return job
end

describe("distrun bench", function()
  for name, setting in pairs {
    shm = { flags = "-n 3" },
    ["shm on 9 ranks"] = { flags = "-n 9" },
    nccl = { flags = "", env = doubles.env(3) },
  } do
    for _, mode in ipairs { "", "--in-place --root 2", "--rewrite" } do
      it(("finds every collective, dtype and op right on %s %s"):format(name, mode), function()
        local kinds = mode == "" and "-d all -o all" or "-d half"
        local job = run(
          ("all -b 24 -e 40K -f 1500 --iters 2 -w 0 %s %s %s"):format(kinds, setting.flags, mode),
          setting.env
        )
        local seen = {}
        for _, row in ipairs(helper.expect(job, 0).report.rows) do
          assert.is_true(
            row.wrong == 0 and row.time_us > 0 and row.p99_us >= row.p50_us and row.iters == 2
          )
          assert.equal(
            name == "nccl" and row.bytes > 0 and not row.op:find "^send",
            row.gate_us ~= nil
          )
          if row.op ~= seen[#seen] then
            seen[#seen + 1] = row.op
          end
        end
        assert.equal(11, #seen)
      end)
    end
  end

  it("defines sizes and bandwidths as nccl-tests does", function()
    local rows = helper.expect(run "all -n 3 -b 1k -e 1KiB --iters 1", 0).report.rows
    assert.same(
      { 1024, 1024, 1024, 1008, 1008, 1008, 1008, 1008, 1024, 1024, 0 },
      column(rows, "bytes")
    )
    assert.same({ 256, 256, 256, 84, 84, 84, 84, 84, 256, 256, 0 }, column(rows, "count"))
    for i, factor in ipairs { 4 / 3, 1, 1, 2 / 3, 2 / 3, 2 / 3, 2 / 3, 2 / 3, 1, 1, 1 } do
      assert.is_near(rows[i].bytes / rows[i].time_us / 1e3, rows[i].algbw, 1e-9)
      assert.is_near(rows[i].algbw * factor, rows[i].busbw, 1e-9)
    end
    assert.same(
      { 1024, 1536, 2048 },
      column(run("-b 1K -e 2K -i 0.5K --iters 1").report.rows, "bytes")
    )
  end)

  it("has a rank for each core or device", function()
    assert.equal(native.usable_cores(), run("barrier --iters 1").report.system.world_size)
    assert.equal(5, run("barrier --iters 1", doubles.env(5)).report.system.world_size)
  end)

  it("shows an injected corruption as wrong, and fails", function()
    for _, fault in ipairs { "rank=1,action=corrupt", "rank=0,call=1,action=corrupt" } do
      local job = run("all_reduce -n 2 -b 64 -e 64 --iters 1 -w 0 --inject " .. fault)
      assert.same(
        { 1 },
        column(
          helper.expect(job, 1, "all_reduce 64 B f32 gave 1 wrong element", "FAILED").report.rows,
          "wrong"
        )
      )
    end
    local job =
      run "all -n 2 -b 64 -e 64 -o avg -d bf16 --iters 1 --inject rank=0,action=corrupt --inject rank=1,action=corrupt"
    for _, row in ipairs(job.report.rows) do
      assert.equal(row.op ~= "barrier", row.wrong > 0, row.op)
    end
  end)

  for name, env in pairs { shm = {}, nccl = doubles.env(4) } do
    it("names a delayed rank as the slowest on " .. name, function()
      local job = run(
        "all_reduce broadcast barrier -n 4 -b 1K -e 1K --iters 5 -w 1 --inject rank=2,action=delay,seconds=20ms",
        env
      )
      assert.same({ 2, 2, 2 }, column(helper.expect(job, 0).report.rows, "slowest_rank"))
    end)
  end

  it("saves CSV and a plot, and prints a table", function()
    helper.in_folder(function(folder)
      local job = helper.run(
        words "bench broadcast barrier -n 2 -e 32 --iters 3 --csv a.csv --plot a.svg",
        { cwd = folder }
      )
      assert.matches(
        "# +size +count +type +redop +root +time +algbw +busbw +#wrong.*\n +32 +8 +f32 +none +0 ",
        helper.expect(job, 0).stdout
      )
      assert.matches(
        "^op,bytes,count,dtype,time_us,[^\n]*\nbroadcast,8,2,f32,",
        helper.read(folder .. "/a.csv")
      )
      local drawing = require("pl.xml").parse(helper.read(folder .. "/a.svg"), false, true)
      assert.equal(6, #drawing:get_elements_with_name "circle")
    end)
  end)

  it("marks the rows that did not use the library", function()
    helper.in_folder(function(folder)
      local sweep = words "all_reduce barrier -b 8 -e 1M -f 131072 --iters 2 --json a.json"
      local job = helper.run(helper.join({ "bench" }, nodes.on "a,b", sweep), { cwd = folder })
      assert.matches(
        "\n +8 [^\n]* %*\n +1048576 [^\n]*%d\n.*\n# %* This row did not use the backend's library",
        helper.expect(job, 0).stdout
      )
      local report = dist.json.decode(helper.read(folder .. "/a.json"))
      assert.equal(1, report.version)
      assert.same({ false, true, false }, column(report.rows, "used_library"))
    end)
    assert.is_nil(run("-n 2 -e 8 --iters 2").report.rows[1].used_library)
  end)

  it("shows rows as they come, and keeps them on Ctrl-C", function()
    helper.in_folder(function(folder)
      local job = helper.start(words "bench -n 2 --duration 300ms --json a.json", { cwd = folder })
      helper.expect(job:expect("f32"):signal("sigint"):finish(), 130)
      local report = dist.json.decode(helper.read(folder .. "/a.json"))
      assert.same({ false, helper.count(job.stdout, "f32") }, { report.complete, #report.rows })
      assert.matches("Cut short after %d+ of 24 rows", job.stdout)
    end)
  end)

  it("compares with the baseline after Ctrl-C only if every row was measured", function()
    helper.in_folder(function(folder)
      helper.write(folder .. "/base.json", run("-n 2 --iters 1").stdout)
      local function interrupt(flags)
        local command = "bench -n 2 --baseline base.json --tolerance 1e15% --json a.json " .. flags
        local job = helper.start(words(command), { cwd = folder })
        helper.expect(job:expect("f32"):signal("sigint"):finish(), 130)
        return dist.json.decode(helper.read(folder .. "/a.json"))
      end
      assert.is_nil(interrupt("--duration 300ms").baseline)
      assert.equal(1, interrupt("-e 8 --iters 1 --cycles 0").baseline.compared)
    end)
  end)

  it("shows progress on a terminal", function()
    local job = helper.shell [[script -qec "'$0' bench -n 2 -e 16 --iters 1" /dev/null]]
    assert.matches("2 of 2: all_reduce 16 B f32", job.stdout, 1, true)
  end)

  it("exits with 3 and names the rows that miss a gate", function()
    local COMMAND = "-n 2 -b 1K -e 2K --iters 1 "
    helper.expect(
      run(COMMAND .. "--min-busbw 1e6"),
      3,
      "all_reduce 1 KiB f32 has a busbw",
      "all_reduce 2 KiB f32 has"
    )
    helper.in_folder(function(folder)
      local report = run(COMMAND .. "--min-busbw 1e-9").report
      local path = folder .. "/base.json"
      -- The first row cannot miss its baseline, and the second row cannot meet it.
      for i, time in ipairs { 1e9, 1e-6 } do
        report.rows[i].time_us = time
        report.rows[i].busbw = nil
      end
      -- The file has a byte order mark and carriage returns, as after an edit on Windows.
      helper.write(
        path,
        "\239\187\191" .. dist.json.encode(report, { indent = 1 }):gsub("\n", "\r\n")
      )
      local job = helper.expect(
        run(COMMAND .. "--baseline " .. path),
        3,
        "all_reduce 2 KiB f32 is",
        "slower than the baseline"
      )
      assert.equal(1, helper.count(job.stderr, "distrun: "))
      helper.expect(run(COMMAND .. "--tolerance 1e15% --baseline " .. path), 0)
    end)
  end)

  it("measures a suspect row again, and records the comparison even on a pass", function()
    helper.in_folder(function(folder)
      local COMMAND = "barrier -n 2 -w 0 --iters 1 "
      local report = run(COMMAND).report
      report.rows[1].time_us = 1e5
      local path = helper.write(folder .. "/base.json", dist.json.encode(report))
      local job =
        run(COMMAND .. "--inject rank=1,call=2,action=delay,seconds=0.3 --baseline " .. path)
      helper.expect(job, 0, "1 rows compared by time, 1 measured again, 0 slower by over 5%")
      local row = job.report.rows[1]
      assert.same(
        { 1e5, false, 0 },
        { row.baseline_us, row.is_regression, job.report.baseline.regressions }
      )
    end)
  end)

  it("warns of another layout, and goes on by bus bandwidth without a host", function()
    helper.in_folder(function(folder)
      local function on(hosts, flags)
        return run(
          table.concat(nodes.on(hosts), " ") .. " all_gather -b 1K -e 1K --iters 1 " .. flags
        )
      end
      local path = helper.write(folder .. "/base.json", on("a:1,b:1,c:1", "").stdout)
      local gate = "--tolerance 1e9% --baseline " .. path
      helper.expect(
        on("a:2,b:1", "-n 3 " .. gate),
        0,
        "it had 3 ranks on 3 node(s), and this run has 3 on 2"
      )
      local report = helper.expect(on("a:1,b:1", gate), 0, "so bus bandwidths are compared").report
      assert.same({ "busbw", 1024 }, { report.baseline.by, report.rows[1].bytes })
      assert.is_near(
        dist.json.decode(helper.read(path)).rows[1].busbw,
        report.rows[1].baseline_busbw,
        1e-9
      )
    end)
  end)

  it("runs in all rails at once, and keeps the slowest of its cycles", function()
    local flags = " -n 4 alltoallv -b 1K -e 1K --iters 2 --split rail --cycles 3"
    local job = helper.expect(run(table.concat(nodes.on "a:2,b:2", " ") .. flags), 0)
    local row = job.report.rows[1]
    assert.same({ 1, 3, 128, "rail" }, { #job.report.rows, row.cycles, row.count, row.split })
    assert.equal(3, helper.count(job.stderr, " f32 "))
  end)

  it("reads a baseline of format version 1", function()
    helper.expect(
      run "-n 2 -b 1K -e 1K --iters 1 --tolerance 1e9% --baseline tests/release/formats/bench-1.json",
      0
    )
  end)

  for text, message in pairs {
    ['{"version": 1, "rows": ['] = "is not JSON",
    [""] = "is not JSON",
    ["[1]"] = "is not the JSON of a benchmark",
    ['{"version": 2, "rows": []}'] = "has format version 2",
    ['{"version": 1, "rows": [{"op": "send", "dtype": "f32", "bytes": 8, "time_us": "1"}]}'] = "is damaged: row 1",
    ['{"version": 1, "rows": [{"op": "send", "dtype": "f32", "bytes": 8, "time_us": 1}]}'] = "has no row that is comparable",
    ['{"version": 1, "system": {"world_size": 8}, "rows": []}'] = "its world size is 8, and this run's is 2",
  } do
    it("refuses a baseline that " .. message .. ": " .. text, function()
      helper.in_folder(function(folder)
        local job = run("-n 2 --baseline " .. helper.write(folder .. "/base.json", text))
        assert.is_false(helper.expect(job, 2, message).report)
      end)
    end)
  end

  for text, message in pairs {
    ["all_reduse"] = "did you mean 'all_reduce'?",
    ["-b 1X"] = "-b must be bytes, or a size",
    ["-b 2K -e 1K"] = "the sizes must rise",
    ["-f 1"] = "the factor must be a number above 1",
    ["-e 1G -i 1"] = "the limit of 10000 sizes",
    ["-d f8"] = "unknown dtype 'f8'",
    ["-d int32 -o avg"] = "avg is not defined for i32",
    ["broadcast -n 2 -r 2"] = "root must be a rank from 0 to 1",
    ["send -n 1"] = "send needs at least 2 ranks",
    ["--plot /no/such/a.svg"] = "cannot write /no/such/a.svg: no such file",
    ["--baseline /no/such.json"] = "cannot read the baseline /no/such.json",
    ["--baseline a.json --tolerance 5"] = "--tolerance must be a percentage",
    ["barrier --min-busbw 1"] = "a barrier has no bandwidth",
    ["--iter 3"] = "did you mean '--iters'?",
  } do
    it("refuses " .. text, function()
      helper.expect(run(text), 2, message)
    end)
  end
end)

describe("distrun.bench", function()
  it("lists sizes", function()
    assert.same({ 1024, 4096, 16384 }, bench.sizes("1K", "32KiB", 4))
    raises.misuse("a size must be bytes", bench.sizes, "1K", "big")
  end)

  it("runs on a group, whose first rank alone prints and saves", function()
    helper.in_folder(function(folder)
      local job = helper.run({
        "-n",
        "3",
        "--tag",
        "-e",
        [[
        local group = dist.new_group { 1, 2 }
        if not group then return end
        local report = require("distrun.bench").run { ops = "all_gather", sizes = { "1K" }, dtype = "bf16", group = group, iters = 2 }
        local times = group:all_gather_object(report.rows[1].time_us)
        assert(times[1] == times[2] and report.system.world_size == 2)
        report:print() report:save(dist.rank() .. ".json") assert(report:compare(dist.rank() .. ".json")) group:barrier()
        assert(report:compare "1.json")
        report.rows[1].time_us = times[1] * 1.2
        local ok, regressions = report:compare("1.json", { tolerance = 0.1 })
        assert(not ok and regressions[1].bytes == 1024 and report:compare("1.json", { tolerance = "25%" }))
        report.system.device_name = "<a> & \"b\"\1\255" report:plot "a.svg"]],
      }, { cwd = folder })
      assert.same({ 1, 0 }, {
        helper.count(helper.expect(job, 0).stdout, "%[1%] +1024 +256 +bf16"),
        helper.count(job.stdout, "%[2%]"),
      })
      assert.is_nil(helper.read(folder .. "/2.json"))
      assert.matches("&lt;a&gt; &amp; &quot;b&quot; ?", helper.read(folder .. "/a.svg"), 1, true)
    end)
  end)

  helper.it_on(1, "moves each call of a rotation further on", function()
    local memory = dist.zeros(6)
    local view = memory:narrow(1, 2)
    native.time_calls(
      { calls = 4, data = view, out = view, positions = 3, stride = 8 },
      view.add,
      view,
      1
    )
    assert.same({ { 2, 2, 1, 1, 1, 1 }, { 2, 2 } }, { memory:tolist(), view:tolist() })
  end)

  helper.it_on(
    3,
    "times a workload equally often everywhere, and names the rank that arrives last",
    function()
      local calls = 0
      local function step()
        calls = calls + 1
        dist.sleep(dist.rank() == 1 and 0.02 or 0)
        dist.all_reduce(1)
      end
      local stats = bench.time(step, { warmup = 2, iters = 5 })
      assert.same({ 7, 5, 1, 3 }, { calls, stats.samples, stats.slowest_rank, #stats.per_rank })
      assert.is_true(stats.p50_us >= 2e4 and stats.time_us >= 2e4)
      stats = bench.time(step, { duration = "50ms" })
      local all = dist.all_gather_object { calls, stats }
      assert.same(all[1], all[3])
    end
  )

  it("includes the device's completion", function()
    doubles.on_ranks(1, function()
      local t = dist.zeros(4)
      assert(bench.time(function()
        t:add(1)
      end, { iters = 3 }).p50_us >= 5000)
    end, "slow_stream=5000")
  end)
end)
