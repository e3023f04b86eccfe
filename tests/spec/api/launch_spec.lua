-- dist.launch, and what a report says of a program.
local dist = require "distrun"
local doubles = require "support.doubles"
local helper = require "support.helper"
local raises = require "support.raises"

local function run(text, ...)
  return helper.run_script(text, { ... })
end

describe("launch", function()
  it("numbers the Lua roles in one world, each with its group, variables and arguments", function()
    local function describe_rank(word)
      local own = dist.role_group(dist.role())
      assert.is_nil(dist.role_group(dist.role() == "a" and "b" or "a"))
      return table.concat({
        dist.role(),
        own:rank(),
        own:all_reduce(1),
        dist.all_reduce(1),
        os.getenv "X",
        os.getenv "ROLE_RANK",
        word,
      }, " ")
    end
    local outcome = dist.launch {
      env = { X = "job" },
      { name = "a", nprocs = 1, run = describe_rank, args = { "one" }, env = { X = "own" } },
      { name = "b", nproc_per_node = 2, run = describe_rank, args = { "two" } },
    }
    assert.same({ "a 0 1 3 own 0 one", "b 0 2 3 job 0 two", "b 1 2 3 job 1 two" }, outcome.results)
    assert.same(
      { true, 0, "b", nil },
      { outcome.ok, outcome.exit_code, outcome.ranks[3].role, outcome.cause }
    )
  end)

  it("gives the accelerators to the roles that use them", function()
    local outcome = dist.launch {
      env = doubles.env(2),
      { name = "server", device = "cpu", run = dist.device },
      {
        name = "worker",
        nprocs = "auto",
        run = function()
          return dist.device() .. " " .. dist.role_group():all_reduce(dist.ones(1)):item()
        end,
      },
    }
    assert.same({ "cpu", "cuda:0 2", "cuda:1 2" }, outcome.results)
  end)

  it("runs scripts, and each command as a world of its own, with tags and logs by role", function()
    helper.in_folder(function(folder)
      helper.write(folder .. "/worker.lua", 'print(require("distrun").world_size(), ...)')
      local job = helper.run {
        "--tag",
        "--log-dir",
        folder,
        helper.write(
          folder .. "/job.lua",
          [[
        local echo = { "sh", "-c", 'echo "$RANK/$WORLD_SIZE $1"; echo $MASTER_PORT >&2', "-" }
        require("distrun").launch {
          { name = "worker", nprocs = 2, script = "worker.lua", args = { "a b", 3 } },
          { name = "train", nprocs = 2, command = echo, args = { "$x" } },
          { name = "eval", command = echo },
        }]]
        ),
      }
      assert.same({
        "[0] 2\ta b\t3",
        "[1] 2\ta b\t3",
        "[eval:0] 0/1 ",
        "[train:0] 0/2 $x",
        "[train:1] 1/2 $x",
      }, helper.sorted_lines(helper.expect(job, 0).stdout))
      assert.equal(job.stderr:match "train:0%] (%d+)", job.stderr:match "train:1%] (%d+)")
      assert.are_not.equal(job.stderr:match "train:0%] (%d+)", job.stderr:match "eval:0%] (%d+)")
      assert.matches("1/2 $x\n", helper.read(folder .. "/train/attempt-0/rank-1.log"), 1, true)
      assert.equal("2\ta b\t3\n", helper.read(folder .. "/worker/attempt-0/rank-1.log"))
    end)
  end)

  it("keeps the lines of several worlds whole", function()
    local job = run [[
      local function say(name)
        return { name = name, command = { "sh", "-c", "for i in $(seq 50); do printf %020000d 0 | tr 0 $0; echo; done", name } }
      end
      dist.launch { say "a", say "b" }]]
    local lines = helper.sorted_lines(helper.expect(job, 0).stdout)
    assert.equal(100, #lines)
    for i, line in ipairs(lines) do
      assert.is_true(line == (i <= 50 and "a" or "b"):rep(20000))
    end
  end)

  it("stops a daemon when the others finish, and restarts it with them", function()
    helper.in_folder(function(folder)
      local outcome = dist.launch {
        max_restarts = 1,
        {
          name = "monitor",
          daemon = true,
          nprocs = 2,
          run = function()
            assert(dist.all_reduce(1) == 2 and dist.role() == "monitor")
            helper.write(folder .. "/up" .. dist.restart_count(), "")
            dist.sleep(1000)
          end,
        },
        {
          name = "main",
          run = function()
            repeat
              dist.sleep(0.01)
            until io.open(folder .. "/up" .. dist.restart_count())
            return dist.restart_count() == 1 and dist.world_size() or os.exit(3)
          end,
        },
      }
      assert.same(
        { true, 1, { 1 }, 3 },
        { outcome.ok, outcome.restarts, outcome.results, #outcome.ranks }
      )
    end)
  end)

  it("fails with a daemon or a command, and says where the other worlds were", function()
    for _, daemon in ipairs { "true", "false" } do
      local job = run(
        ([[dist.launch {
        { name = "a", nprocs = 2, run = function() dist.sleep(1000) end },
        { name = "b", daemon = %s, command = { "sh", "-c", "sleep 0.5; exit 7" } } }]]):format(
          daemon
        ),
        "--report=report.json"
      )
      helper.expect(
        job,
        7,
        "job failed: in role b, rank 0 exited with status 7",
        "the Lua roles:\n    ranks 0-1  blocked in sleep()  job.lua:2"
      )
      assert.same({ "b", 3 }, { job.report.cause.role, #job.report.ranks })
    end
  end)

  it("raises a failure, or with check = false returns it", function()
    local spec = {
      { name = "a", run = function() end },
      { name = "b", run = error, args = { "boom", 0 } },
      { name = "c", command = { "sleep", 1000 } },
    }
    assert.matches(
      "in role b, rank 1 raised an error: boom",
      raises.failure("error", { 1 }, dist.launch, spec).message
    )
    spec.check = false
    local outcome = dist.launch(spec)
    assert.same(
      { false, 1, "error", "b" },
      { outcome.ok, outcome.exit_code, outcome.cause.kind, outcome.cause.role }
    )
  end)

  local TWO_WORLDS = [[dist.launch {
    { name = "a", run = function() print "up" dist.sleep(1000) end },
    { name = "b", command = { "sh", "-c", "echo up; setsid sleep 1000 & sleep 1000" } } }]]

  it("ends every world at the time limit, on Ctrl-C and on SIGKILL", function()
    assert.equal(
      1,
      helper.count(
        helper.expect(run(TWO_WORLDS, "--time-limit=0.5"), 124, "role b:").stderr,
        "distrun: "
      )
    )
    helper.expect(helper.start_code(nil, TWO_WORLDS):expect("up", 2):signal("sigint"):finish(), 130)
    helper.expect(
      helper.start_code(nil, TWO_WORLDS):expect("up", 2):signal("sigkill"):finish(2),
      137
    )
  end)

  it("is refused inside a world of several ranks, and for a missing program", function()
    helper.expect(run(TWO_WORLDS, "-n", "2"), 1, "already runs on 2 ranks")
    helper.expect(run(TWO_WORLDS:gsub('"sh"', '"/no/such"') .. ""), 127, "/no/such")
  end)

  for complaint, spec in pairs {
    ["a role that is no daemon"] = { { name = "a", daemon = true, command = { "true" } } },
    ["role 1 needs a name"] = { { name = "../a", run = print } },
    ["two roles are called a"] = { { name = "a", run = print }, { name = "a", run = print } },
    ["give one of run, script and command"] = { { name = "a", run = print, script = "a.lua" } },
    ["did you mean 'nprocs'?"] = { { name = "a", run = print, nproc = 2 } },
    ["did you mean 'max_restarts'?"] = { max_restart = 1, { name = "a", run = print } },
    ["cannot read the script nowhere.lua"] = { { name = "a", script = "nowhere.lua" } },
    ["command must be a table"] = { { name = "a", command = "ls -l" } },
    ["role a: device cuda is not available"] = { { name = "a", run = print, device = "cuda" } },
    ["over the limit of 1024"] = {
      { name = "a", run = print, nprocs = 1000 },
      { name = "b", run = print, nprocs = 25 },
    },
  } do
    it("says: " .. complaint, function()
      raises.misuse(complaint, dist.launch, spec)
    end)
  end
end)
