-- Planning, as a pure function of options and inventories.
local launch_mode = require "distrun.plan.launch_mode"
local node_plan = require "distrun.plan.node_plan"
local placement = require "distrun.plan.placement"
local planner = require "distrun.plan"
local plans = require "support.plans"

-- Like "a:cuda:0 a:cuda:1 b:cpu".
local function describe_ranks(plan)
  local words = {}
  for i, rank in ipairs(plan.ranks) do
    words[i] = rank.host .. (rank.device == "cpu" and "" or "/" .. rank.device)
  end
  return table.concat(words, " ")
end

local function with_roles(...)
  local roles = {}
  for i, role in ipairs { ... } do
    roles[i] = { name = "role" .. i, options = plans.options(role) }
  end
  return { arguments = { "distrun" }, title = "launch", roles = roles }
end

local TWO_NODES = { { name = "0" }, { name = "1" } }

describe("the planner", function()
  -- stylua: ignore
  for name, case in pairs {
    ["puts ranks on this node"] = { options = { nproc = 2 }, ranks = "here here", backend = "shm" },
    ["gives auto a rank for each core"] =
      { options = { nproc = "auto" }, hosts = { [""] = { cores = 3 } }, ranks = "here here here" },
    ["gives auto a rank for each GPU"] = { options = { nproc = "auto" }, hosts = { [""] = { gpus = 2, cores = 9 } },
      ranks = "here/cuda:0 here/cuda:1", backend = "nccl" },
    ["fills slots in order"] = { options = { nproc = 3, hosts = "a:2,b:2,c:2" }, ranks = "a a b", backend = "gloo" },
    ["takes all slots without -n"] = { options = { hosts = "a:2,b" }, ranks = "a a b" },
    ["spreads ranks over hosts without slots"] = { options = { nproc = 5, hosts = "a,b" }, ranks = "a a a b b" },
    ["fills slots before other hosts"] = { options = { nproc = 4, hosts = "a,b:3" }, ranks = "a b b b" },
    ["caps ranks for each node by -n"] = { options = { nproc = 3, nproc_per_node = 2, hosts = "a,b,c" }, ranks = "a a b" },
    ["caps auto by a host's slots"] = { options = { nproc = "auto", hosts = "a:1,b" }, ranks = "a b b" },
    ["counts each host's own GPUs"] = { options = { nproc_per_node = "auto", hosts = "a,b" },
      hosts = { a = { gpus = 1 }, b = { gpus = 2 } }, ranks = "a/cuda:0 b/cuda:0 b/cuda:1" },
    ["shares GPUs in turn"] = { options = { nproc = 3, share_devices = true }, hosts = { [""] = { gpus = 2 } },
      ranks = "here/cuda:0 here/cuda:1 here/cuda:0" },
    ["follows a static node's own command line"] = { mode = "static", own_name = "0", listed = TWO_NODES,
      options = { nproc_per_node = 1 }, hosts = { ["1"] = { options = { nproc_per_node = 2 } } }, ranks = "0 1 1" },
    ["leaves external ranks where they are"] = { mode = "external", own_name = "0", options = { backend = "mpi" },
      external = { node_names = { "0", "1", "0" }, pids = { 7, 8, 9 } }, ranks = "0 1 0", backend = "mpi" },
    ["gives later roles the GPUs that are left"] = { options = {}, hosts = { [""] = { gpus = 3 } },
      program = with_roles({ nproc = 1 }, { nproc = 1, device = "cpu" }, { nproc = "auto" }),
      ranks = "here/cuda:0 here here/cuda:1 here/cuda:2" },
    ["gives later roles the slots that are left"] = { options = { hosts = "a:2,b:2" },
      program = with_roles({ nproc = 1 }, { nproc = 2 }), ranks = "a a b" },
  } do
    it(name, function()
      local plan = assert(plans.make(case))
      assert.equal(case.ranks, describe_ranks(plan))
      assert.equal(case.backend or plan.backend, plan.backend)
    end)
  end

  -- stylua: ignore
  for expected, case in pairs {
    ["5 ranks do not fit the 4 free slots of the hosts"] = { options = { nproc = 5, hosts = "a:2,b:2" } },
    ["5 ranks do not fit 2 nodes, which take 4 in all"] = { options = { nproc = 5, nproc_per_node = 2, hosts = "a,b" } },
    ["1025 ranks are over the limit of 1024 on one node"] = { options = { nproc = 1025 } },
    ["role role2: 2 ranks do not fit the 1 free slots"] =
      { options = { hosts = "a:2" }, program = with_roles({ nproc = 1 }, { nproc = 2 }) },
    ["on b: 2 ranks need a device each, but only 1 cuda device is visible; --share-devices"] =
      { options = { hosts = "a:2,b:2" }, hosts = { a = { gpus = 2 }, b = { gpus = 1 } }, blamed = "b" },
    ["HCCL cannot share one"] = { options = { nproc = 2, share_devices = true }, hosts = { [""] = { gpus = 1, type = "npu" } } },
    ["a would use cpu, but b would use cuda"] = { options = { hosts = "a,b" }, hosts = { b = { gpus = 1 } }, blamed = "a" },
    ["cannot show rank 2: the last rank is 1"] = { options = { nproc = 2, show = "2" } },
    ["on 1: cannot show rank 5"] = { mode = "static", own_name = "0", listed = TWO_NODES, options = {},
      hosts = { ["1"] = { options = { show = { [5] = true } } } }, blamed = "1" },
    ["cannot inject a fault in rank 2"] = { options = { nproc = 2, inject = { "rank=2,action=kill" } } },
    ["backend shm stays on one node"] = { options = { hosts = "a,b", backend = "shm" } },
    ["backend mpi must be chosen"] = { options = { nproc = 2, backend = "mpi", pmi = "none" } },
  } do
    it("says " .. expected, function()
      local plan, err, blamed = plans.make(case)
      assert.is_nil(plan)
      assert.matches(expected, err, 1, true)
      assert.equal(case.blamed, blamed)
    end)
  end

  it("gives the ranks of its own node torchrun's variables", function()
    local plan = assert(plans.make {
      options = { hosts = "a:1,b:2", env = { "X=1", "LOCAL_RANK=9" }, log_dir = "logs" },
      own_name = "b",
      hosts = { b = { variables = { OMP_NUM_THREADS = "4", GLOO_SOCKET_IFNAME = "eth7" } } },
    })
    assert.same({
      WORLD_SIZE = 3,
      LOCAL_WORLD_SIZE = 2,
      GROUP_WORLD_SIZE = 2,
      MASTER_ADDR = "address of a",
      MASTER_PORT = 1001,
      TORCHELASTIC_RUN_ID = "id",
      TORCHELASTIC_RESTART_COUNT = 2,
      TORCHELASTIC_MAX_RESTARTS = 0,
      TORCHELASTIC_USE_AGENT_STORE = "False",
      TORCH_NCCL_ASYNC_ERROR_HANDLING = 1,
      OMP_NUM_THREADS = "4",
      DISTRUN_INSIDE_JOB = "id",
      GLOO_SOCKET_IFNAME = "eth7",
      HCCL_SOCKET_IFNAME = "=ib0",
      X = "1",
      LOCAL_RANK = "9",
    }, plan.variables)
    assert.same({
      RANK = 2,
      LOCAL_RANK = "9",
      GROUP_RANK = 1,
      ROLE_NAME = "main",
      ROLE_RANK = 2,
      ROLE_WORLD_SIZE = 3,
    }, plan.ranks[3].variables)
    assert.same({}, plan.ranks[1].variables)
    assert.equal("logs/main/attempt-2/rank-2.log", plan.ranks[3].log)
  end)

  it("binds ranks to the cores of their own node", function()
    local hosts = { a = { cpu_sets = { { 0, 4 }, { 1, 5 } } }, b = { cpu_sets = { { 7 } } } }
    local plan =
      assert(plans.make { options = { hosts = "a:2,b:1", bind = "core" }, hosts = hosts })
    assert.same(
      { { 0, 4 }, { 1, 5 }, { 7 } },
      require("distrun.util.lists").pluck(plan.ranks, "cpus")
    )
  end)

  it("gives each further world its own id and port, and no option that names ranks", function()
    local program = with_roles { nproc = 2 }
    program.others = { with_roles { nproc = 1 } }
    local plan = assert(plans.make { options = { show = "1" }, program = program })
    local other = plan.others[1]
    assert.same(
      { "other", 1002, true },
      { other.id, other.layout.master_port, other.ranks[1].is_shown }
    )
    assert.is_false(plan.ranks[1].is_shown)
  end)

  local CASE = {
    options = { hosts = "a:1,b:2", share_devices = true },
    hosts = { a = { gpus = 1 }, b = { gpus = 1 } },
  }

  it("changes none of its arguments, and gives plain data", function()
    local codec = require "distrun.util.codec"
    local arguments = { plans.arguments(CASE) }
    local plan = assert(planner.make(unpack(arguments)))
    assert.same({ plans.arguments(CASE) }, arguments)
    assert.same(plan, codec.decode(codec.encode("plan", plan)))
    assert.same(plan, planner.make(unpack(arguments)))
  end)

  it("gives an agent the plan that the owner would make on that node", function()
    local options, program, discovery, attempt = plans.arguments(CASE)
    local layout = assert(planner.make(options, program, discovery, attempt)).layout
    layout = assert(node_plan.unpack_layout(node_plan.pack_layouts(layout)[2]))
    local world = { options = options, program = program }
    local agents =
      assert(planner.for_node(world, discovery.mode, layout, 1, discovery.inventories.b, 0))
    discovery.own_name = "b"
    local owners = assert(planner.make(options, program, discovery, attempt))
    for _, rank in ipairs(owners.own_ranks) do
      rank.host = nil
    end
    assert.same({ owners.own_ranks, owners.variables }, { agents.own_ranks, agents.variables })
    assert.equal("id-2", agents.own_ranks[2].variables.NCCL_HOSTID)
  end)

  it("needs no inventory of a host that gets no rank", function()
    for nproc, expected in pairs { [2] = { "a", "a" }, auto = { "a", "b" } } do
      local options, program, discovery =
        plans.arguments { options = { nproc = nproc, hosts = "a:2,b:2" } }
      discovery.inventories = {}
      assert.same(
        { expected },
        placement.candidates({ options = options, program = program }, discovery)
      )
    end
  end)
end)

describe("the launch mode", function()
  for _, case in ipairs {
    { {}, "in_process" },
    { { timeout = 5, max_restarts = 0 }, "in_process" },
    { { time_limit = 5 }, "singleton" },
    { { time_limit = 5, nproc = 1 }, nil },
  } do
    it(
      ("of a script with %s is %s"):format(require("distrun").json.encode(case[1]), case[2]),
      function()
        assert.equal(case[2], (launch_mode.for_script(case[1]) or {}).name)
      end
    )
  end

  it("of an owner prefers named hosts to an allocation", function()
    assert.same({ "ssh", "srun", "one_node" }, {
      launch_mode.for_owner(true, true).name,
      launch_mode.for_owner(false, true).name,
      launch_mode.for_owner(false, false).name,
    })
  end)
end)
