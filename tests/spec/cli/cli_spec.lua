local dist = require "distrun"
local helper = require "support.helper"
local uv = require "luv"

local PRINT_ARGUMENTS = 'print(arg[0]:match "[^/]*$", table.concat(arg, "|"), select("#", ...))'

describe("a script", function()
  it("owns every argument after its name, alone and on ranks", function()
    helper.in_folder(function(folder)
      local script = helper.write(folder .. "/job.lua", PRINT_ARGUMENTS)
      local line = "job.lua\t-n|9|--help||a 'b' $c\255\t5\n"
      assert.equal(line, helper.run({ script, "-n", "9", "--help", "", "a 'b' $c\255" }).stdout)
      assert.equal(
        line:rep(2),
        helper.run({ "-n2", script, "-n", "9", "--help", "", "a 'b' $c\255" }).stdout
      )
    end)
  end)

  it("has all its finalizers run when it ends, alone and on ranks", function()
    local code =
      [[kept = { newproxy(true), require("ffi").gc(require("ffi").new "int[1]", function() print "cdata" end) }
      getmetatable(kept[1]).__gc = function() collectgarbage() print "userdata" end]]
    for _, option in ipairs { "--device=cpu", "-n1" } do
      local output = helper.expect(helper.run { option, "-e", code }, 0).stdout
      assert.same({ "cdata", "userdata" }, helper.sorted_lines(output))
    end
  end)

  it("runs with the JIT on, alone and on ranks", function()
    for _, option in ipairs { "--device=cpu", "-n1" } do
      assert.equal("true\n", helper.run({ option, "-e", "print((jit.status()))" }).stdout)
    end
  end)

  it(
    "runs with a byte-order mark, CRLF and a #! line, in a folder with spaces and accents",
    function()
      helper.in_folder(function(folder)
        folder = folder .. "/mes données; à ?"
        assert(uv.fs_mkdir(folder, 448))
        helper.write(folder .. "/beside.lua", "\239\187\191return 'found'\r\n")
        for _, start in ipairs {
          "\r\n",
          "\239\187\191\r\n",
          "#!/usr/bin/env distrun\r\n",
          "\239\187\191#!/bin/distrun\r\n",
        } do
          local script = helper.write(
            folder .. "/é job.lua",
            start .. "print((require 'beside'))\r\nerror 'here'\r\n"
          )
          for _, arguments in ipairs { { script }, { "-n", "1", script } } do
            assert.equal(
              "found\n",
              helper.expect(helper.run(arguments), 1, "é job.lua:3: here").stdout
            )
          end
        end
      end)
    end
  )

  it("can come from a pipe", function()
    assert.equal(
      "2\n2\n",
      helper.shell([[$0 -n 2 <(echo 'print(require("distrun").all_reduce(1))')]]).stdout
    )
  end)

  it("can be given with -e, even if it starts with a hyphen", function()
    assert.equal(
      "1\tx\n",
      helper.run({ "-e", "-- note\nprint(dist.world_size(), ...)", "x" }).stdout
    )
  end)

  it("has luv, ffi and the system's C modules", function()
    local code =
      'print(type(require("luv").hrtime()), require("ffi").sizeof "int", type(require("lfs").dir))'
    assert.equal("number\t4\tfunction\n", helper.run_code(1, code).stdout)
  end)

  it("can start a new job from inside a rank", function()
    local inner = ("io.write(dist.run({%q, '-e', 'print(dist.world_size(), dist.launcher())'}).stdout)"):format(
      helper.binary
    )
    assert.equal(("1\tnil\n"):rep(2), helper.run_code(2, inner).stdout)
  end)
end)

