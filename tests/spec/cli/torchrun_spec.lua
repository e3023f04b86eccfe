-- Command lines in torchrun's and mpirun's words. tests/interop compares them with the real torchrun.
local dist = require "distrun"
local doubles = require "support.doubles"
local helper = require "support.helper"
local nodes = require "support.nodes"

local TORCHRUN = helper.build .. "/compat/torchrun"
local SHOW = [[
import os, sys
print(" ".join(os.environ.get(word[1:], "unset") if word[0] == "@" else word for word in sys.argv[1:]))
]]
local BOTH =
  'import os, sys\nprint("out", os.environ["RANK"])\nprint("err", os.environ["RANK"], file=sys.stderr)\n'

-- Runs a command line in a folder with some scripts. The run also gets the files that it has written.
local function run(line, options)
  local job
  helper.in_folder(function(folder)
    helper.write(folder .. "/show.py", SHOW)
    helper.write(folder .. "/show", "#!/usr/bin/env python3\n" .. SHOW)
    helper.write(folder .. "/plain", SHOW)
    helper.write(folder .. "/__main__.py", SHOW)
    helper.write(folder .. "/both.py", BOTH)
    local env = { TMPDIR = folder }
    for name, value in pairs(options and options.env or {}) do
      env[name] = value
    end
    job = helper.run(
      helper.words(line),
      { cwd = folder, env = env, program = options and options.program }
    )
    job.lines, job.files = table.concat(helper.sorted_lines(job.stdout), "|"), {}
    for path in dist.run({ "find", folder, "-name", "*.log" }).stdout:gmatch "[^\n]+" do
      job.files[path:match "attempt.*"] = helper.read(path)
    end
  end)
  return job
end

describe("a command line", function()
  -- stylua: ignore
  for _, case in ipairs {
    { "--nnode 1 --nproc-per 2 --max-r=3 show.py @RANK @TORCHELASTIC_MAX_RESTARTS", "0 3|1 3" },
    { "--role trainer --rdzv_endpoint= --monitor_interval 5 --start-method fork show.py @ROLE_NAME", "trainer" },
    { "--nproc-per-node 1 -m show -- --depth=20 -- x", "--depth=20 -- x" },
    { "-n 1 show.py -- ${local_rank}", "-- ${local_rank}" },
    { "--nproc-per-node 2 show.py --gpu=${local_rank} $$", "--gpu=0 $$|--gpu=1 $$" },
    { "--nproc-per-node 1 show a", "a" },
    { "--log_dir /dev/null --rdzv_id= --master_port=0 . a", "a" },
    { "--nproc_per_node 1 --rdzv_endpoint localhost:0 show.py @WORLD_SIZE", "1", { PBS_NODEFILE = "hosts" } },
    { "--nproc_per_node 1 --master_addr 127.0.0.1 show.py @WORLD_SIZE", "1", { PBS_NODEFILE = "hosts" } },
    { "--run-path plain a", "a" },
    { "--nproc-per-node 3 --local-ranks-filter 0,2 show.py @RANK", "0|2" },
    { "--nproc-per-node 2 --virtual-local-rank show.py @LOCAL_RANK @CUDA_VISIBLE_DEVICES", "0 5|0 7",
      { CUDA_VISIBLE_DEVICES = "5, 7" } },
    { "--local-addr 127.0.0.9 show.py @MASTER_ADDR", "127.0.0.9" },
    { "--master-addr [::1] show.py @MASTER_ADDR", "::1" },
    { "-n 1 show.py @TORCHELASTIC_MAX_RESTARTS @ROLE_NAME", "3 r", { PET_MAX_RESTARTS = "3", PET_ROLE = "r" } },
    { "--nnodes 1 show.py @WORLD_SIZE", "1", { PET_NNODES = "1:2" } },
    { "--standalone show.py @RANK", "0", { RANK = "1", WORLD_SIZE = "2", MASTER_ADDR = "127.0.0.1" } },
    { "-np 2 -H localhost -x A=1 -x B show.py @A @B", "1 b|1 b", { B = "b" } },
  } do
    it("runs " .. case[1], function()
      assert.equal(case[2], helper.expect(run(case[1], { env = case[3] }), 0).lines)
    end)
  end

  -- stylua: ignore
  for _, case in ipairs {
    { "--rdzv 1 show.py", 2, "'--rdzv' is ambiguous: it could be --rdzv-endpoint or" },
    { "--nproc-per-node gpu show.py", 2, "--nproc-per-node gpu needs a GPU" },
    { "--nproc-per-node xpu show.py", 2, "xpu" },
    { "--virtual-local-rank -n1 -e print()", 2, "--virtual-local-rank is for programs" },
    { "--nproc-per-node 2 --virtual-local-rank show.py", 2, "needs a GPU for each of 2 ranks" },
    { "--numa-binding exclusive show.py", 0, "--numa-binding exclusive is taken as node" },
    { "--event-log-handler console show.py", 0, "has no effect; --report" },
    { "--logs-specs mine show.py", 0, "has no effect; --log-dir" },
    { "-n2 hostname", 2, "write exec before it" },
  } do
    it("answers " .. case[1], function()
      helper.expect(run(case[1]), case[2], case[3])
    end)
  end

  it("starts more ranks than GPUs, as torchrun does, with a warning", function()
    local job = run("--nproc-per-node 2 show.py @RANK", { env = doubles.env(1) })
    assert.equal("0|1", helper.expect(job, 0, "warning: 2 ranks need a device each").lines)
  end)

  it("tees, redirects and filters into torchrun's files", function()
    local job =
      run "--nproc-per-node 2 --log-dir logs -t=1 -r 1:2 --duplicate-stdout-filters 1,x both.py"
    assert.same({ "[default0]:out 0|[default1]:out 1", "[0] err 0\n" }, { job.lines, job.stderr })
    assert.same({
      ["attempt_0/0/stdout.log"] = "out 0\n",
      ["attempt_0/1/stdout.log"] = "out 1\n",
      ["attempt_0/1/stderr.log"] = "err 1\n",
      ["attempt_0/filtered_stdout.log"] = "[default1]:out 1\n",
    }, job.files)
  end)

  it("takes torchrun's template for tags, and its temporary folder", function()
    local env = { TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE = "<$role_name ${rank} $$ $x>" }
    local job = run("--role r --tee 1 both.py", { env = env })
    assert.equal("<r 0 $ $x>out 0", job.lines)
    assert.same({ ["attempt_0/0/stdout.log"] = "out 0\n" }, job.files)
  end)
end)

