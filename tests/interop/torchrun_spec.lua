-- The same command lines under the real torchrun, under our link of that name, and under distrun.
-- What `normalize` hides is in the table of differences in docs/guides/torchrun.md.
local dist = require "distrun"
local helper = require "support.helper"
local hosts = require "support.hosts"
local leftovers = require "support.leftovers"

local LAUNCHERS = {
  real = { hosts.python, "-m", "torch.distributed.run" },
  link = { helper.build .. "/compat/torchrun" },
  distrun = { helper.binary },
}

-- A case has a command line for each of its nodes. SCRIPT is describe_rank.py, and LOGS a new folder.
-- `has_free_port`: the launcher chooses MASTER_ADDR and MASTER_PORT. `has_any_order`: and the nodes' order.
-- stylua: ignore
local CASES = {
  ["the defaults"] = { "SCRIPT a -- b", has_free_port = true },
  nanoGPT = { "--standalone --nproc_per_node=2 SCRIPT config/train_gpt2.py", has_free_port = true },
  nanochat = { "--standalone --nproc_per_node=2 -m describe_rank -- --depth=20", has_free_port = true },
  ["nanoGPT on two nodes"] = {
    "--nproc_per_node=2 --nnodes=2 --node_rank=0 --master_addr=node1 --master_port=1234 SCRIPT",
    "--nproc_per_node=2 --nnodes=2 --node_rank=1 --master_addr=node1 --master_port=1234 SCRIPT",
  },
  torchtitan = {
    "--nproc_per_node=2 --rdzv_backend c10d --rdzv_endpoint=localhost:0 --local-ranks-filter 0 --role rank "
      .. "--tee 3 -m describe_rank --module llama3 --config debug",
    has_free_port = true,
  },
  ["Megatron-LM"] = {
    "--nproc_per_node 3 --nnodes 1 --master_addr localhost --master_port 6000 --node_rank 0 --log-dir LOGS "
      .. "--tee 0:3,2:3 --redirects 3 SCRIPT --num-layers 12",
  },
  ["LLaMA-Factory"] = {
    "--nnodes 2 --node_rank 0 --nproc_per_node 1 --master_addr 127.0.0.1 --master_port 20001 SCRIPT train.yaml",
    "--nnodes 2 --node_rank 1 --nproc_per_node 2 --master_addr 10.77.0.1 --master_port 20001 SCRIPT train.yaml",
  },
  NeMo = {
    "--rdzv_backend c10d --rdzv_endpoint node1:30000 --rdzv_id 7 --nnodes 2 --nproc_per_node 1 --node_rank 1 "
      .. "--tee 3 --role= --max_restarts 0 --no_python python3 SCRIPT",
    "--rdzv_backend c10d --rdzv_endpoint node1:30000 --rdzv_id 7 --nnodes 2 --nproc_per_node 1 --node_rank 0 "
      .. "--tee 3 --role= --max_restarts 0 --no_python python3 SCRIPT",
    has_free_port = true,
  },
  SkyPilot = {
    "--nnodes=2 --nproc_per_node=1 --rdzv_backend=c10d --rdzv_endpoint=localhost:29500 --rdzv_id sky SCRIPT",
    "--nnodes=2 --nproc_per_node=1 --rdzv_backend=c10d --rdzv_endpoint=10.77.0.1:29500 --rdzv_id sky SCRIPT",
    has_free_port = true,
  },
  IPv6 = {
    "--nnodes 2:2 --node-rank 0 --master-addr [fd77::1] --rdzv-conf timeout=60 SCRIPT",
    "--nnodes 2:2 --node-rank 1 --master-addr [fd77::1] --rdzv-conf timeout=60 SCRIPT",
  },
  ["a file as the store"] = {
    "--nnodes 2 --rdzv-backend c10d --rdzv-id f --rdzv-conf store_type=file --rdzv-endpoint FOLDER/store SCRIPT",
    "--nnodes 2 --rdzv-backend c10d --rdzv-id f --rdzv-conf store_type=file --rdzv-endpoint FOLDER/store SCRIPT",
    has_free_port = true, has_any_order = true,
  },
  filters = {
    "--nproc-per-node 3 --master-port 6001 --log-dir LOGS -t 3 -r 0:1 --local_ranks_filter 1,2 "
      .. "--duplicate-stdout-filters 1,,,x --duplicate_stderr_filters 2 SCRIPT",
    env = { TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE = "<${role_name}-${rank}>" },
  },
  ["a restart"] = { "--max-restarts 1 --master-port 6002 --log-dir LOGS -r 1 SCRIPT fail-once" },
  abbreviations = {
    "--nnode 1 --nproc-per-node 2 --master-port 6003 --virtual_local_rank --run-path --ro r "
      .. "SCRIPT --gpu=${local_rank}",
    env = { CUDA_VISIBLE_DEVICES = "3,5" } },
  ["the remaining flags"] = {
    "--standalone --nproc-per-node cpu --monitor-interval 0.5 --start-method fork --event-log-handler null "
      .. "--logs-specs default --signals-to-handle SIGTERM,SIGUSR1 --shutdown-timeout 5 --local-addr node1 SCRIPT",
    has_free_port = true,
  },
  ["PET_ variables"] = { "describe_rank", env = { PET_MODULE = 1, PET_NPROC_PER_NODE = 2, PET_TEE = 1,
    PET_ROLE = "pet", PET_MASTER_PORT = 6004, PET_MAX_RESTARTS = 2, PET_LOG_DIR = "logs", OMP_NUM_THREADS = 3 } },
}

