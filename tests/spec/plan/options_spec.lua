-- The option schema.
local job_options = require "distrun.plan.options"
local plans = require "support.plans"

describe("an option", function()
  -- stylua: ignore
  for _, case in ipairs {
    { "nproc", "4", 4 }, { "nproc", "auto", "auto" }, { "stdin", "3", 3 },
    { "nnodes", "3:3", 3 }, { "timeout", "250ms", 0.25 }, { "grace", 0, 0 }, { "keep_going", false, false },
    { "show", "0,2-3", { [0] = true, [2] = true, [3] = true } }, { "show", { 1 }, { [1] = true } },
    { "env", { "A=b=c" }, { A = "b=c" } }, { "env", { A = false, B = 2 }, { A = false, B = "2" } },
    { "hosts", { "a:2", "b" }, { { name = "a", slots = 2 }, { name = "b" } } },
    { "rdzv_endpoint", "[::1]:80", "[::1]:80" }, { "master_port", "65535", 65535 },
    { "map_by", "ppr:2:package:PE=4", { unit = "socket", count = 2, cores = 4 } }, { "bind", "package", "socket" },
    { "master_addr", "[fd00::1]", "fd00::1" }, { "log_dir", "" }, { "tee", "3", { all = 3 } },
    { "redirects", "0:1,12:2", { [0] = 1, [12] = 2 } }, { "duplicate_stdout_filters", "a,,b,c", { "a,b", "c" } },
    { "rdzv_conf", "join_timeout=9, is_host=No,other=1", { timeout = 9, is_host = false, uses_file = false } },
  } do
    it(("%s takes %s"):format(case[1], type(case[2]) == "table" and "a table" or case[2]), function()
      assert.same({ [case[1]] = case[3] }, plans.options { [case[1]] = case[2] })
    end)
  end

  -- stylua: ignore
  for expected, values in pairs {
    ["nproc must be auto, or a number of ranks from 1"] = { nproc = 0 },
    ["nproc_per_node must be auto, or a number of ranks from 1 to 1024"] = { nproc_per_node = 1025 },
    ["nnodes must be a number from 1"] = { nnodes = "4:2" },
    ["heartbeat must be a duration of at least 100ms, not '10ms'"] = { heartbeat = "10ms" },
    ["keep_going must be true or false, not 'yes'"] = { keep_going = "yes" },
    ["bind must be one of auto, none, hwthread, core, socket, numa, not 'board'"] = { bind = "board" },
    ["map_by must be slot, node"] = { map_by = "ppr:0:node" },
    ["master_port must be a port from 1 to 65535, not 0"] = { master_port = 0 },
    ["rdzv_endpoint must be HOST or HOST:PORT"] = { rdzv_endpoint = "a:b" },
    ["stdin must be a rank, all or none"] = { stdin = "some" },
    ["tee must be 0 for no stream"] = { tee = "0:4" },
    ["signals_to_handle must be signals like"] = { signals_to_handle = "SIGTERM,TERM" },
    ["distrun has no etcd client; use c10d"] = { rdzv_backend = "etcd-v2" },
    ["is_host must be true or false"] = { rdzv_conf = "is_host=maybe" },
    ["rdzv_conf must be settings like"] = { rdzv_conf = "timeout" },
    ["hosts: it names no host"] = { hosts = "" },
  } do
    it("is refused with: " .. expected, function()
      assert.error_matches(function()
        plans.options(values)
      end, expected, 1, true)
    end)
  end

  it("travels only where the schema says", function()
    local given =
      plans.options { timeout = 1, grace = 2, show = "0", log_dir = "logs", env = { "A=1" } }
    assert.same({ timeout = 1 }, job_options.select(given, "to_ranks"))
    assert.same({ timeout = 1, grace = 2 }, job_options.select(given, "from_owner"))
    assert.same({ show = { [0] = true } }, job_options.select(given, "to_owner"))
  end)

  it("that comes from the owner is the same when the agent parses it again", function()
    local given = plans.options {
      bind = "core",
      keep_going = true,
      notice = "1m",
      heartbeat = "5s",
      max_restarts = "2",
      grace = "250ms",
      timeout = "1h",
      stall_timeout = "5m",
      observe = "stacks",
      checks = "behind",
      pmi = "none",
      standby = true,
      inject = { "rank=1,call=2,action=delay,seconds=1s" },
    }
    for _, option in ipairs(job_options.SCHEMA) do
      assert.equal(option.from_owner == true, given[option.name] ~= nil, option.name)
    end
    assert.same(given, plans.options(given))
  end)
end)

describe("merging options", function()
  -- stylua: ignore
  for name, case in pairs {
    ["prefers the given ones"] = { { timeout = 1, grace = 2 }, { timeout = 3 }, { timeout = 3, grace = 2, env = {} } },
    ["joins the variables"] = { { env = { A = "1", B = "1" } }, { env = { B = false } }, { env = { A = "1", B = false } } },
    ["replaces the device and the backend together"] =
      { { device = "cuda", backend = "nccl" }, { device = "cpu" }, { device = "cpu", env = {} } },
    ["keeps a named device over auto"] = { { device = "cuda" }, { device = "auto" }, { device = "cuda", env = {} } },
  } do
    it(name, function()
      assert.same(case[3], job_options.merge(case[1], case[2]))
    end)
  end
end)
