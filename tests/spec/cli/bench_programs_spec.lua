-- The command lines and tables of nccl-tests and of OSU's benchmarks.
local dist = require "distrun"
local doubles = require "support.doubles"
local helper = require "support.helper"

local function shell(command, env)
  env = env or {}
  env.PATH = ("%s:%s/compat:%s"):format(helper.build, helper.build, os.getenv "PATH")
  return helper.shell(command, { env = env, patience = 5 })
end

-- The words of each line that is no comment, as awk would split them.
local function read_rows(run)
  local rows = {}
  for line in helper.expect(run, 0).stdout:gmatch "[^\n]+" do
    rows[#rows + 1] = not line:find "^#" and helper.words(line) or nil
  end
  return rows
end

describe("a line of nccl-tests", function()
  it("takes -n as iterations, and prints their columns and closing lines", function()
    local run =
      shell "distrun -n 2 bench all_reduce_perf -b 8 -e 128 -f 4 -g 1 -n 20 -w 5 -c 1 -d half -o max"
    local rows = read_rows(run)
    assert.same({ 3, 13, 2 }, { #rows, #rows[3], helper.count(run.stdout, "\n#  Rank ") })
    assert.same({ "128", "64", "half", "max", "-1" }, { unpack(rows[3], 1, 5) })
    assert.same({ "0", "0" }, { rows[3][9], rows[3][13] })
    assert.matches(
      "iters: 20 .*\n# Out of bounds values : 0 OK\n# Avg bus bandwidth    : [%d.e-]+ \n",
      run.stdout
    )
  end)

  it("averages the bus bandwidth of the rows of all cycles", function()
    local run, sum = shell "distrun -n 2 bench all_reduce_perf -b 64K -e 64K -N 20", 0
    for _, row in ipairs(read_rows(run)) do
      sum = sum + row[8] + row[12]
    end
    assert.near(sum / 40, tonumber(run.stdout:match "Avg bus bandwidth +: (%S+)"), 0.006)
  end)

  it("says what is wrong with a negative value", function()
    helper.expect(shell "broadcast_perf -r -1", 2, "-r must be a whole number from 0")
  end)

  for name, env in pairs { shm = {}, nccl = doubles.env(4) } do
    it(
      "gets right results from each program on " .. name .. ", with its buffers rotated",
      function()
        for program in helper.shell("ls " .. helper.build .. "/compat").stdout:gmatch "%S+_perf" do
          local run = shell(program .. " -g 4 -b 96 -e 60K -f 20 -n 3", env)
          assert.same({ 3, 4 }, { #read_rows(run), helper.count(run.stdout, "#  Rank") }, program)
        end
      end
    )
  end

  it("runs under mpirun, in the groups of a split, and for several cycles", function()
    local run = shell(
      "mpirun --oversubscribe -np 4 all_gather_perf -b 1K -e 1K -N 2",
      { NCCL_TESTS_SPLIT = "MOD 2" }
    )
    local rows = read_rows(run)
    assert.same({ 2, "128" }, { #rows, rows[1][2] })
    assert.matches("Rank  2 Group  0.*Rank  3 Group  1", run.stdout)
  end)

  it("fails with their status for wrong data, or too little bandwidth", function()
    local line = "reduce_perf -g 2 -b 1K -e 1K"
    assert.matches(
      "values : %d+ FAILED",
      helper.expect(shell(line .. " --inject rank=0,action=corrupt"), 7).stdout
    )
    assert.matches(
      "bandwidth +: %S+ FAILED",
      helper.expect(shell(line, { NCCL_TESTS_MIN_BW = 1e6 }), 7).stdout
    )
  end)

  for line, refusal in pairs {
    ["all_reduce_perf -G 10"] = "-G must be 0 (distrun has no CUDA graphs)",
    ["all_reduce_perf -J out.json"] = "--json writes distrun's own format",
    ["all_reduce_perf -o mulsum"] = "distrun has no premultiplied sum",
    ["distrun -n 3 bench all_reduce hypercube"] = "a power of 2",
    ["hypercube_perf -g 3"] = "a power of 2",
    ["NCCL_TESTS_SPLIT='MOD 2' gather_perf -g 3"] = "groups of different sizes",
    ["NCCL_TESTS_SPLIT=2 gather_perf"] = "must be like 'MOD 8'",
    ["distrun -n 3 bench osu_bw"] = "exactly 2 ranks",
    ["osu_bw D H"] = "must be H H or D D",
  } do
    it("is refused with its reason: " .. line, function()
      helper.expect(shell(line), 2, refusal)
    end)
  end
end)

it("OSU's lines take -i as iterations, and print a size and a figure", function()
  for _, program in ipairs { "osu_latency", "mpirun -np 2 osu_bw -W 4" } do
    helper.in_folder(function(folder)
      local rows =
        read_rows(shell(("%s -m 8:16384 -i 7 -x 1 --json %s/a.json"):format(program, folder)))
      local last = dist.json.decode(helper.read(folder .. "/a.json")).rows[12]
      local figure = program == "osu_latency" and last.time_us or 16384 / last.time_us
      assert.same({ 12, "16384", 7, 0 }, { #rows, rows[12][1], last.iters, last.wrong })
      assert.is_near(figure, tonumber(rows[12][2]), 0.011)
    end)
  end
end)