local function run(launcher, case, folder)
  local script =
    helper.write(folder .. "/describe_rank.py", helper.read "tests/interop/describe_rank.py")
  local env = { FOLDER = folder, TMPDIR = folder, PYTHON_EXEC = hosts.python }
  for name, value in pairs(case.env or {}) do
    env[name] = value
  end
  local jobs, seen = {}, { ranks = {}, logs = {}, stdout = {}, stderr = {} }
  for node, line in ipairs(case) do
    line = line:gsub("%u+", { SCRIPT = script, LOGS = folder .. "/logs", FOLDER = folder })
    jobs[node] = hosts.start(
      helper.join({ "on-host", "node" .. node }, launcher, helper.words(line)),
      { cwd = folder, env = env }
    )
  end
  for _, job in ipairs(jobs) do
    helper.expect(job:finish(5), 0)
    for _, stream in ipairs { "stdout", "stderr" } do
      for line in job[stream]:gmatch "[^\n]*said [^\n]*" do
        table.insert(seen[stream], line)
      end
      table.sort(seen[stream])
    end
  end
  for path in
    hosts.must({ "find", folder, "-name", "rank-*.json", "-o", "-name", "*.log" }):gmatch "[^\n]+"
  do
    local rank = path:match "rank%-(%d+).json$"
    if rank then
      seen.ranks[rank] = dist.json.decode(helper.read(path))
    else -- The folder of a run ends in random letters.
      local name = path:match "attempt.*"
      seen.logs[name] =
        table.concat(helper.sorted_lines(helper.read(path) .. (seen.logs[name] or "")), "\n")
    end
  end
  return seen
end

local function normalize(seen, case, is_for_distrun)
  local line = case[1] .. ((case.env or {}).PET_ROLE and " --role" or "")
  for _, rank in pairs(seen.ranks) do
    local variables = rank.variables
    assert.is_truthy(variables.TORCHELASTIC_ERROR_FILE)
    variables.TORCHELASTIC_ERROR_FILE, variables.TORCHELASTIC_USE_AGENT_STORE = nil, nil
    if case.has_free_port then
      variables.MASTER_PORT = nil
      variables.MASTER_ADDR = line:find "%-%-local%-addr" and variables.MASTER_ADDR or nil
    end
    if #variables.TORCHELASTIC_RUN_ID > 8 or is_for_distrun and not line:find "rdzv.id" then
      variables.TORCHELASTIC_RUN_ID = "random"
    end
    if is_for_distrun and not line:find "%-%-ro" then
      variables.ROLE_NAME = nil
    end
  end
  for i, said in ipairs(is_for_distrun and seen.stderr or {}) do
    seen.stderr[i] = said:gsub("^%[%d%] ", "")
  end
  return seen