describe("the link called torchrun", function()
  local function torchrun(line, env)
    return run(line, { program = TORCHRUN, env = env })
  end

  it("has torchrun's flags and defaults", function()
    local env = { RANK = "1", WORLD_SIZE = "2", MASTER_ADDR = "nowhere", PET_RDZV_BACKEND = "c10d" }
    local job = torchrun("--nproc 2 plain @RANK @ROLE_NAME @TORCHELASTIC_RUN_ID $$", env)
    assert.equal("0 default none $|1 default none $", helper.expect(job, 0).lines)
    assert.same({ "err 0", "err 1" }, helper.sorted_lines(torchrun("--nproc 2 both.py").stderr))
  end)

  it("has none of our commands", function()
    helper.expect(torchrun "test", 2, "cannot read the script test")
    helper.expect(torchrun "-m --no-python show", 2, "cannot be given together")
  end)
end)

describe("nodes with torchrun's flags", function()
  local SAY = { "--no-python", "sh", "-c", "echo $GROUP_RANK $MASTER_ADDR:$MASTER_PORT" }

  -- Starts a node for each list of flags, and gives what each has printed.
  local function meet(common, ...)
    local jobs, said = {}, {}
    for i, own in ipairs { ... } do
      jobs[i] = helper.start(helper.join(helper.words("--nnodes 2 " .. common .. " " .. own), SAY))
    end
    for i, job in ipairs(jobs) do
      said[i] = helper.expect(job:finish(), 0).stdout
    end
    return said
  end

  it(
    "give a program the address and the port that each was told, and meet beyond loopback",
    function()
      local port = dist.free_port()
      assert.same(
        { ("0 127.0.0.1:%d\n"):format(port), ("1 127.0.0.2:%d\n"):format(port) },
        meet("--master-port " .. port, "--node-rank 0", "--node-rank 1 --master-addr 127.0.0.2")
      )
    end
  )

  it("leave that port to the program in each attempt", function()
    local start = nodes.meeting(2)
    local code = [[
import os, socket, time
if os.environ["RANK"] == "0":
    socket.create_server(("", int(os.environ["MASTER_PORT"])))
    print("bound")
    exit(os.environ["TORCHELASTIC_RESTART_COUNT"] == "0")]]
    local arguments = { "--max-restarts=1", "exec", "python3", "-c", code }
    local first, second = start(0, arguments), start(1, arguments)
    assert.equal("bound\nbound\n", helper.expect(first:finish(), 0).stdout)
    helper.expect(second:finish(), 0)
  end)

  for name, flags in pairs {
    ["the same node rank"] = { "--node-rank 0", "--node-rank 0" },
    ["no node 0"] = { "--node-rank 1", "--node-rank 5" },
  } do
    it("meet through c10d with " .. name, function()
      local said =
        meet("--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:" .. dist.free_port(), unpack(flags))
      assert.equal(1, said[1]:sub(1, 1) + said[2]:sub(1, 1))
    end)
  end

  it("let is_host say who listens", function()
    local common = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:" .. dist.free_port()
    assert.matches("^0 ", meet(common, "--rdzv-conf is_host=0", "--rdzv-conf is_host=1")[2])
  end)

  it("meet in a file, and remove it", function()
    helper.in_folder(function(folder)
      local common = "--iface lo --rdzv-backend c10d --rdzv-conf store_type=file --rdzv-endpoint "
      local said = meet(common .. folder .. "/store", "", "")
      assert.equal(1, said[1]:sub(1, 1) + said[2]:sub(1, 1))
      assert.equal("", dist.run({ "ls", "-A", folder }).stdout)
    end)
  end)

  it("wait for each other as long as --rdzv-conf says", function()
    local job = nodes.meeting(2)(0, { "--rdzv-conf=timeout=0.2", "exec", "true" })
    helper.expect(job:finish(), 1, "gave up after 200 ms of waiting for node 1")
  end)

  it("leave NCCL's interface alone", function()
    local start, arguments = nodes.meeting(2), { "-e", "print(os.getenv 'NCCL_SOCKET_IFNAME')" }
    local first, second = start(0, arguments), start(1, helper.join({ "--iface=lo" }, arguments))
    assert.same({ "nil\n", "=lo\n" }, { first:finish().stdout, second:finish().stdout })
  end)
end)
