-- Tests meshes and distributed tensors.
local dist = require "distrun"
local doubles = require "support.doubles"
local helper = require "support.helper"
local layouts = require "support.layouts"
local nodes = require "support.nodes"
local raises = require "support.raises"

local it_on = helper.it_on

-- R, P and S are short for the three placements.
local R, P = dist.Replicate, dist.Partial

local function S(dim)
  return dist.Shard { dim = dim }
end

describe("a mesh", function()
  it_on(8, "is row-major, with groups and slices", function()
    local mesh = dist.mesh({ 2, -1 }, { "dp", "tp" })
    local dp, tp = math.floor(dist.rank() / 4), dist.rank() % 4
    assert.same(
      { { 2, 4 }, { "dp", "tp" }, { dp, tp } },
      { mesh.shape, mesh.names, mesh:coordinate() }
    )
    assert.same({ 8, 2, 4, 4 }, { mesh:size(), mesh:size "dp", mesh:size(2), mesh:size(-1) })
    assert.same({ tp, tp + 4 }, mesh:group("dp"):ranks())
    assert.equal(16 * dp + 6, mesh:group("tp"):all_reduce(dist.rank()))
    assert.equal(mesh:group "tp", mesh:slice("tp"):group())
    assert.equal("mesh(tp = 4)", tostring(mesh:slice "tp"))
    local cube = dist.mesh({ 2, 2, 2 }, { "dp", "pp", "cp" }):slice("dp", "cp")
    assert.same(dist.rank() % 4 < 2 and { 0, 1, 4, 5 } or { 2, 3, 6, 7 }, cube:ranks())
    assert.same(
      { 1, 1 },
      dist.distribute(dist.ones { 2, 2 }, cube, { S(1), S(2) }):to_local().shape
    )
  end)

  it_on(4, "keeps its groups apart, in whatever order they are first used", function()
    local meshes = { dist.mesh { 2, 2 }, dist.mesh { 2, 2 } }
    local first = dist.rank() % 2 + 1
    local one = meshes[first]:group(2):all_reduce(dist.full(1, first), { async = true })
    assert.equal(
      2 * (3 - first),
      meshes[3 - first]:group(2):all_reduce(dist.full(1, 3 - first)):item()
    )
    assert.equal(2 * first, one:wait():item())
  end)

  it_on(3, "may cover a group", function()
    local group = dist.new_group { 1, 2 }
    if group then
      assert.same({ 1, 2 }, dist.mesh(-1, { group = group }):ranks())
    end
  end)

  it_on(4, "refuses what does not fit", function()
    raises.misuse("the shape {2, 4} needs 8 ranks, but the world has 4", dist.mesh, { 2, 4 })
    raises.misuse("the shape {3} needs 3 ranks", dist.mesh, 3)
    raises.misuse("needs a multiple of 3 ranks", dist.mesh, { 3, -1 })
    raises.misuse("only one size may be -1", dist.mesh, { -1, -1 })
    raises.misuse("the name 'a' is repeated", dist.mesh, { 2, 2 }, { "a", "a" })
    raises.misuse("a list of 2", dist.mesh, { 2, 2 }, { "a" })
    local mesh = dist.mesh({ 2, 2 }, { "dp", "tp" })
    raises.misuse("did you mean 'tp'?", mesh.group, mesh, "tpp")
    raises.misuse("no dimension 0; they count from 1", mesh.size, mesh, 0)
    raises.misuse("use a colon", mesh.group, "dp")
    local err = raises.failure("mismatch", { 3 }, dist.mesh, dist.rank() == 3 and 4 or { 2, 2 })
    assert.matches("ranks 0-2 gave mesh(2, 2); rank 3 gave mesh(4)", err.message, 1, true)
  end)
end)