describe("wrong usage gets one line and status 2:", function()
  for message, arguments in pairs {
    ["cannot read the script missing.lua: No such file"] = { "-n", "4", "missing.lua" },
    ["cannot read the script missing.py: No such file"] = { "-n", "4", "missing.py" },
    ["tests: Is a directory"] = { "tests" },
    ["run it with: distrun exec /bin/sh"] = { "/bin/sh" },
    ["unknown option '--timeot'; did you mean '--timeout'?"] = { "--timeot", "3", "-e", "" },
    ["-n must be auto, or a number of ranks from 1 to 131072, the limit of a world, not '0'"] = {
      "-n",
      "0",
      "-e",
      "",
    },
    ["not '-1'"] = { "-n", "-1", "-e", "" },
    ["1025 ranks are over the limit of 1024 on one node"] = { "-n", "1025", "-e", "" },
    ["not '1.5'"] = { "--nproc=1.5", "-e", "" },
    ["requires an argument"] = { "-n" },
    ["--timeout must be seconds, or a duration like"] = { "--timeout", "soon", "-e", "" },
    ["--env must be NAME=VALUE"] = { "--env", "=1", "-e", "" },
    ["--show must be ranks like 0,2-5"] = { "--show", "3-1", "-e", "" },
    ["cannot show rank 2: the last rank is 1"] = { "-n", "2", "--show", "2", "-e", "" },
    ["--bind must be one of auto, none, hwthread"] = { "--bind", "board", "-e", "" },
    ["backend hccl is not available: "] = { "-n", "2", "--backend", "hccl", "-e", "" },
    ["device npu is not available: "] = { "--device", "npu", "-e", "" },
    ["3 ranks do not fit one node of 2 ranks"] = { "-n", "3", "--nproc_per_node", "2", "-e", "" },
    ["no script was given"] = { "-n", "2" },
    ["exec needs a program"] = { "exec" },
    ["info takes no arguments"] = { "info", "more" },
  } do
    it(message, function()
      assert.equal(1, helper.count(helper.expect(helper.run(arguments), 2, message).stderr, "\n"))
    end)
  end

  it("a script in UTF-16", function()
    helper.expect(
      helper.shell [[$0 <(printf '\xff\xfep\0')]],
      2,
      "is saved as UTF-16; save it as UTF-8"
    )
  end)
end)

describe("a syntax error", function()
  it("is told once, before any rank starts", function()
    local run = helper.expect(helper.run_code(4, "print 'ran'\nx = = 1"), 1)
    assert.same(
      { "", "distrun: (command line):2: unexpected symbol near '='\n" },
      { run.stdout, run.stderr }
    )
  end)
end)

describe("exec", function()
  it("gives a program torchrun's environment", function()
    local show = "echo $RANK $LOCAL_RANK $ROLE_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $GROUP_RANK $GROUP_WORLD_SIZE "
      .. '$MASTER_ADDR $TORCHELASTIC_RESTART_COUNT $TORCHELASTIC_USE_AGENT_STORE $OMP_NUM_THREADS "$A" $B'
    local env = { TORCHELASTIC_USE_AGENT_STORE = "True", OMP_NUM_THREADS = false }
    local run = helper.run(
      { "--env", "A=x=$y  z", "exec", "-n", "2", "--env=B=1", "sh", "-c", show },
      { env = env }
    )
    local rest = " 2 2 0 1 127.0.0.1 0 False 1 x=$y  z 1"
    assert.same({ "0 0 0" .. rest, "1 1 1" .. rest }, helper.sorted_lines(run.stdout))
  end)

  it("passes on no descriptor, ignored signal or raised limit of ours", function()
    local show = "ls /proc/self/fd; grep -E 'Sig(Ign|Blk)' /proc/self/status; ulimit -Sn"
    local run = helper.shell(
      'ulimit -Sn 200; sh -c "$SHOW"; echo; $0 -n 2 --show 1 --pmi none exec sh -c "$SHOW"',
      { env = { SHOW = show } }
    )
    local alone, as_rank = run.stdout:match "^(.-)\n\n(.*)\n$"
    assert.matches("200$", as_rank)
    assert.equal(alone, as_rank)
  end)

  it("says once that a program is missing", function()
    local run = helper.expect(
      helper.run { "-n", "4", "exec", "no-such-program" },
      127,
      "no-such-program: No such file"
    )
    assert.equal(1, helper.count(run.stderr, "\n"))
  end)

  it("is short for a Python file", function()
    helper.in_folder(function(folder)
      local script = helper.write(folder .. "/train.py", "")
      local run = helper.run({ "-n", "2", script, "--lr", "1" }, { env = { PYTHON_EXEC = "echo" } })
      assert.equal(("-u " .. script .. " --lr 1\n"):rep(2), run.stdout)
    end)
  end)
end)