end

local function observe(launcher, case)
  local seen
  helper.in_folder(function(folder)
    seen = run(LAUNCHERS[launcher], case, folder)
  end)
  assert.is_table(seen.ranks["0"])
  return seen
end

for name, case in pairs(CASES) do
  it("a command line for " .. name .. " does what it does under torchrun", function()
    local real = observe("real", case)
    assert.same(
      normalize(dist.json.decode(dist.json.encode(real)), case),
      normalize(observe("link", case), case)
    )
    assert.same(normalize(real, case, true), normalize(observe("distrun", case), case, true))
  end)
end

it("every flag of torchrun is in a command line above, or needs a GPU", function()
  local code = "import torch.distributed.run as r; "
    .. "print(*(a.option_strings[-1] for a in r.get_args_parser()._actions if a.option_strings))"
  local lines = "--numa-binding --help --module"
  for _, case in pairs(CASES) do
    lines = lines .. " " .. case[1]
  end
  local help = hosts.must { helper.binary, "--help" }
  for flag in hosts.must({ hosts.python, "-c", code }):gsub("_", "-"):gmatch "%S+" do
    assert.matches(flag, (lines:gsub("_", "-")), 1, true)
    assert.matches(flag, help, 1, true)
  end
end)

describe("PyTorch's store", function()
  local function run_torch(code, ...)
    local prelude =
      "import os, time, torch, torch.distributed as dist\ndist.init_process_group('gloo')\n"
    return hosts.must(
      helper.join({ helper.binary, ... }, { "exec", hosts.python, "-c", prelude .. code })
    )
  end

  for _, place in ipairs { "-n3", "--hosts=node1,node2:2" } do
    it("outlives rank 0, with " .. place, function()
      local code = [[
pids = [None] * 3
dist.all_gather_object(pids, os.getpid())
if dist.get_rank() > 0:
    while os.path.exists(f"/proc/{pids[0]}"): time.sleep(0.01)
    score = torch.ones(1)
    dist.all_reduce(score, group=dist.new_group([1, 2], use_local_synchronization=True))
    print(score.item())
dist.destroy_process_group()]]
      local new_files = leftovers.watch()
      assert.equal("2.0\n2.0\n", run_torch(code, place))
      hosts.expect_nothing_left()
      assert.same({}, new_files())
    end)
  end

  it("has no keys of an earlier world", function()
    local code = [[
for world in range(3):
    store = dist.distributed_c10d._get_default_store()
    assert store.add(f"rank {dist.get_rank()}", 1) == 1
    dist.barrier()
    dist.destroy_process_group()
    time.sleep(0.2 * int(os.environ["RANK"]))
    dist.init_process_group("gloo")
print(dist.get_rank())
dist.destroy_process_group()]]
    assert.same({ "0", "1" }, helper.sorted_lines(run_torch(code, "-n2")))
  end)

  it("serves each rank a world of one afterwards", function()
    local code = [[
dist.barrier()
dist.destroy_process_group()
dist.init_process_group("gloo", rank=0, world_size=1)
print(dist.distributed_c10d._get_default_store().add("count", 1))
dist.destroy_process_group()]]
    assert.equal("1\n1\n", run_torch(code, "-n2"))
  end)
end)

it("dist.breakpoint gives any rank the job's input", function()
  local code =
    "import torch.distributed as d; d.init_process_group('gloo'); d.breakpoint(1); d.destroy_process_group()"
  local words = { helper.binary, "--hosts=node1,node2", "exec", hosts.python, "-c", code }
  assert.matches("%(Pdb%) 6001", hosts.must(words, { input = "p 6000 + get_rank()\nc\n" }))
end)