describe("a distributed tensor", function()
  local TABLE = helper.read "tests/support/layouts.tsv"

  it("is laid out as PyTorch does", function()
    local checked = 0
    for _, count in ipairs { 4, 6, 8 } do
      checked = checked + helper.on_ranks(count, layouts.check_table, { args = { TABLE } })[1]
    end
    assert.equal(helper.count(TABLE, "\n%d"), checked)
  end)

  for _, count in ipairs { 1, 4, 6, 8 } do
    it(("keeps its elements in any chain of layouts on %d ranks"):format(count), function()
      helper.on_ranks(count, layouts.check_chains, { args = { count, 150 } })
    end)
  end

  it("keeps them on GPUs, with and without our kernels", function()
    doubles.on_ranks(4, layouts.check_chains, nil, { args = { 2, 40 } })
    doubles.on_ranks(2, layouts.check_chains, "cuModuleLoadData=222", { args = { 3, 20 } })
  end)

  it("keeps them across nodes", function()
    local code = "package.path = 'tests/?.lua' require('support.layouts').check_chains(5, 40)"
    helper.expect(nodes.run_code("a:3,b:1", code), 0)
  end)

  it("moves by the cheapest collective", function()
    local run = helper.run_script(
      [[local mesh, S = dist.mesh(2), function(dim) return { dist.Shard { dim = dim } } end
      local t, R = dist.ones { 6, 4 }, { dist.Replicate() }
      local partial = dist.from_local(t, mesh, { dist.Partial() })
      partial:redistribute(S(2)):redistribute(S(1)):redistribute(R):redistribute(S(2))
      partial:full()
      error "to the end"]],
      { "-n", "2", "--trace", "report.json" }
    )
    local calls = {}
    for _, event in ipairs(run.report.traceEvents) do
      -- The calls that move the tensor's data are the only ones on f32.
      if event.pid == 0 and dist.json.encode(event):find "f32" then
        calls[#calls + 1] = event.name
      end
    end
    assert.same({ "reduce_scatter", "all_to_all", "all_gather", "all_reduce" }, calls)
  end)

  it_on(4, "finds its shape from uneven parts, and shares them", function()
    local part = dist.full({ dist.rank() < 3 and 3 or 1, 2 }, dist.rank())
    local dtensor = dist.from_local(part, dist.mesh(4), { S(-2) })
    assert.same({ { 10, 2 }, { 3 * dist.rank(), 0 } }, { dtensor.shape, dtensor:offset() })
    assert.is_true(dtensor.placements[1] == S(1) and rawequal(part, dtensor:to_local()))
    assert.equal("distributed({10, 2}, f32, mesh(4), {Shard{dim = 1}})", tostring(dtensor))
  end)

  -- The test's body takes this upvalue with it to the ranks.
  local travelled = { S(1) }
  it_on(
    2,
    "works while async work reads its part, and with placements that have travelled",
    function()
      local part = dist.ones(4)
      local dtensor = dist.from_local(part, dist.mesh(2), travelled)
      local work = dist.all_gather(part, { async = true })
      dist.save("/dev/null", { part = part })
      assert.is_true(dtensor:full():equal(work:wait()) and dtensor.placements[1] == travelled[1])
    end
  )

  it("names the call that only one rank makes", function()
    local code =
      "local d = dist.distribute(dist.ones(2), dist.mesh(2)) dist.only_on_rank(d.full)(d)"
    helper.expect(helper.run_code(2, code), 1, "all ranks of the mesh must call full")
  end)

  it_on(4, "may be Partial in every op", function()
    local mesh = dist.mesh(4)
    for op, expected in pairs { sum = 10, avg = 2.5, min = 1, max = 4, product = 24 } do
      local dtensor = dist.from_local(dist.full(5, dist.rank() + 1), mesh, { P(op) })
      assert.same(dist.full(5, expected):tolist(), dtensor:redistribute({ S(1) }):full():tolist())
    end
    for _, dtype in ipairs { "bf16", "i8" } do
      assert.equal(
        7,
        dist.distribute(dist.full(1, 7, { dtype = dtype }), mesh, { P() }):full():item()
      )
    end
  end)

  it_on(4, "refuses misuse, and ranks that disagree", function()
    local mesh, t, rank = dist.mesh(4), dist.ones { 4, 4 }, dist.rank()
    raises.misuse("torch's Shard(0) is Shard{dim = 1}", dist.Shard, 0)
    raises.misuse("dimensions count from 1", S, 0)
    raises.misuse("more than the tensor's 2 dimensions", dist.distribute, t, mesh, { S(3) })
    raises.misuse("a list of 1 placement,", dist.distribute, t, mesh, { R(), R() })
    raises.misuse("not a function", dist.distribute, t, mesh, { R })
    raises.misuse("both sum and max", dist.from_local, t, dist.mesh { 2, 2 }, { P(), P "max" })
    local dtensor = dist.distribute(t, mesh)
    raises.misuse("Replicate() cannot become Partial", dtensor.redistribute, dtensor, { P() })
    raises.failure("mismatch", { 1 }, dtensor.redistribute, dtensor, { S(rank == 1 and 2 or 1) })
    raises.failure("mismatch", { 0, 1, 2, 3 }, dist.distribute, dist.ones(rank % 2), mesh)
    raises.failure("mismatch", { 2 }, dist.from_local, rank == 2 and t:to "f64" or t, mesh)
    raises.misuse(
      "rank 0 has the shape {1}, but its part of {10} under {Shard{dim = 1}} is {3}",
      dist.from_local,
      dist.ones(rank + 1),
      mesh,
      { S(1) }
    )
    raises.failure("mismatch", { 0 }, dist.from_local, dist.ones(rank == 0 and 2 or 1), mesh)
    assert.equal(16, dtensor:full():sum())
  end)
end)