describe("ports", function()
  it("are free, so that 20 jobs can run at once", function()
    local jobs = {}
    for i = 1, 20 do
      jobs[i] = helper.start_code(
        2,
        "assert(tonumber(os.getenv 'MASTER_PORT') > 1023) print(dist.all_reduce(1))"
      )
    end
    for _, job in ipairs(jobs) do
      assert.equal("2\n2\n", helper.expect(job:finish(), 0).stdout)
    end
  end)

  it("are not given to another world or to a PMIx server, though the kernel has four", function()
    local prepare = "ip link set lo up && echo 40000 40003 >/proc/sys/net/ipv4/ip_local_port_range"
    helper.need_namespaces("--net", prepare)
    local env = {
      INSIDE = prepare .. ' && "$0" -e "$CODE"',
      CODE = [[
        local tell = "[ $RANK = 1 ] || echo master $MASTER_PORT server ${PMIX_SERVER_URI4##*:}"
        local command = { "sh", "-c", tell }
        dist.launch {
          { name = "a", nprocs = 2, command = command },
          { name = "b", nprocs = 2, command = command },
        }]],
    }
    local run = helper.shell('unshare --map-root-user --net sh -c "$INSIDE" $0', { env = env })
    local masters = { helper.expect(run, 0).stdout:match "master (%d+).*master (%d+)" }
    assert.equal(2, helper.count(run.stdout, "server 4000%d"))
    assert.not_equal(masters[1], masters[2])
    for _, port in ipairs(masters) do
      assert.not_matches("server " .. port, run.stdout)
    end
  end)

  it("fail by number when the user names a busy one", function()
    local server = uv.new_tcp()
    assert(server:bind("127.0.0.1", 0))
    assert(server:listen(1, function() end))
    local port = tostring(server:getsockname().port)
    local run = helper.run_code(2, "", "--master-port", port)
    server:close()
    helper.expect(run, 2, "cannot use port " .. port .. ": Address already in use")
    assert.equal(
      port .. "\n",
      helper.run_code(1, "print(os.getenv 'MASTER_PORT')", "--master_port", port).stdout
    )
  end)
end)

describe("a job on one node", function()
  local JOB = [[$0 -n 4 -e 'print(dist.all_reduce(dist.ones(%s)):min())']]

  -- Runs the job in namespaces of its own, after `prepare`.
  local function isolated(flags, prepare, count)
    local unshare = "unshare --map-root-user " .. flags
    helper.need_namespaces(flags, prepare)
    local env = { INSIDE = prepare .. " && " .. JOB:format(count) }
    assert.equal(
      ("4\n"):rep(4),
      helper.expect(helper.shell(unshare .. ' sh -c "$INSIDE" $0', { env = env }), 0).stdout
    )
  end

  it("needs no network in either family, and no name that resolves", function()
    isolated("--net --uts", "hostname nowhere.invalid", 1)
  end)

  it("reduces 1 GiB with a 64 MB /dev/shm #unsanitized", function()
    isolated("--mount", "mount -t tmpfs -o size=64m none /dev/shm", "2^28")
  end)

  it("runs more ranks than cores with no flag", function()
    local cpu = require("distrun.native").allowed_cpus()[1]
    local run = helper.shell(("taskset -c %d $0 -n 16 -e 'print(dist.all_reduce(1))'"):format(cpu))
    assert.equal(("16\n"):rep(16), run.stdout)
  end)

  it("runs with its standard descriptors closed", function()
    helper.expect(helper.shell(JOB:format(1) .. " <&- >&- 2>&-"), 0)
  end)
end)

describe("other launchers' variables", function()
  it("do not make a batch shell a rank", function()
    local env = { SLURM_NTASKS = "4", SLURM_PROCID = "0", SLURM_JOB_ID = "1", SLURM_STEP_ID = "-5" }
    assert.equal("1\n", helper.run({ "-e", "print(dist.world_size())" }, { env = env }).stdout)
  end)

  it("never turn one job into several without a word", function()
    local env = { OMPI_COMM_WORLD_RANK = "1", OMPI_COMM_WORLD_SIZE = "4" }
    helper.expect(
      helper.run({ "-e", "" }, { env = env }),
      1,
      "without PMIx, --rdzv-endpoint must name rank 0's host"
    )
    helper.expect(helper.run({ "--launcher", "none", "-e", "" }, { env = env }), 0)
    assert.equal(
      "openmpi",
      dist.json.decode(helper.run({ "info", "--json" }, { env = env }).stdout).launcher
    )
  end)
end)

describe("--bind", function()
  local CPUS = 'print(io.open("/proc/self/status"):read("*a"):match "Cpus_allowed_list:%s*(%S+)")'

  it("leaves the mask alone unless asked", function()
    assert.equal(helper.run_code(nil, CPUS).stdout:rep(2), helper.run_code(2, CPUS).stdout)
  end)

  it("puts each rank where --dry-run says, which starts nothing", function()
    for _, how in ipairs { "core", "numa" } do
      local plan = helper.run_code(3, "print 'ran'", "--bind", how, "--dry-run").stdout
      assert.not_matches("ran\n", plan)
      local planned = plan:gsub("^[^\n]*\n", ""):gsub("rank (%d): [^\n]*cpus ", "[%1] ")
      assert.same(
        helper.sorted_lines(planned),
        helper.sorted_lines(helper.run_code(3, CPUS, "--bind", how, "--tag").stdout)
      )
    end
  end)

  it("follows the topology within the inherited mask", function()
    helper.in_folder(function(folder)
      local make = [[for c in 0 1 2 3 4 5 6 7; do mkdir -p cpu/cpu$c/topology node/node$((c % 2))
        echo $((c % 4)),$((c % 4 + 4)) > cpu/cpu$c/topology/thread_siblings_list; done
        echo 0-1 > node/online; echo 0-1,4-5 > node/node0/cpulist; echo 2-3,6-7 > node/node1/cpulist]]
      helper.expect(helper.shell(make, { cwd = folder }), 0)
      local function assign(unit, count)
        local sets = require("distrun.process.topology").cpu_sets(unit, { 1, 2, 3, 5, 6 }, folder)
        return require("distrun.plan.affinity").assign(unit, count, sets)
      end
      assert.same({ { 1, 5 }, { 2, 6 }, { 3 }, { 1, 5 } }, assign("core", 4))
      assert.same({ { 1, 5 }, { 1, 5 }, { 2, 3, 6 }, { 2, 3, 6 } }, assign("numa", 4))
    end)
  end)
end)

describe("distrun", function()
  it("has --version and --help", function()
    assert.equal("distrun " .. dist.version .. "\n", helper.run({ "--version" }).stdout)
    assert.matches(
      "^Usage: distrun.*%-%-dry%-run",
      helper.expect(helper.run { "--help" }, 0).stdout
    )
  end)

  it("has info, with a reason for each missing backend", function()
    local info = dist.json.decode(helper.run({ "--device", "cpu", "info", "--json" }).stdout)
    assert.same(
      { "cpu", 1, "shm", true },
      { info.device_type, info.device_count, info.backend, info.backends.shm.available }
    )
    local text = helper.run({ "info" }).stdout
    for name, backend in pairs(info.backends) do
      assert.matches(
        name .. " [^\n]*" .. (backend.available and "version" or "not available: %a"),
        text
      )
    end
    assert.equal(
      info.cores,
      helper.count(helper.run_code("auto", "print()", "--device", "cpu").stdout, "\n")
    )
  end)

  it("runs a job when installed, from another folder #unsanitized", function()
    helper.in_folder(function(folder)
      assert.equal(0, dist.run({ "cmake", "--install", helper.build, "--prefix", folder }).code)
      local run = helper.run(
        { "-n", "2", "share/doc/distrun/examples/hello.lua" },
        { program = folder .. "/bin/distrun", cwd = folder }
      )
      assert.equal(2, helper.count(run.stdout, "the sum is 3"))
      -- The folder of the carried modules would pass for that of a checkout in /distrun.
      local binary = helper.read(folder .. "/bin/distrun"):gsub("share/distrun/lua", "")
      assert.is_nil(binary:find(helper.root .. "/lua", 1, true))
    end)
  end)
end)
